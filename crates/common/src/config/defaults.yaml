# What Stoker uses where a config has no `kinds` or no `pools`.
kinds:
  rl:
    models: [dqn, ppo, a2c, sac, td3]
    pools: [ci-rl, ci-training]
    image: train-cuda:12
  supervised:
    models: [lstm, cnn, mlp, transformer, tft]
    pools: [ci-training]
    image: train-cudnn:12
  cpu:
    pools: [ci-compile-cpu]
pools:
  ci-rl: # L4-1-24G
    selector: {k8s.scaleway.com/pool-name: ci-rl}
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
    price: {hourly: 0.7875, increment: 1m, minimum: 1m}
  ci-training: # L40S-1-48G
    selector: {k8s.scaleway.com/pool-name: ci-training}
    node: {gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 96Gi}
    price: {hourly: 1.47, increment: 1m, minimum: 1m}
  ci-compile-cpu: # POP2-32C-128G
    selector: {k8s.scaleway.com/pool-name: ci-compile-cpu}
    node: {cpus: 32, memory: 128Gi}
    price: {hourly: 1.18, increment: 1h, minimum: 1h}
