# Fails if a change trains a worse model than main does. `two-changes.sh` shows it at work.
name: sb3-check
model: ppo
workdir: .
packages: requirements.txt
env: {OMP_NUM_THREADS: 1}
command: python train.py --steps 20480 --seed $SEED
seeds: 3
gates: [reward >= baseline]
