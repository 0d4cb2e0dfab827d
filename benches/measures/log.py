"""A job that writes 1 GB, beside the same command piped to a file."""

import os
import subprocess
from functools import partial
from statistics import median

from .bench import dispatcher, folder, table, timed

ROUNDS = 3
LINE = "epoch 3 iteration 51200 of 100000, loss 0.4312, learning rate 0.0003, 1843 samples/s"
WRITERS = {
    "`yes`": f"(yes '{LINE}' || true) | head -c 1000000000",
    "Python's `print`": f"env -u PYTHONUNBUFFERED python -c "
    f"'for _ in range({10**9 // (len(LINE) + 1)}): print(\"{LINE}\")'",
}


def as_a_job(command: str) -> float:
    """From its submission until it has ended, with its log stored."""
    with folder() as where, dispatcher(where, "--local") as stoker:
        took = timed(lambda: stoker.wait(stoker.submit(command=command)[0]["id"], 0.02))
        stored = sum(it.stat().st_size for it in (where / "data/objects/logs").rglob("*-*"))
        if stored < 0.999e9:
            raise RuntimeError(f"only {stored} bytes were stored")
        return took


def to_a_file(command: str) -> tuple[float, float]:
    """How long it took, and how long with a sync, which Stoker's log has."""
    with folder() as where:
        shell = partial(subprocess.run, shell=True, check=True, cwd=where)
        took = timed(partial(shell, f"{command} | cat >log"))
        return took, took + timed(partial(shell, "sync log"))


def run() -> None:
    rows = [["1 GB of log, seconds", "Job", "File", "Ratio", "File, synced", "Ratio"]]
    for name, command in WRITERS.items():
        samples = []
        for _ in range(ROUNDS):
            os.sync()
            samples.append((as_a_job(command), *to_a_file(command)))
        job, file, synced = map(median, zip(*samples, strict=True))
        rows.append([name, *(f"{it:.2f}" for it in (job, file, job / file, synced, job / synced))])
    table(*rows)
