{{- if and .Values.autoscaling.enabled (not .Values.maintenance) }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "mcp-audit-proxy.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    # Of one container, since a pod's figure needs a CPU request on the server too.
    - type: ContainerResource
      containerResource:
        name: cpu
        container: {{ if dig "requests" "cpu" "" (.Values.server.resources | default dict) | and .Values.server.image }}server{{ else }}audit-proxy{{ end }}
        target: {type: Utilization, averageUtilization: {{ .Values.autoscaling.targetCPUUtilizationPercentage }}}
{{- end }}
