{{/* stoker.yaml: `config`, with what it leaves unsaid filled in. */}}
{{- define "stoker.config" -}}
{{- $name := include "stoker.name" . -}}
{{- $config := deepCopy .Values.config -}}

{{- $pullSecrets := include "stoker.pullSecrets" . | fromJsonArray -}}
{{- range $poolName, $pool := $config.pools -}}
  {{- if not (hasKey $pool "selector") -}}
    {{- $_ := set $pool "selector" (dict "k8s.scaleway.com/pool-name" (dig "provider" "pool" $poolName $pool)) -}}
  {{- end -}}
  {{- if $pullSecrets -}}
    {{- $all := concat $pullSecrets (dig "template" "spec" "imagePullSecrets" list $pool) -}}
    {{- $_ := mergeOverwrite $pool (dict "template" (dict "spec" (dict "imagePullSecrets" $all))) -}}
  {{- end -}}
{{- else -}}
  {{- fail "config.pools is empty: keep one of the three, or add your own" -}}
{{- end -}}

{{- $images := dict -}}
{{- range $kindName, $image := dict "rl" "train-cuda" "supervised" "train-cudnn" "cpu" "" -}}
  {{- with get $config.kinds $kindName -}}
    {{- $pools := .pools -}}
    {{- range list "ci-rl" "ci-training" "ci-compile-cpu" -}}
      {{- if not (hasKey $config.pools .) }}{{ $pools = without $pools . }}{{ end -}}
    {{- end -}}
    {{- $_ := set . "pools" $pools -}}
    {{- if not $pools -}}
      {{- $_ := unset $config.kinds $kindName -}}
    {{- else if and $image (not .image) -}}
      {{- $_ := set . "image" (include "stoker.image" (list $ $image)) -}}
      {{- $_ := set $images .image (dict "worker" "/usr/local/bin/stoker-worker") -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if not $config.kinds }}{{ fail "no kind has a pool: list your pools under config.kinds.<kind>.pools" }}{{ end -}}

{{- $known := dict
  "worker_url" (printf "%s://%s.%s.svc:7117" (include "stoker.scheme" .) $name .Release.Namespace)
  "encryption_key" (dict "file" "/etc/stoker/keys/encryption-key")
  "metrics_token" (dict "file" "/etc/stoker/keys/metrics-token")
  "images" $images
  "kubernetes" (dict "namespace" (include "stoker.jobs" .) "worker_image" (include "stoker.image" (list . "stoker-worker")) "network_policies" .Values.networkPolicy.enabled)
-}}
{{- if $config.encryption_key }}{{ fail "config.encryption_key is the chart's to set: use existingKeys" }}{{ end -}}
{{- if $config.metrics_token }}{{ fail "config.metrics_token is the chart's to set: use existingKeys" }}{{ end -}}
{{- if dig "kubernetes" "namespace" "" $config }}{{ fail "config.kubernetes.namespace is the chart's to set: use jobs.namespace" }}{{ end -}}
{{- if $config.tls }}{{ fail "config.tls is the chart's to set: use tls.secret" }}{{ end -}}
{{- if and .Values.tls.secret (not .Values.tls.enabled) }}{{ fail "tls.secret is not used while tls.enabled is false: remove one" }}{{ end -}}
{{- if .Values.tls.enabled -}}
  {{- $_ := set $known "tls" (dict "certificate" "/etc/stoker/tls/tls.crt" "key" "/etc/stoker/tls/tls.key" "ca" "/etc/stoker/tls/ca.crt") -}}
{{- end -}}
{{- if and (gt (int .Values.replicas) 1) (not (hasKey $config "failover")) }}{{ fail "replicas above 1 needs config.failover" }}{{ end -}}
{{- with .Values.ingress.host }}{{ $_ := set $known "public_url" (printf "https://%s" .) }}{{ end -}}
{{- with .Values.images.login.user -}}
  {{- $login := dict "user" . "password" (dict "file" "/etc/stoker/secrets/registry-password") -}}
  {{- $_ := set $known "registries" (dict (include "stoker.registryHost" $) $login) -}}
{{- end -}}
{{- if .Values.nats.builtIn -}}
  {{- if $config.nats }}{{ fail "config.nats names your own server: set nats.builtIn to false" }}{{ end -}}
  {{- if hasKey $config "failover" }}{{ $_ := set $known "failover" (dict "stream_replicas" 1) }}{{ end -}}
  {{- $host := printf "%s-nats.%s.svc" $name .Release.Namespace -}}
  {{- $_ := set $known "nats" (dict
    "url" (printf "nats://%s:4222" $host)
    "monitor_url" (printf "http://%s:8222" $host)
    "user" "stoker"
    "password" (dict "file" "/etc/stoker/keys/nats-password")
  ) -}}
  {{- if include "stoker.makesCertificate" . }}{{ $_ := set $known.nats "tls" (dict "ca" $known.tls.ca) }}{{ end -}}
{{- end -}}
{{- toYaml (mergeOverwrite $known $config) -}}
{{- end }}
