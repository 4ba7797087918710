{{- if not .Values.server.existing }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
