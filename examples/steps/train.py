"""Fits a logistic regression, on the squares of the coordinates, to `data/train.json`."""

import json
import math
from pathlib import Path

EPOCHS = 50


def features(x: float, y: float) -> list[float]:
    return [1, x, y, x * x, y * y]


def predict(weights: list[float], x: float, y: float) -> float:
    logit = sum(w * f for w, f in zip(weights, features(x, y), strict=True))
    return 0.5 + 0.5 * math.tanh(logit / 2)


def main() -> None:
    samples, weights = json.loads(Path("data/train.json").read_text()), [0.0] * 5
    for epoch in range(1, EPOCHS + 1):
        loss = 0.0
        for x, y, label in samples:
            guess = predict(weights, x, y)
            loss -= math.log(max(guess if label else 1 - guess, 1e-12)) / len(samples)
            step = 0.05 * (guess - label)
            weights = [w - step * f for w, f in zip(weights, features(x, y), strict=True)]
        print("::progress", json.dumps({"step": epoch, "total": EPOCHS, "metrics": {"loss": loss}}))
    Path("model.json").write_text(json.dumps(weights))


if __name__ == "__main__":
    main()
