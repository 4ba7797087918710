apiVersion: v1
kind: Service
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "mcp-audit-proxy.podLabels" . | nindent 4 }}
  ports:
    - {name: mcp, port: {{ int .Values.service.port }}, targetPort: {{ int .Values.port }}, appProtocol: http}
