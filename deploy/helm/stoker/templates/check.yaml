{{- /* An upgrade stops the old dispatcher first. So before it, the new image reads the new config. */}}
{{- $name := include "stoker.name" . }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "stoker.metadata" (list . "-check") | nindent 2 }}
  annotations: {{ toJson $hook }}
data:
  stoker.yaml: | {{- include "stoker.config" . | nindent 4 }}
{{- if .Values.images.login.user }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "stoker.metadata" (list . "-check") | nindent 2 }}
  annotations: {{ toJson $hook }}
{{ include "stoker.login" . }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata: {{- include "stoker.metadata" (list . "-check") | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $hook | toJson }}
spec: {{- include "stoker.pod" . | replace (printf "\"%s-registry\"" $name) (printf "\"%s-check\"" $name) | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  containers:
    - name: check
      image: {{ include "stoker.image" (list . "stoker") | quote }}
      # So that the login is tried, even where the node has the image.
      imagePullPolicy: {{ eq .Values.images.pullPolicy "Never" | ternary "Never" "Always" }}
      command: [stoker, validate, --config, /etc/stoker/config/stoker.yaml]
      resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 128Mi}}
      {{- include "stoker.container" . | nindent 6 }}
      volumeMounts: [{name: config, mountPath: /etc/stoker/config, readOnly: true}]
  volumes: [{name: config, configMap: {name: {{ $name }}-check}}]
