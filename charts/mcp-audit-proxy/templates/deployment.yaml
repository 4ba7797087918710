{{- if not .Values.server.existing }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
spec:
  {{- include "mcp-audit-proxy.rollout" . | nindent 2 }}
  selector:
    matchLabels: {{- include "mcp-audit-proxy.podLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mcp-audit-proxy.labels" . | nindent 8 }}
        {{- include "mcp-audit-proxy.podLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        {{- include "mcp-audit-proxy.podAnnotations" . | nindent 8 }}
        kubectl.kubernetes.io/default-container: audit-proxy
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "mcp-audit-proxy.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "mcp-audit-proxy.graceSeconds" . }}
      securityContext: {{- include "mcp-audit-proxy.podSecurityContext" . | nindent 8 }}
      {{- with pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- if .Values.server.image }}
      initContainers: {{- include "mcp-audit-proxy.container" . | nindent 8 }}
      containers:
        - name: server
          {{- pick .Values.server "image" "command" "args" "envFrom" "resources" | toYaml | nindent 10 }}
          env:
            {{- $defaults := dict "HOST" "127.0.0.1" "PORT" (toString (int .Values.server.port)) }}
            {{- range .Values.server.env }}{{ $_ := unset $defaults .name }}{{ end }}
            {{- range $name, $value := $defaults }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- with .Values.server.env }}{{ toYaml . | nindent 12 }}{{ end }}
          lifecycle: {{- include "mcp-audit-proxy.serverLifecycle" . | nindent 12 }}
          {{- $profile := include "mcp-audit-proxy.securityContext" . | fromYaml }}
          securityContext: {{- mergeOverwrite $profile .Values.server.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            {{- if not (contains `"mountPath":"/tmp"` (toJson .Values.server.volumeMounts)) }}
            - {name: server-tmp, mountPath: /tmp}
            {{- end }}
            {{- with .Values.server.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      {{- else }}
      containers: {{- include "mcp-audit-proxy.container" . | nindent 8 }}
      {{- end }}
      volumes:
        {{- include "mcp-audit-proxy.volumes" . | nindent 8 }}
        {{- if .Values.server.image }}
        - {name: server-tmp, emptyDir: {}}
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
