# Two GPU pools whose nodes are already there. The addresses and node sizes are the lab's (see
# CONTRIBUTING.md); put in your own.
worker_url: http://198.18.0.1:7117
nats: {url: "nats://198.18.0.1:4222"}
kubernetes:
  namespace: stoker
  worker_image: 198.18.0.1:5000/stoker-worker:1
registries:
  198.18.0.1:5000: {plain_http: true}
kinds:
  rl:
    models: [dqn, ppo, a2c, sac, td3]
    pools: [ci-rl, ci-training]
    image: 198.18.0.1:5000/train-cuda:12
  supervised:
    models: [lstm, cnn, mlp, transformer, tft]
    pools: [ci-training]
    image: 198.18.0.1:5000/train-cudnn:12
pools:
  ci-rl:
    selector: {k8s.scaleway.com/pool-name: ci-rl}
    node: {gpus: 1, gpu_memory: 24GB, cpus: 2, memory: 4Gi}
    price: {hourly: 0.7875}
  ci-training:
    selector: {k8s.scaleway.com/pool-name: ci-training}
    node: {gpus: 1, gpu_memory: 48GB, cpus: 2, memory: 4Gi}
    price: {hourly: 1.47}
