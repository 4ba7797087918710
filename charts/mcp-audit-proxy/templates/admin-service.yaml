apiVersion: v1
kind: Service
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}-admin
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
    mcp-audit-proxy/admin: {{ include "mcp-audit-proxy.name" . | quote }}
spec:
  # The metrics and the console are wanted most when the proxy is not ready.
  publishNotReadyAddresses: true
  selector: {{- include "mcp-audit-proxy.podLabels" . | nindent 4 }}
  ports:
    - {name: admin, port: 80, targetPort: {{ int .Values.adminPort }}, appProtocol: http}
