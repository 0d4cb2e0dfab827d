# Two GPU pools of a Scaleway Kapsule cluster, grown from zero. The API key's secret is read from
# SCW_SECRET_KEY. docs/operating/providers.md says how to make the pools.
worker_url: http://stoker.stoker.svc:7117
kubernetes:
  namespace: stoker
  worker_image: rg.fr-par.scw.cloud/example/stoker-worker:1
registries:
  rg.fr-par.scw.cloud: {user: nologin, password: {env: SCW_SECRET_KEY}}
kinds:
  rl:
    models: [dqn, ppo, a2c, sac, td3]
    pools: [ci-rl, ci-training]
    fallback: true # to an L40S, while there are no L4s
    image: rg.fr-par.scw.cloud/example/train-cuda:12
  supervised:
    models: [lstm, cnn, mlp, transformer, tft]
    pools: [ci-training]
    image: rg.fr-par.scw.cloud/example/train-cudnn:12
pools:
  ci-rl: # L4-1-24G
    selector: {k8s.scaleway.com/pool-name: ci-rl}
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
    max: 4
    price: {hourly: 0.7875, increment: 1m, minimum: 1m}
    provider: &kapsule
      type: scaleway
      region: fr-par
      cluster_id: 00000000-0000-0000-0000-000000000000
    check: &vector-add
      image: nvcr.io/nvidia/k8s/cuda-sample:vectoradd-cuda12.5.0-ubuntu22.04
    template: &private-images
      spec: {imagePullSecrets: [{name: registry}]}
    warm: # costs a node for 45 hours a week
      - {cron: "30 8 * * 1-5", timezone: Europe/Amsterdam, for: 9h, nodes: 1}
    refresh:
      - {cron: "0 * * * *"}
  ci-training: # L40S-1-48G
    selector: {k8s.scaleway.com/pool-name: ci-training}
    node: {gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 96Gi}
    max: 2
    price: {hourly: 1.47, increment: 1m, minimum: 1m}
    provider: *kapsule
    check: *vector-add
    template: *private-images
