# stoker run --local --slots 4 examples/sb3-ppo/shared.yaml
# Four seeds on one GPU. In a cluster, the pool needs `gpu_sharing`.
name: sb3-shared
model: ppo
gpus: 0.25
seeds: 4
workdir: .
packages: requirements.txt
env: {OMP_NUM_THREADS: 1}
command: python train.py --steps 20480 --seed $SEED
gates: [reward >= 100]
