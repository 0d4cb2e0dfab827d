"""Draws points inside and outside a ring, and divides them into a training set and a test set."""

import json
import math
import random
from pathlib import Path

rng = random.Random(7)
Path("data").mkdir(exist_ok=True)
for name, count in [("train", 2000), ("test", 500)]:
    points = [(rng.uniform(-2, 2), rng.uniform(-2, 2)) for _ in range(count)]
    samples = [(x, y, int(math.hypot(x, y) < 1.5)) for x, y in points]
    Path(f"data/{name}.json").write_text(json.dumps(samples))
    print(f"{count} samples to {name} on")
