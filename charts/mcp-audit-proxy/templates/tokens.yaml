{{- if not .Values.existingTokensSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "mcp-audit-proxy.tokensSecret" .) | default dict }}
{{- $tokens := include "mcp-audit-proxy.tokens" . | fromJson }}
{{- $before := dig "metadata" "annotations" "mcp-audit-proxy/tokens" "{}" $kept | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}-tokens
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    mcp-audit-proxy/tokens: {{ toJson $tokens | quote }}
data:
{{- range $name, $terms := $tokens }}
  {{- /* A token's rights never change, so one whose values have changed gets a new secret, which revokes the old. */}}
  {{- $secret := and (deepEqual $terms (get $before $name)) (dig "data" $name "" $kept) }}
  {{ quote $name }}: {{ $secret | default (printf "mcpa_%s" (randAlphaNum 43) | b64enc) }}
{{- end }}
{{- end }}
