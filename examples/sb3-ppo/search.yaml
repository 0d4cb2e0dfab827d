# stoker run --local examples/sb3-ppo/search.yaml
name: sb3-search
model: ppo
workdir: .
packages: requirements.txt
env: {OMP_NUM_THREADS: 1}
command: |
  echo '::progress {"total": 40960}'
  python train.py --steps 40960 --lr $LR --clip $CLIP --batch $BATCH
matrix: {LR: {log_uniform: [1e-5, 1e-2]}, CLIP: {uniform: [0.1, 0.3]}, BATCH: [64, 256]}
trials: 24
parallel: 4
rank: max mean(reward, 3)
stop_early: true
gates: [reward >= 195]
outputs: [model.zip]
