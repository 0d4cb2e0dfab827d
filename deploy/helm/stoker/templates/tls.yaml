{{- $name := include "stoker.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $workerUrl := (include "stoker.config" . | fromYaml).worker_url }}

{{- /* A worker keeps the address that it started with, and stops its job if that falls silent. */}}
{{- $scheme := first (splitList ":" $workerUrl) }}
{{- $pods := dict }}
{{- if .Release.IsUpgrade }}{{ $pods = lookup "v1" "Pod" (include "stoker.jobs" .) "" }}{{ end }}
{{- range $pod := $pods.items }}
{{- range (first $pod.spec.containers).env }}
{{- if and (eq .name "STOKER_WORKER_URL") (ne (first (splitList ":" .value)) $scheme) (has $pod.status.phase (list "Pending" "Running")) }}
{{- fail (printf "the job in pod %s calls %s, and would be cut off: pause the pools and let jobs end first, or set tls.enabled to %t" $pod.metadata.name .value (eq $scheme "http")) }}
{{- end }}
{{- end }}
{{- end }}

{{- if include "stoker.makesCertificate" . }}
{{- if and .Values.existingKeys (not (lookup "v1" "Secret" $namespace .Values.existingKeys)) }}
{{- fail "existingKeys cannot be seen from here, so each render would make a new authority and cut running jobs off: make that Secret first, or with Argo CD or `helm template` give tls.secret too" }}
{{- end }}
{{- $old := dig "data" dict (lookup "v1" "Secret" $namespace (include "stoker.tlsSecret" .)) }}
{{- $ca := "" }}
{{- if hasKey $old "ca.key" }}
{{- $ca = buildCustomCert (get $old "ca.crt") (get $old "ca.key") }}
{{- else }}
{{- $ca = genCAWithKey (printf "%s.%s authority" $name $namespace) 3650 (genPrivateKey "ecdsa") }}
{{- end }}

{{- /* The first two are for `kubectl port-forward`. */}}
{{- $hosts := list "127.0.0.1" "localhost" }}
{{- range list $name (printf "%s-nats" $name) }}
{{- $hosts = concat $hosts (list . (printf "%s.%s" . $namespace) (printf "%s.%s.svc" . $namespace) (printf "%s.%s.svc.cluster.local" . $namespace)) }}
{{- end }}
{{- range splitList "," $workerUrl }}{{ $hosts = append $hosts (urlParse (trim .)).hostname }}{{ end }}
{{- $addresses := list }}
{{- $names := list }}
{{- range uniq $hosts }}
{{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- $certificate := genSignedCertWithKey $name $addresses $names 3650 $ca (genPrivateKey "ecdsa") }}
apiVersion: v1
kind: Secret
metadata: {{- include "stoker.metadata" (list . "-certificate") | nindent 2 }}
  # Running jobs and clients trust this authority. Each upgrade has it sign a new certificate.
  annotations: {helm.sh/resource-policy: keep}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc $ca.Cert }}
  ca.key: {{ b64enc $ca.Key }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
{{- end }}
