{{- $name := include "stoker.name" . }}
{{- $selector := include "stoker.selector" (list . "dispatcher") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
spec:
  # One process owns the data folder. Jobs run on while it restarts.
  replicas: 1
  strategy: {type: Recreate}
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
      # The sandbox's first process then reaps whatever git or a provider's program leaves.
      shareProcessNamespace: true
      containers:
        - name: dispatcher
          image: {{ include "stoker.image" (list . "stoker") | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [stoker, serve, --config, /etc/stoker/config/stoker.yaml, --listen, "0.0.0.0:7117"]
          workingDir: /var/lib/stoker
          env:
            - {name: STOKER_DATA_DIR, value: /var/lib/stoker/data}
            - {name: STOKER_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - name: STOKER_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "stoker.keys" . | quote }}, key: token}}
            # For `kubectl exec`.
            - {name: STOKER_URL, value: "http://127.0.0.1:7117"}
            - {name: STOKER_CONFIG, value: /etc/stoker/config/stoker.yaml}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: http, containerPort: 7117}]
          startupProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
          # An engine that has hung releases no node, so it is this and not /healthz.
          livenessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          {{- include "stoker.container" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/stoker}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/stoker/config, readOnly: true}
            - {name: keys, mountPath: /etc/stoker/keys, readOnly: true}
            - {name: secrets, mountPath: /etc/stoker/secrets, readOnly: true}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}}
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
spec:
  selector: {{- $selector | nindent 4 }}
  ports: [{name: http, port: 7117, targetPort: http}]
{{- if not .Values.persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "stoker.claim" (list . .Values.persistence.size) | nindent 2 }}
{{- end }}
