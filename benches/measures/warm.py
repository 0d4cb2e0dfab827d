"""Jobs on a warm node with one GPU, beside plain Kubernetes Jobs on a node like it."""

import random
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from .bench import table, until
from .cluster import NUMBERS, REGISTRY, Submit, own, plain, serving

ROUNDS = 9
QUEUED = 10
# The first is marked as having the worker.
IMAGE, BARE = f"{REGISTRY}/train-cuda:12", f"{REGISTRY}/train-cudnn:12"


def lone(submit: Submit, image: str, marks: Path) -> tuple[float, float]:
    """Seconds until the command starts, and until its result is known."""
    # The last pod is gone by then, and the kubelet's one-second beat is met at any point.
    time.sleep(2 + random.random())
    mark, began = marks / str(next(NUMBERS)), time.time()
    until(submit(f": >/marks/{mark.name}", image), 0.02)
    return mark.stat().st_mtime - began, time.time() - began


def gaps(submit: Submit, image: str, marks: Path) -> list[float]:
    """From the end of each queued job's command to the start of the next."""
    names = [str(next(NUMBERS)) for _ in range(QUEUED)]
    script = ": >/marks/{0}.start; sleep {1:.2f}; : >/marks/{0}.end"
    for is_done in [submit(script.format(it, 2 + random.random()), image) for it in names]:
        until(is_done, 0.5)
    spans = [[(marks / f"{it}.{end}").stat().st_mtime for end in ("start", "end")] for it in names]
    return [later[0] - earlier[1] for earlier, later in pairwise(sorted(spans))]


def run() -> None:
    random.seed(1)
    for number, pool in [("1", "own"), ("2", "plain")]:
        subprocess.run(["scripts/lab", "node-up", number, "1", f"pool={pool}"], check=True)
    images = {IMAGE: {"worker": "/usr/local/bin/stoker-worker"}}
    with serving(IMAGE, {"selector": {"pool": "own"}}, images=images) as (stoker, marks):
        systems = {
            "A plain Job": (plain(marks, "plain"), IMAGE),
            "Stoker, worker in the image": (own(stoker), IMAGE),
            "Stoker, worker copied in": (own(stoker), BARE),
        }
        # The first round pulls the images.
        rounds = [[lone(*it, marks) for it in systems.values()] for _ in range(ROUNDS + 1)][1:]
        figures = [
            [*map(median, zip(*samples, strict=True)), median(gaps(*system, marks))]
            for system, samples in zip(systems.values(), zip(*rounds, strict=True), strict=True)
        ]
        weigh = "seq 3000000; sleep 1; grep VmHWM /proc/1/status >/marks/peak"
        until(own(stoker)(weigh, IMAGE), 0.5)
        peak = int((marks / "peak").read_text().split()[1]) / 1024
    for number in "12":
        subprocess.run(["scripts/lab", "node-down", number], check=True)
    rows = [["Warm node, seconds", "Submit to command", "Submit to result", "GPU idle between"]]
    for name, medians in zip(systems, figures, strict=True):
        pairs = zip(medians, figures[0], strict=True)
        rows.append([name, *(f"{it:.2f} ({it / peer:.2f})" for it, peer in pairs)])
    table(*rows)
    table(["Resident", "MiB"], ["Worker in a pod, at its peak", f"{peak:.1f}"])
