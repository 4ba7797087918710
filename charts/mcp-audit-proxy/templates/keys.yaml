{{- if not .Values.keys.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" (include "mcp-audit-proxy.name" .)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}-keys
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    mcp-audit-proxy/store: {{ include "mcp-audit-proxy.store" . }}
# A tool that renders without `lookup` makes new keys each time. The cluster then refuses them, and the log stays readable.
immutable: true
data:
{{- if $kept }}
  {{- toYaml $kept.data | nindent 2 }}
{{- else }}
  signing.key: {{ printf "SEED+mcp-audit-proxy/%s+%s\n" (randBytes 32 | sha256sum | trunc 32) (randBytes 32) | b64enc }}
  wrapping.key: {{ printf "%s\n" (randBytes 32) | b64enc }}
{{- end }}
{{- end }}
