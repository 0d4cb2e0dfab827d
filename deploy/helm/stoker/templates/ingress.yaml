{{- with .Values.ingress }}
{{- if .host }}
{{- $name := include "stoker.name" $ }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
  {{- $backend := dict "nginx.ingress.kubernetes.io/backend-protocol" (include "stoker.scheme" $ | upper) }}
  annotations: {{ mergeOverwrite $backend .annotations | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ .tlsSecret | default (printf "%s-tls" $name) | quote }}}]
  rules:
    - host: {{ quote .host }}
      http:
        # Not /metrics, nor the workers' routes. ingress-nginx refuses a dot in an exact path.
        paths:
          {{- range $path, $type := dict "/" "Exact" "/healthz" "Exact" "/openapi.json" "ImplementationSpecific" "/gitlab/webhook" "Exact" "/ui" "Prefix" "/v1" "Prefix" }}
          - {path: {{ $path }}, pathType: {{ $type }}, backend: {service: {name: {{ $name }}, port: {name: http}}}}
          {{- end }}
{{- if include "stoker.hasTransport" $ }}
---
apiVersion: traefik.io/v1alpha1
kind: ServersTransport
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
spec:
  serverName: {{ $name }}.{{ $.Release.Namespace }}.svc
  rootCAsSecrets: [{{ include "stoker.tlsSecret" $ | quote }}]
{{- end }}
{{- end }}
{{- end }}
