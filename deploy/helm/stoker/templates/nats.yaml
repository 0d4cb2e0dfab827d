{{- if .Values.nats.builtIn }}
{{- $name := printf "%s-nats" (include "stoker.name" .) }}
{{- $selector := include "stoker.selector" (list . "nats") }}
{{- $hasTls := include "stoker.makesCertificate" . }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "stoker.metadata" (list . "-nats") | nindent 2 }}
data:
  nats.conf: |
    port: 4222
    http_port: 8222
    jetstream {store_dir: /data, sync_interval: always}
    authorization {user: stoker, password: $QUOTED_PASSWORD}
    {{- if $hasTls }}
    tls {cert_file: /etc/tls/tls.crt, key_file: /etc/tls/tls.key}
    {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "stoker.metadata" (list . "-nats") | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec: {{- include "stoker.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "stoker.keys" . | quote }}, key: nats-password}}
            # NATS parses a variable, and would take a password that starts with a digit for a number.
            - {name: QUOTED_PASSWORD, value: "'$(PASSWORD)'"}
          ports: [{name: nats, containerPort: 4222}, {name: monitor, containerPort: 8222}]
          startupProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {httpGet: {path: /healthz, port: monitor}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}, periodSeconds: 30, timeoutSeconds: 5}
          resources: {{ toJson .Values.nats.resources }}
          {{- include "stoker.container" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats, readOnly: true}
            {{- if $hasTls }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- if $hasTls }}
        - {{- include "stoker.tlsVolume" . | nindent 10 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {{- include "stoker.claim" (list . .Values.nats.size) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "stoker.metadata" (list . "-nats") | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports: [{name: nats, port: 4222}, {name: monitor, port: 8222}]
{{- end }}
