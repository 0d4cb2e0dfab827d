# stoker run --local examples/torch-classifier/job.yaml
name: torch-digits
model: cnn
workdir: .
packages: requirements.txt
command: python train.py --checkpoints "$STOKER_CHECKPOINT_DIR"
gates: [val_accuracy >= 0.95]
outputs: [model.pt]
