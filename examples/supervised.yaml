# Teaches a small neural network to tell two interleaved spirals apart, in a few seconds, using only
# Python's standard library. The program is inline, so this one file runs anywhere.
name: mlp-spirals
model: mlp
timeout: 10m
env:
  SEED: 7
  EPOCHS: 200
  LEARNING_RATE: 3e-2
command:
  - python3
  - -c
  - |
    import json
    import math
    import os
    import random

    Sample = tuple[float, float, int]

    HIDDEN = 32
    rng = random.Random(int(os.environ["SEED"]))


    def spirals(count: int) -> list[Sample]:
        samples = []
        for index in range(count):
            label, radius = index % 2, rng.uniform(0.3, 3.0)
            angle = 2.5 * radius + math.pi * label + rng.gauss(0, 0.3)
            samples.append((radius * math.cos(angle), radius * math.sin(angle), label))
        return samples


    class Network:
        """One hidden layer. A unit is its two input weights, its bias and its output weight."""

        def __init__(self) -> None:
            self.units = [[rng.gauss(0, 1) for _ in range(3)] + [0.0] for _ in range(HIDDEN)]

        def forward(self, x: float, y: float) -> tuple[list[float], float]:
            hidden = [math.tanh(a * x + b * y + bias) for a, b, bias, _ in self.units]
            logit = sum(h * unit[3] for h, unit in zip(hidden, self.units, strict=True))
            return hidden, 0.5 + 0.5 * math.tanh(logit / 2)

        def learn(self, sample: Sample, rate: float) -> float:
            """Takes one step of gradient descent, and returns the loss before it."""
            x, y, label = sample
            hidden, guess = self.forward(x, y)
            error = rate * (guess - label)
            for h, unit in zip(hidden, self.units, strict=True):
                blame = error * unit[3] * (1 - h * h)
                unit[0] -= blame * x
                unit[1] -= blame * y
                unit[2] -= blame
                unit[3] -= error * h
            return -math.log(max(guess if label else 1 - guess, 1e-12))

        def accuracy(self, samples: list[Sample]) -> float:
            right = sum(round(self.forward(x, y)[1]) == label for x, y, label in samples)
            return right / len(samples)


    def main() -> None:
        network, training, held_out = Network(), spirals(600), spirals(300)
        epochs, rate = int(os.environ["EPOCHS"]), float(os.environ["LEARNING_RATE"])
        for epoch in range(1, epochs + 1):
            rng.shuffle(training)
            loss = sum(network.learn(sample, rate) for sample in training) / len(training)
            metrics = {"loss": loss, "accuracy": network.accuracy(held_out)}
            print("::progress", json.dumps({"step": epoch, "total": epochs, "metrics": metrics}))
            if epoch == 1 or epoch % 50 == 0:
                print(f"epoch {epoch}: loss {loss:.3f}, held-out accuracy {metrics['accuracy']:.1%}")


    main()
