{{/* What the chart's pods have alike. They pass the `restricted` standard. */}}
{{- define "stoker.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{ include "stoker.pullSecrets" . }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "stoker.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The authority's own key is left out. */}}
{{- define "stoker.tlsVolume" -}}
name: tls
secret:
  secretName: {{ include "stoker.tlsSecret" . | quote }}
  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}, {key: ca.crt, path: ca.crt}]
{{- end }}

{{/* Takes the root, and a size. */}}
{{- define "stoker.claim" -}}
accessModes: [ReadWriteOnce]
resources: {requests: {storage: {{ last . | quote }}}}
{{- with (first .).Values.persistence.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* The body of a pull Secret. */}}
{{- define "stoker.login" -}}
{{- $auth := dict "auth" (printf "%s:%s" .Values.images.login.user .Values.images.login.password | b64enc) -}}
type: kubernetes.io/dockerconfigjson
data:
  .dockerconfigjson: {{ dict "auths" (dict (include "stoker.registryHost" .) $auth) | toJson | b64enc }}
{{- end }}
