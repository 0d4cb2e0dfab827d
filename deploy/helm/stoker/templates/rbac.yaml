{{- $name := include "stoker.name" . }}
{{- $jobs := include "stoker.jobs" . }}
{{- if eq $jobs .Release.Namespace }}
{{- fail "jobs.namespace must differ from the release's: whoever makes pods there can read the dispatcher's keys" }}
{{- end }}
{{- $providers := list }}
{{- range .Values.config.pools }}{{ $providers = append $providers (dig "provider" "type" "static" .) }}{{ end }}
{{- $scales := without $providers "static" }}
{{- $deletes := and .Values.rbac.deleteNodes (has "autoscaler" $providers) }}
{{- $clusterName := printf "%s:%s" .Release.Namespace $name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
{{- if .Values.jobs.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $jobs }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ .Values.jobs.podSecurity }}
  # It may have volumes of data sets and checkpoints.
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $clusterName }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
rules:
  # To see nodes, and what other pods already use of them.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  {{- if $scales }}
  # To cordon a node before releasing it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch{{ if $deletes }}, delete{{ end }}]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $clusterName }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $clusterName }}}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $jobs }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, delete]}
  # Each is owned by its pod, and is removed with it.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  {{- if .Values.networkPolicy.enabled }}
  # So is each of these, which lets the pods of a job with `nodes` reach one another.
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $jobs }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
