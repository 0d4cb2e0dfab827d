{{- with .Values.gpuOperator.namespace }}
# For NVIDIA's device plugin. A node takes the entry that its label nvidia.com/device-plugin.config
# names.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stoker.name" $ }}-time-slicing
  namespace: {{ quote . }}
  labels: {{- include "stoker.labels" $ | nindent 4 }}
data:
  {{- $entries := dict "whole" (toYaml (dict "version" "v1")) }}
  {{- range $.Values.config.pools }}
  {{- if and .gpu_sharing (not .gpu_sharing.mig) }}
  {{- $slices := int .gpu_sharing.slices }}
  {{- /* A job asks for several slices to get a larger part of the card, or all of it. */}}
  {{- $slicing := dict "renameByDefault" false "failRequestsGreaterThanOne" false
        "resources" (list (dict "name" "nvidia.com/gpu" "replicas" $slices)) }}
  {{- $entry := dict "version" "v1" "sharing" (dict "timeSlicing" $slicing) }}
  {{- $_ := set $entries (printf "slices-%d" $slices) (toYaml $entry) }}
  {{- end }}
  {{- end }}
  {{- toYaml $entries | nindent 2 }}
{{- end }}
