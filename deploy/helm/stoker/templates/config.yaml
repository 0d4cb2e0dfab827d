apiVersion: v1
kind: ConfigMap
metadata: {{- include "stoker.metadata" (list . "") | nindent 2 }}
data:
  stoker.yaml: | {{- include "stoker.config" . | nindent 4 }}
