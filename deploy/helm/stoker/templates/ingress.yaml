{{- with .Values.ingress }}
{{- if .host }}
{{- $name := include "stoker.name" $ }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ .tlsSecret | default (printf "%s-tls" $name) | quote }}}]
  rules:
    - host: {{ quote .host }}
      http:
        # Not /metrics, which takes no token, nor the workers' routes. ingress-nginx refuses a dot in
        # an exact path.
        paths:
          {{- range $path, $type := dict "/" "Exact" "/healthz" "Exact" "/openapi.json" "ImplementationSpecific" "/gitlab/webhook" "Exact" "/ui" "Prefix" "/v1" "Prefix" }}
          - {path: {{ $path }}, pathType: {{ $type }}, backend: {service: {name: {{ $name }}, port: {name: http}}}}
          {{- end }}
{{- end }}
{{- end }}
