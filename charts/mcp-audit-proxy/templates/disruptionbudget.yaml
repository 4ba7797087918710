{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "mcp-audit-proxy.podLabels" . | nindent 6 }}
{{- end }}
