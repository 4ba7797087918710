{{/* The parts of a pod. Another chart includes them with this chart's context, from its .Subcharts. */}}

{{/* For a Deployment's spec. With SQLite, the old pod stops before the new one is made. */}}
{{- define "mcp-audit-proxy.rollout" -}}
{{- if .Values.maintenance -}}
replicas: 1
{{ else if not .Values.autoscaling.enabled -}}
replicas: {{ .Values.replicas }}
{{ end -}}
strategy:
{{- if and .Values.postgres.existingSecret .Values.maintenance }}
  {{- /* A pod without its proxy is never ready, and the old ones must not wait for it. */}}
  rollingUpdate: {maxUnavailable: 100%, maxSurge: 0}
{{- else if .Values.postgres.existingSecret }}
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
{{- else if .Values.server.existing }}
  {{- /* A Deployment that is running cannot be patched to Recreate. Its pods overlap only on one node, which is safe. */}}
  rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
{{- else }}
  type: Recreate
{{- end }}
{{- end }}

{{/* What the Services and the NetworkPolicy select. */}}
{{- define "mcp-audit-proxy.podLabels" -}}
mcp-audit-proxy/name: {{ include "mcp-audit-proxy.name" . | quote }}
{{- end }}

{{- define "mcp-audit-proxy.podAnnotations" -}}
mcp-audit-proxy/settings: {{ print (include "mcp-audit-proxy.settings" .) (include "mcp-audit-proxy.tokens" .) | sha256sum | quote }}
{{- end }}

{{/* Services go on sending a pod calls for a moment after it has been told to stop. */}}
{{- define "mcp-audit-proxy.lingerSeconds" }}5{{ end }}

{{- define "mcp-audit-proxy.graceSeconds" -}}
{{ add (include "mcp-audit-proxy.lingerSeconds" .) .Values.drainSeconds 20 }}
{{- end }}

{{/* A sidecar is stopped last, so the server has to wait while the proxy drains. */}}
{{- define "mcp-audit-proxy.serverLifecycle" -}}
preStop:
  sleep: {seconds: {{ add (include "mcp-audit-proxy.lingerSeconds" .) .Values.drainSeconds 2 }}}
{{- end }}

{{- define "mcp-audit-proxy.podSecurityContext" -}}
{{- $profile := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- mergeOverwrite $profile .Values.podSecurityContext | toYaml -}}
{{- end }}

{{- define "mcp-audit-proxy.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* An item of initContainers beside a server, and of containers otherwise. */}}
{{- define "mcp-audit-proxy.container" -}}
- name: audit-proxy
  image: {{ include "mcp-audit-proxy.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  {{- if or .Values.server.image .Values.server.existing }}
  restartPolicy: Always
  {{- end }}
  {{- if .Values.maintenance }}
  command: [tini, --, sleep, infinity]
  {{- else }}
  args: [serve]
  {{- end }}
  env:
    - {name: HOME, value: /tmp}
    - {name: HF_HOME, value: /var/lib/mcp-audit-proxy/models}
    - {name: MCP_AUDIT_CONFIG, value: /etc/mcp-audit-proxy/settings/audit.toml}
    - {name: MCP_AUDIT_KEYS_DIR, value: /etc/mcp-audit-proxy/keys}
    - {name: MCP_AUDIT_HOME, value: /var/lib/mcp-audit-proxy/data}
    - {name: MCP_AUDIT_HOST, value: {{ quote .Values.host }}}
    - {name: MCP_AUDIT_PORT, value: {{ int .Values.port | quote }}}
    - {name: MCP_AUDIT_ADMIN_PORT, value: {{ int .Values.adminPort | quote }}}
    - {name: MCP_AUDIT_DRAIN_SECONDS, value: {{ int .Values.drainSeconds | quote }}}
    {{- with .Values.postgres }}{{ if .existingSecret }}
    - {name: MCP_AUDIT_DATABASE_SCHEMA, value: {{ quote .schema }}}
    - name: MCP_AUDIT_DATABASE_URL
      valueFrom: {secretKeyRef: {name: {{ quote .existingSecret }}, key: {{ quote .key }}}}
    {{- end }}{{ end }}
    {{- range $token, $_ := include "mcp-audit-proxy.tokens" . | fromJson }}
    - name: {{ include "mcp-audit-proxy.tokenVariable" $token }}
      valueFrom: {secretKeyRef: {name: {{ include "mcp-audit-proxy.tokensSecret" $ | quote }}, key: {{ quote $token }}}}
    {{- end }}
    {{- with .Values.env }}{{ toYaml . | nindent 4 }}{{ end }}
  envFrom: {{ toJson .Values.envFrom }}
  ports:
    - {name: audit-mcp, containerPort: {{ int .Values.port }}}
    - {name: audit-admin, containerPort: {{ int .Values.adminPort }}}
  {{- if not .Values.maintenance }}
  startupProbe:
    httpGet: {path: /healthz, port: audit-admin}
    periodSeconds: 1
    # A migration of a large store may take minutes.
    failureThreshold: 900
  livenessProbe:
    httpGet: {path: /healthz, port: audit-admin}
    timeoutSeconds: 5
    failureThreshold: 6
  {{- end }}
  readinessProbe:
    httpGet: {path: /readyz, port: audit-admin}
    periodSeconds: 3
    timeoutSeconds: 3
  lifecycle:
    preStop:
      exec: {command: [sh, -c, "sleep {{ include "mcp-audit-proxy.lingerSeconds" . }}; kill 1"]}
  resources: {{ toJson .Values.resources }}
  securityContext: {{- include "mcp-audit-proxy.securityContext" . | nindent 4 }}
  volumeMounts:
    - {name: audit-data, mountPath: /var/lib/mcp-audit-proxy}
    - {name: audit-keys, mountPath: /etc/mcp-audit-proxy/keys, readOnly: true}
    - {name: audit-settings, mountPath: /etc/mcp-audit-proxy/settings, readOnly: true}
    - {name: audit-tmp, mountPath: /tmp}
    {{- with .Values.volumeMounts }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "mcp-audit-proxy.keysSecret" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" (include "mcp-audit-proxy.name" .)) }}
{{- end }}

{{- define "mcp-audit-proxy.volumes" -}}
- name: audit-data
  {{- if .Values.postgres.existingSecret }}
  emptyDir: {}
  {{- else }}
  persistentVolumeClaim: {claimName: {{ include "mcp-audit-proxy.claim" . | quote }}}
  {{- end }}
- name: audit-keys
  secret: {secretName: {{ include "mcp-audit-proxy.keysSecret" . | quote }}}
- name: audit-settings
  configMap: {name: {{ include "mcp-audit-proxy.name" . }}}
- name: audit-tmp
  emptyDir: {}
{{- end }}
