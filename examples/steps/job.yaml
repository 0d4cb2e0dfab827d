# Prepares data on a CPU, trains on a GPU node, and evaluates on a CPU, with only Python's standard
# library. Each step starts with the outputs of the steps that it needs.
name: prepare
kind: cpu
image: python:3.12
workdir: .
command: python3 prepare.py
outputs: data
---
name: train
model: mlp
needs: prepare
workdir: .
command: python3 train.py
outputs: model.json
---
name: evaluate
kind: cpu
image: python:3.12
needs: [prepare, train]
workdir: .
command: python3 evaluate.py
gates: accuracy >= 0.95
