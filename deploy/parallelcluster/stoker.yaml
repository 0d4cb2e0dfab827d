# Stoker's side of cluster.yaml. Give each pool the `price` that you pay.
worker_url: https://stoker.example.com
kinds:
  rl: {models: [dqn, ppo, a2c, sac, td3], pools: [l4, l40s], image: "registry.example.com/train-cuda:12"}
  supervised: {models: [lstm, cnn, mlp, transformer, tft], pools: [l40s], image: "registry.example.com/train-cudnn:12"}
pools:
  l4:
    executor: slurm
    slurm:
      partition: l4
      launcher: pyxis
      ssh: {host: ubuntu@head.example.com, key: head.pem, known_hosts: known_hosts}
    shared_dir: /shared/stoker
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 32Gi}
    slots: 4
  l40s:
    executor: slurm
    slurm:
      partition: l40s
      launcher: pyxis
      ssh: {host: ubuntu@head.example.com, key: head.pem, known_hosts: known_hosts}
    shared_dir: /shared/stoker
    node: {gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 64Gi}
    slots: 4
