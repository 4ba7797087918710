{{- if .Values.ingress.enabled }}
{{- $name := include "mcp-audit-proxy.name" . }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "mcp-audit-proxy.name" . }}
  labels: {{- include "mcp-audit-proxy.labels" . | nindent 4 }}
  annotations:
    {{- /* No buffering of streams, no early timeout, and no second try at a call that may have run. */}}
    {{- $prefix := "nginx.ingress.kubernetes.io/proxy-" }}
    {{- $streaming := dict "buffering" "off" "request-buffering" "off" "read-timeout" "3600" "body-size" "0" "next-upstream" "off" }}
    {{- $all := deepCopy .Values.ingress.annotations }}
    {{- range $key, $value := $streaming }}{{ $_ := merge $all (dict (print $prefix $key) $value) }}{{ end }}
    {{- toYaml $all | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $.Values.ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          {{- if .Values.ingress.console }}
          - {path: /ui, pathType: Prefix, backend: {service: {name: {{ $name }}-admin, port: {name: admin}}}}
          {{- end }}
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: mcp}}}}
{{- end }}
