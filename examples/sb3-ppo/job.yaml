# stoker run --local examples/sb3-ppo/job.yaml
name: sb3-cartpole
model: ppo
workdir: .
packages: requirements.txt
# Stable-Baselines3 prints its step but not its total, which a finish estimate needs.
command: |
  echo '::progress {"total": 51200}'
  python train.py --steps 51200 --lr "${LR:-3e-4}" --seed "${SEED:-0}"
gates: [reward >= 195]
outputs: [model.zip]
