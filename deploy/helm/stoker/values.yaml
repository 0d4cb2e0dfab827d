# docs/guides/deploy.md goes through these.

images:
  # Required. Where deploy/images/build has put stoker, stoker-worker, train-cuda and train-cudnn.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For a private registry. Nodes pull with it, and the dispatcher looks tags up with it.
  login: {user: "", password: ""}
  # More pull Secrets, each of which must be in both this namespace and the jobs'.
  pullSecrets: []

# stoker.yaml (docs/reference/config.md). The chart fills in what it knows: addresses, images, NATS and keys.
config:
  # Set a pool to null to do without it. One with no `selector` is Kapsule's pool of that name.
  # To grow one from zero, give it a `provider` and a `max`.
  pools:
    ci-rl: # L4-1-24G
      node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
      price: {hourly: 0.7875, increment: 1m, minimum: 1m}
    ci-training: # L40S-1-48G
      node: {gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 96Gi}
      price: {hourly: 1.47, increment: 1m, minimum: 1m}
    ci-compile-cpu: # POP2-32C-128G
      node: {cpus: 32, memory: 128Gi}
      price: {hourly: 1.18, increment: 1h, minimum: 1h}
  # These three keep to the pools that are left.
  kinds:
    rl: {models: [dqn, ppo, a2c, sac, td3], pools: [ci-rl, ci-training]}
    supervised: {models: [lstm, cnn, mlp, transformer, tft], pools: [ci-training]}
    cpu: {pools: [ci-compile-cpu]}

# Each becomes a file, which the config names as {file: /etc/stoker/secrets/NAME}.
secrets: {}
# Secrets of your own, whose keys become files in that same folder.
existingSecrets: []
# A Secret with `token`, `metrics-token`, `encryption-key` (64 hex digits) and, for the built-in NATS,
# `nats-password`. By default the chart makes one, once. Argo CD and `helm template` cannot see
# that it exists and would make it anew, so with them give your own, and `tls.secret` too.
existingKeys: ""

jobs:
  # Where job pods run, apart from the dispatcher's Secrets. By default, <this namespace>-jobs.
  namespace: ""
  createNamespace: true
  # `baseline` refuses privileged pods and hostPath volumes, in a pool's `template` too.
  podSecurity: baseline

rbac:
  # Granted only if a pool's provider is `autoscaler`. Karpenter keeps a node whose GPUs never came
  # until it is deleted. With cluster-autoscaler, this can be off.
  deleteNodes: true

# More than one needs `config.failover` (docs/operating/failover.md), and keeps no data volume.
replicas: 1

tls:
  # The dispatcher serves HTTPS. By default the chart makes an authority, once, and a certificate,
  # which the built-in NATS serves too.
  enabled: true
  # A Secret of your own instead, with `tls.crt`, `tls.key` and their authority as `ca.crt`. The
  # certificate must be made out to <release>.<namespace>.svc.
  secret: ""

# The data folder. It is kept when the release is uninstalled.
persistence:
  size: 20Gi
  storageClass: ""
  existingClaim: ""

nats:
  # One server, which syncs on write. For your own, turn this off and set config.nats.
  builtIn: true
  image: docker.io/library/nats:2.15.1-alpine
  size: 5Gi
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}

# With a host, there is an Ingress, and https://<host> is the public_url.
ingress:
  host: ""
  className: ""
  annotations: {}
  # The host's certificate. By default <release>-tls, for cert-manager to fill.
  tlsSecret: ""

gpuOperator:
  # With the namespace of NVIDIA's operator, the chart writes its time-slicing config for the pools
  # that have `gpu_sharing` (docs/concepts/gpus.md).
  namespace: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the dispatcher, besides jobs: your ingress controller and
  # Prometheus. With none listed, anyone may.
  clients: []
  # Those that may reach the built-in NATS, besides the dispatcher.
  natsClients: []
  # Egress rules for jobs, besides the dispatcher, DNS and public addresses.
  jobEgress: []

monitoring:
  # `auto` is wherever the Prometheus operator is installed.
  serviceMonitor: auto
  rules: auto
  # For those two, such as {release: monitoring} where Prometheus selects by that.
  labels: {}
  # Where alerts link to: your copy of docs/runbook.md.
  runbookUrl: docs/runbook.md
  # A ConfigMap for Grafana's sidecar.
  dashboards: true
  dashboardLabels: {grafana_dashboard: "1"}

logFormat: json
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
hostAliases: []
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 2Gi}
# For the dispatcher and NATS. Keep both off the pools that scale, or a node never goes.
nodeSelector: {}
tolerations: []
priorityClassName: ""
