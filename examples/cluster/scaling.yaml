# Two GPU pools that grow from zero in the lab (see CONTRIBUTING.md). Run it from the repository's
# root. Each node shows its GPU ten seconds after it has pulled its driver.
worker_url: http://198.18.0.1:7117
kubernetes:
  namespace: stoker
  worker_image: 198.18.0.1:5000/stoker-worker:1
  driver_pods: {app: lab-driver}
registries:
  198.18.0.1:5000: {plain_http: true}
kinds:
  rl:
    models: [dqn, ppo, a2c, sac, td3]
    pools: [ci-rl]
    image: 198.18.0.1:5000/train-cuda:12
  supervised:
    models: [lstm, cnn, mlp, transformer, tft]
    pools: [ci-training]
    image: 198.18.0.1:5000/train-cudnn:12
pools:
  ci-rl:
    selector: {pool: ci-rl}
    node: {gpus: 1, gpu_memory: 24GB, cpus: 2, memory: 4Gi}
    max: 2
    idle_timeout: 20s
    price: {hourly: 0.7875}
    provider:
      type: command
      grow: [scripts/lab-provider, grow, pool=ci-rl, "1", "10"]
      release: [scripts/lab-provider, release]
      list: [scripts/lab-provider, list, pool=ci-rl]
    # The lab has no CUDA. scaleway.yaml has a real check.
    check: {image: "198.18.0.1:5000/pause:1", command: [echo, passed]}
  ci-training:
    selector: {pool: ci-training}
    node: {gpus: 1, gpu_memory: 48GB, cpus: 2, memory: 4Gi}
    max: 1
    idle_timeout: 20s
    price: {hourly: 1.47}
    provider:
      type: command
      grow: [scripts/lab-provider, grow, pool=ci-training, "1", "10"]
      release: [scripts/lab-provider, release]
      list: [scripts/lab-provider, list, pool=ci-training]
