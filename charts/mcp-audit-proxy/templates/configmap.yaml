apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations:
    mcp-audit-proxy/store: {{ include "mcp-audit-proxy.store" . }}
    mcp-audit-proxy/begun: {{ include "mcp-audit-proxy.begun" . | quote }}
data:
  audit.toml: | {{- include "mcp-audit-proxy.settings" . | nindent 4 }}
