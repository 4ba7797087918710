{{- define "mcp-audit-proxy.name" -}}
{{- $own := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $own | lower | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "mcp-audit-proxy.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "mcp-audit-proxy.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "mcp-audit-proxy.tokensSecret" -}}
{{ .Values.existingTokensSecret | default (printf "%s-tokens" (include "mcp-audit-proxy.name" .)) }}
{{- end }}

{{- define "mcp-audit-proxy.claim" -}}
{{ .Values.persistence.existingClaim | default (include "mcp-audit-proxy.name" .) }}
{{- end }}

{{/* "true" once the log is known to have been begun. */}}
{{- define "mcp-audit-proxy.begun" -}}
{{- $name := include "mcp-audit-proxy.name" . -}}
{{- $noted := lookup "v1" "ConfigMap" .Release.Namespace $name | default dict | dig "metadata" "annotations" "mcp-audit-proxy/begun" "" -}}
{{- $ready := lookup "apps/v1" "Deployment" .Release.Namespace $name | default dict | dig "status" "readyReplicas" 0 -}}
{{- if or $noted $ready .Values.storeHasMoved }}true{{ end -}}
{{- end }}

{{/* Where the log is. */}}
{{- define "mcp-audit-proxy.store" -}}
{{- if .Values.postgres.existingSecret -}}
the schema {{ .Values.postgres.schema }} at {{ .Values.postgres.existingSecret }}/{{ .Values.postgres.key }}
{{- else -}}
the volume {{ include "mcp-audit-proxy.claim" . }}
{{- end -}}
{{- end }}
