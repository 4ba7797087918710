{{- /* Values that would lose or fork the log, or open a way around it. This file renders nothing. */ -}}
{{- $name := include "mcp-audit-proxy.name" . -}}
{{- $server := .Values.server -}}

{{- if not .Values.postgres.existingSecret -}}
  {{- if or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled -}}
    {{- fail "SQLite is for one replica, and more would fork the log: set postgres.existingSecret" -}}
  {{- end -}}
  {{- if not .Values.persistence.enabled -}}
    {{- fail "SQLite without a volume would lose the log with the pod: set persistence.enabled, or postgres.existingSecret" -}}
  {{- end -}}
{{- end -}}

{{- $store := include "mcp-audit-proxy.store" . -}}
{{- range list (lookup "v1" "ConfigMap" .Release.Namespace $name) (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" $name)) -}}
  {{- $before := dig "metadata" "annotations" "mcp-audit-proxy/store" $store (. | default dict) -}}
  {{- if and (ne $before $store) (not $.Values.storeHasMoved) -}}
    {{- fail (printf "the log is in %s, and starting on %s would fork it: move it first, then set storeHasMoved" $before $store) -}}
  {{- end -}}
{{- end -}}

{{- $ours := list "home" "keysdir" "databaseurl" "databaseschema" "host" "port" "adminport" "drainseconds" "tlscert" "tlskey" -}}
{{- $given := keys .Values.config -}}
{{- range .Values.env }}{{ if hasPrefix "MCP_AUDIT_" .name }}{{ $given = append $given (trimPrefix "MCP_AUDIT_" .name) }}{{ end }}{{ end -}}
{{- range $given -}}
  {{- if has (regexReplaceAll "[-_]" (lower .) "") $ours -}}
    {{- fail (printf "the chart decides the setting %s: use its own values instead of config or env" (lower .)) -}}
  {{- end -}}
{{- end -}}

{{- if and $server.image $server.existing -}}
  {{- fail "set either server.image or server.existing" -}}
{{- end -}}
{{- $ports := list (int .Values.port) (int .Values.adminPort) -}}
{{- if or $server.image $server.existing }}{{ $ports = append $ports (int $server.port) }}{{ end -}}
{{- if ne (len (uniq $ports)) (len $ports) -}}
  {{- fail "port, adminPort and server.port share the pod, and must differ" -}}
{{- end -}}
{{- range $server.volumeMounts -}}
  {{- $mount := .name -}}
  {{- $sources := list -}}
  {{- range $.Values.volumes -}}
    {{- if eq .name $mount }}{{ $sources = list (dig "persistentVolumeClaim" "claimName" "" .) (dig "secret" "secretName" "" .) }}{{ end -}}
  {{- end -}}
  {{- $keys := include "mcp-audit-proxy.keysSecret" $ -}}
  {{- if or (hasPrefix "audit-" $mount) (has (include "mcp-audit-proxy.claim" $) $sources) (has $keys $sources) -}}
    {{- fail "the server must not mount the proxy's volumes, which hold the log and its keys" -}}
  {{- end -}}
{{- end -}}
{{- if and (not .Values.networkPolicy.enabled) (regexMatch `0\.0\.0\.0|["=]\[?::[\]"]` (toJson (pick $server "env" "args" "command"))) -}}
  {{- fail "a server on 0.0.0.0 or :: with no NetworkPolicy can be called around the proxy: bind it to 127.0.0.1" -}}
{{- end -}}
{{- if and $server.existing .Values.autoscaling.enabled -}}
  {{- fail "with server.existing the Deployment is your chart's, and so is its autoscaler" -}}
{{- end -}}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) -}}
  {{- fail "an Ingress needs ingress.host" -}}
{{- end -}}
{{- if and .Values.ingress.enabled (not (or .Values.ingress.tlsSecret .Values.ingress.tlsElsewhere)) -}}
  {{- fail "tokens travel through the Ingress: set ingress.tlsSecret, or ingress.tlsElsewhere if something else provides TLS" -}}
{{- end -}}
