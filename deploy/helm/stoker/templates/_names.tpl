{{- define "stoker.name" -}}
{{- ternary .Release.Name (printf "%s-stoker" .Release.Name) (contains "stoker" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{- define "stoker.jobs" -}}
{{- .Values.jobs.namespace | default (printf "%s-jobs" .Release.Namespace) -}}
{{- end }}

{{- define "stoker.scheme" -}}
{{- ternary "https" "http" .Values.tls.enabled -}}
{{- end }}

{{- define "stoker.tlsSecret" -}}
{{- .Values.tls.secret | default (printf "%s-certificate" (include "stoker.name" .)) -}}
{{- end }}

{{/* Not empty if the certificate is the chart's own, which is made out to the built-in NATS too. */}}
{{- define "stoker.makesCertificate" -}}
{{- if and .Values.tls.enabled (not .Values.tls.secret) }}true{{ end -}}
{{- end }}

{{/* Not empty if there is a ServersTransport, without which Traefik would not trust the certificate. */}}
{{- define "stoker.hasTransport" -}}
{{- if and .Values.tls.enabled .Values.ingress.host (.Capabilities.APIVersions.Has "traefik.io/v1alpha1") }}true{{ end -}}
{{- end }}

{{- define "stoker.keys" -}}
{{- .Values.existingKeys | default (printf "%s-keys" (include "stoker.name" .)) -}}
{{- end }}

{{/* Takes the root, and an image's name. */}}
{{- define "stoker.image" -}}
{{- $root := first . -}}
{{- $registry := required "images.registry is required: give the registry that deploy/images/build pushed to" $root.Values.images.registry -}}
{{- printf "%s/%s:%s" (trimSuffix "/" $registry) (last .) ($root.Values.images.tag | default $root.Chart.AppVersion) -}}
{{- end }}

{{- define "stoker.registryHost" -}}
{{- .Values.images.registry | splitList "/" | first -}}
{{- end }}

{{/* A JSON list, for `imagePullSecrets`. */}}
{{- define "stoker.pullSecrets" -}}
{{- $secrets := list -}}
{{- if .Values.images.login.user }}{{ $secrets = list (dict "name" (printf "%s-registry" (include "stoker.name" .))) }}{{ end -}}
{{- range .Values.images.pullSecrets }}{{ $secrets = append $secrets (dict "name" .) }}{{ end -}}
{{- toJson $secrets -}}
{{- end }}

{{/* Takes the root, and a component. */}}
{{- define "stoker.selector" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stoker.labels" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, and what follows the release's name. */}}
{{- define "stoker.metadata" -}}
name: {{ include "stoker.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "stoker.labels" (first .) | nindent 2 }}
{{- end }}
