# stoker run --local examples/torch-ddp/job.yaml
name: ddp-spirals
model: mlp
nodes: 2
workdir: .
packages: requirements.txt
command: torchrun train.py --checkpoints "$STOKER_CHECKPOINT_DIR"
gates: [val_accuracy >= 0.95]
outputs: [model.pt]
