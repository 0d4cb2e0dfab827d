"""Scores `model.json` on `data/test.json`, which it has never seen."""

import json
from pathlib import Path

from train import predict

weights = json.loads(Path("model.json").read_text())
samples = json.loads(Path("data/test.json").read_text())
accuracy = sum(round(predict(weights, x, y)) == label for x, y, label in samples) / len(samples)
print("::progress", json.dumps({"metrics": {"accuracy": accuracy}}))
