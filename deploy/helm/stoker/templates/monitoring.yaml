{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
{{- $wanted := dict "auto" $hasOperator "true" true "false" false }}
{{- with .Values.monitoring }}
{{- if get $wanted (toString .serviceMonitor) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "stoker.selector" (list $ "dispatcher") | nindent 6 }}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: {{ include "stoker.keys" $ | quote }}, key: metrics-token}
      {{- if $.Values.tls.enabled }}
      scheme: https
      tlsConfig:
        serverName: {{ include "stoker.name" $ }}.{{ $.Release.Namespace }}.svc
        ca: {secret: {name: {{ include "stoker.tlsSecret" $ | quote }}, key: ca.crt}}
      {{- end }}
      {{- if eq (int $.Values.replicas) 1 }}
      # So that a counter is one series across restarts of the pod.
      relabelings:
        - {action: replace, targetLabel: instance, replacement: {{ include "stoker.name" $ }}}
        - {action: labeldrop, regex: pod}
      {{- end }}
{{- end }}
{{- if get $wanted (toString .rules) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- $rules := $.Files.Get "files/alerts.yaml" | fromYaml }}
{{- $runbook := .runbookUrl }}
{{- range (first $rules.groups).rules }}
{{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $runbook .annotations.runbook_url) }}
{{- end }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if .dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "stoker.metadata" (list $ "-dashboards") | nindent 2 }}
    {{- with .dashboardLabels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{- $unit := printf "currency%s" ($.Values.config.currency | default "EUR") }}
  {{- if not (regexMatch "^currency(EUR|USD|GBP|JPY|CHF|PLN|SEK|NOK|DKK|CZK|INR|KRW|BRL|ZAR)$" $unit) }}
  {{- $unit = printf "currency:%s" $.Values.config.currency }}
  {{- end }}
  {{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
  stoker-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | replace "\"currencyEUR\"" (toJson $unit) | quote }}
  {{- end }}
{{- end }}
{{- end }}
