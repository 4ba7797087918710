{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      mcp-audit-proxy/admin: {{ include "mcp-audit-proxy.name" . | quote }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "mcp-audit-proxy.tokensSecret" . | quote }}, key: metrics}
{{- end }}
