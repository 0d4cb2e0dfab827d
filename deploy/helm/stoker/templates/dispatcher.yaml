{{- $name := include "stoker.name" . }}
{{- $selector := include "stoker.selector" (list . "dispatcher") }}
{{- $isAlone := eq (int .Values.replicas) 1 }}
{{- $hasFailover := hasKey .Values.config "failover" }}
{{- $probe := printf "port: http, scheme: %s" (include "stoker.scheme" . | upper) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $isAlone }}
  # One process owns the data folder. Jobs run on while it restarts.
  strategy: {type: Recreate}
  {{- else }}
  # A pod is ready once it has caught up, so there is always one to take over.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations:
        stoker/settings: {{ list (include "stoker.config" .) .Values.secrets .Values.images.login | toJson | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec: {{- include "stoker.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      hostAliases: {{ toJson .Values.hostAliases }}
      {{- if not $isAlone }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      {{- end }}
      # The sandbox's first process then reaps whatever git or a provider's program leaves.
      shareProcessNamespace: true
      containers:
        - name: dispatcher
          image: {{ include "stoker.image" (list . "stoker") | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [stoker, serve, --config, /etc/stoker/config/stoker.yaml, --listen, "0.0.0.0:7117"]
          {{- if $hasFailover }}
          args: [--advertise, "$(POD_IP):7117"]
          {{- end }}
          workingDir: /var/lib/stoker
          env:
            - {name: STOKER_DATA_DIR, value: /var/lib/stoker/data}
            - {name: STOKER_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - name: STOKER_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "stoker.keys" . | quote }}, key: token}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # For `kubectl exec`, which finds the address in the data folder.
            - {name: STOKER_CONFIG, value: /etc/stoker/config/stoker.yaml}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: http, containerPort: 7117}]
          startupProbe: {httpGet: {path: {{ ternary "/healthz" "/readyz" $hasFailover }}, {{ $probe }}}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {httpGet: {path: /readyz, {{ $probe }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: {{ ternary 6 2 $isAlone }}}
          # An engine that has hung releases no node, so it is /readyz. With failover that also fails
          # while NATS is away, and a leader watches its own engine.
          livenessProbe: {httpGet: {path: {{ ternary "/healthz" "/readyz" $hasFailover }}, {{ $probe }}}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          {{- include "stoker.container" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/stoker}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/stoker/config, readOnly: true}
            - {name: keys, mountPath: /etc/stoker/keys, readOnly: true}
            - {name: secrets, mountPath: /etc/stoker/secrets, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/stoker/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- if $isAlone }}
        - {name: data, persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}}
        {{- else }}
        # It is rebuilt from the stream.
        - {name: data, emptyDir: {}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {{- include "stoker.tlsVolume" . | nindent 10 }}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: keys, secret: {secretName: {{ include "stoker.keys" . | quote }}}}
        - name: secrets
          projected:
            sources:
              {{- range prepend .Values.existingSecrets $name }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
    app.kubernetes.io/component: dispatcher
  {{- if include "stoker.hasTransport" . }}
  annotations:
    traefik.ingress.kubernetes.io/service.serversscheme: https
    traefik.ingress.kubernetes.io/service.serverstransport: {{ .Release.Namespace }}-{{ $name }}@kubernetescrd
  {{- end }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports: [{name: http, port: 7117, targetPort: http, appProtocol: {{ include "stoker.scheme" . }}}]
{{- if not $isAlone }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- else if not .Values.persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "stoker.claim" (list . .Values.persistence.size) | nindent 2 }}
{{- end }}
