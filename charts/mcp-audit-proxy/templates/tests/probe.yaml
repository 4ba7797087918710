{{- if .Values.test.enabled }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}-test
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
    mcp-audit-proxy/test: {{ include "mcp-audit-proxy.name" . | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{- include "mcp-audit-proxy.podSecurityContext" . | nindent 4 }}
  {{- pick .Values "imagePullSecrets" "nodeSelector" "tolerations" | toYaml | nindent 2 }}
  containers:
    - name: probe
      image: {{ include "mcp-audit-proxy.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [probe, {{ quote .Values.test.tool }}, {{ toJson .Values.test.arguments | quote }}]
      env:
        - name: MCP_AUDIT_URL
          value: http://{{ include "mcp-audit-proxy.name" . }}:{{ int .Values.service.port }}{{ .Values.config.mcp_path | default "/mcp" }}
        - name: MCP_AUDIT_TOKEN
          valueFrom: {secretKeyRef: {name: {{ include "mcp-audit-proxy.tokensSecret" . | quote }}, key: helm-test}}
      resources: {{ toJson .Values.resources }}
      securityContext: {{- include "mcp-audit-proxy.securityContext" . | nindent 8 }}
{{- end }}
