{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $jobs := include "stoker.jobs" $ }}
{{- $dispatcher := include "stoker.selector" (list $ "dispatcher") | fromYaml | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "stoker.metadata" (list $ "") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ $dispatcher }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7117}]
      {{- with .clients }}
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $jobs }}}}
        # `stoker doctor` calls the Service.
        - podSelector: {matchLabels: {{ $dispatcher }}}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if $.Values.nats.builtIn }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "stoker.metadata" (list $ "-nats") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "stoker.selector" (list $ "nats") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ $dispatcher }}}}]
      ports: [{port: 4222}, {port: 8222}]
    {{- with .natsClients }}
    - from: {{ toJson . }}
      ports: [{port: 4222}]
    {{- end }}
{{- end }}
---
# A job takes no connection, and reaches neither another job, nor the cluster's private network, nor
# the cloud's metadata service. The dispatcher adds a policy for each pod of a job with `nodes`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "stoker.name" $ }}
  namespace: {{ quote $jobs }}
  labels: {{- include "stoker.labels" $ | nindent 4 }}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/managed-by: stoker}}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}}
          podSelector: {matchLabels: {{ $dispatcher }}}
      ports: [{port: 7117}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- with .jobEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
