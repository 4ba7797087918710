{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "mcp-audit-proxy.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ int .Values.port }}}]
      {{- with .Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector: {matchLabels: {mcp-audit-proxy/test: {{ include "mcp-audit-proxy.name" $ | quote }}}}
      {{- end }}
    - ports: [{port: {{ int .Values.adminPort }}}]
      {{- with .Values.networkPolicy.adminFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
