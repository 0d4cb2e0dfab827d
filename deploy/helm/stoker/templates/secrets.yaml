{{- $name := include "stoker.name" . }}
{{- $login := .Values.images.login }}
{{- $old := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "stoker.keys" .)) }}
{{- if and .Values.existingKeys $old (not (hasKey $old "metrics-token")) }}
{{- fail "existingKeys has no `metrics-token`: add one, as from `openssl rand -hex 32`" }}
{{- end }}
{{- if not .Values.existingKeys }}
apiVersion: v1
kind: Secret
metadata: {{- include "stoker.metadata" (list . "-keys") | nindent 2 }}
  # The data folder is kept too, and cannot be read without its key.
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range list "token" "metrics-token" "encryption-key" "nats-password" }}
  {{ . }}: {{ get $old . | default (randBytes 32 | sha256sum | b64enc) }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
data:
  {{- range $key, $value := .Values.secrets }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
  {{- if $login.user }}
  registry-password: {{ required "images.login.password is required with a user" $login.password | b64enc }}
  {{- end }}
{{- if $login.user }}
{{- range list .Release.Namespace (include "stoker.jobs" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-registry
  namespace: {{ quote . }}
  labels: {{- include "stoker.labels" $ | nindent 4 }}
{{ include "stoker.login" $ }}
{{- end }}
{{- end }}
