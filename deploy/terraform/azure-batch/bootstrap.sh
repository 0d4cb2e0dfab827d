#!/bin/sh
# A Batch pool's start task. It puts the worker where every task finds it, and fails unless the node
# shows as many GPUs as its argument says. Stoker shows the end of what it prints.
set -eu

install -m 755 stoker-worker "$AZ_BATCH_NODE_SHARED_DIR/stoker-worker"
"$AZ_BATCH_NODE_SHARED_DIR/stoker-worker" --version

[ "$1" -gt 0 ] || exit 0
cards=$(nvidia-smi --list-gpus 2>&1) || true
echo "$cards"
found=$(echo "$cards" | grep -c '^GPU ') || true
if [ "$found" -lt "$1" ]; then
  echo "the node shows $found of $1 GPU" >&2
  exit 1
fi
