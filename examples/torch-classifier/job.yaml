# stoker run --local examples/torch-classifier/job.yaml
name: torch-digits
model: cnn
workdir: .
setup: |
  python3 -m venv --system-site-packages .venv
  .venv/bin/pip install --quiet --requirement requirements.txt
command: .venv/bin/python train.py --checkpoints "$STOKER_CHECKPOINT_DIR"
gates: [val_accuracy >= 0.95]
outputs: [model.pt]
