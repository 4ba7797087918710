{{/* Every token by its name, as JSON. */}}
{{- define "mcp-audit-proxy.tokens" -}}
{{- $all := dict -}}
{{- range $name, $given := .Values.tokens -}}
  {{- if kindIs "map" $given }}{{ $_ := set $all $name (merge (deepCopy $given) (dict "namespace" $name)) }}{{ end -}}
{{- end -}}
{{- if .Values.test.enabled -}}
  {{- $tools := list .Values.test.tool "export_compliance_report" "verify_audit_chain" -}}
  {{- $_ := set $all "helm-test" (dict "namespace" "helm-test" "scopes" (list "call" "memory" "audit") "tools" $tools) -}}
{{- end -}}
{{- if .Values.serviceMonitor.enabled -}}
  {{- $_ := set $all "metrics" (dict "namespace" "metrics" "scopes" (list "metrics")) -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}

{{- define "mcp-audit-proxy.tokenVariable" -}}
TOKEN_{{ . | upper | replace "-" "_" }}
{{- end }}

{{- define "mcp-audit-proxy.settings" -}}
{{- $settings := deepCopy .Values.config -}}
{{- $name := include "mcp-audit-proxy.name" . -}}

{{- $hosts := $settings.allowed_hosts | default list -}}
{{- range $service := list $name (printf "%s-admin" $name) -}}
  {{- $short := printf "%s.%s" $service $.Release.Namespace -}}
  {{- $hosts = concat $hosts (list $service $short (printf "%s.svc" $short) (printf "%s.svc.%s" $short $.Values.clusterDomain)) -}}
{{- end -}}
{{- if .Values.ingress.enabled }}{{ $hosts = append $hosts .Values.ingress.host }}{{ end -}}
{{- $_ := set $settings "allowed_hosts" $hosts -}}

{{- if or .Values.server.image .Values.server.existing -}}
  {{- $main := dict "url" (printf "http://127.0.0.1:%d%s" (int .Values.server.port) .Values.server.path) "primary" true -}}
  {{- $_ := mergeOverwrite $settings (dict "upstreams" (dict "main" $main) "ready_needs_primary" true) -}}
{{- end -}}

{{- if include "mcp-audit-proxy.begun" . }}{{ $_ := set $settings "require_log" true }}{{ end -}}

{{- /* Helm reads every number as a float, and would write the argument 3000 as 3000.0. */ -}}
{{- range $upstream := $settings.upstreams -}}
  {{- with $upstream.args -}}
    {{- $words := list -}}
    {{- range . }}{{ $words = append $words (ternary . (toJson .) (kindIs "string" .)) }}{{ end -}}
    {{- $_ := set $upstream "args" $words -}}
  {{- end -}}
  {{- range $table := list $upstream.env $upstream.headers -}}
    {{- range $key, $value := $table }}{{ if kindIs "float64" $value }}{{ $_ := set $table $key (toJson $value) }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $tokens := $settings.tokens | default list -}}
{{- range $token, $terms := include "mcp-audit-proxy.tokens" . | fromJson -}}
  {{- $secret := printf "${%s}" (include "mcp-audit-proxy.tokenVariable" $token) -}}
  {{- $tokens = append $tokens (merge (dict "name" $token "secret" $secret) (omit $terms "generation")) -}}
{{- end -}}
{{- if $tokens }}{{ $_ := set $settings "tokens" $tokens }}{{ end -}}
{{- toToml $settings -}}
{{- end }}
