"""The gap between a step that reports progress and its child, beside a cold start in the same run.

The child's pool is at zero, and has the nodes and the image of `cold.py`'s first case.
"""

import os
import subprocess
from pathlib import Path
from statistics import median

from .bench import Stoker, table, until
from .cluster import NUMBERS, REGISTRY, serving
from .cold import IMAGE, ROUNDS, nodes_of, pool_of, provide, through

SECONDS = 90
BAR = f'echo "::progress {{\\"step\\": $n, \\"total\\": {SECONDS}}}"'


def gap(stoker: Stoker, marks: Path) -> tuple[float, float]:
    """The seconds from the parent's last line to the child's first, and how long its node idled."""
    end, start = (marks / str(next(NUMBERS)) for _ in range(2))
    work = f"for n in $(seq {SECONDS}); do sleep 1; {BAR}; done; head -c 10000000 /dev/zero >data"
    fields = {"pool": "cpus", "gpus": 0, "image": f"{REGISTRY}/pause:1", "outputs": "data"}
    parent = stoker.submit(command=f"{work}; : >/marks/{end.name}", **fields)[0]["id"]
    child = stoker.submit(command=f"test -s data; : >/marks/{start.name}", needs=parent)[0]["id"]
    until(lambda: any(node["ready"] and node["warm"] for node in nodes_of(stoker)), 0.2)
    (warm := marks / str(next(NUMBERS))).touch()
    stoker.wait(child, 0.2)
    until(lambda: not nodes_of(stoker), 0.2)
    ended = end.stat().st_mtime
    return start.stat().st_mtime - ended, max(0, ended - warm.stat().st_mtime)


def run() -> None:
    subprocess.run(["scripts/lab", "image", "large:1", "400"], capture_output=True, check=True)
    os.environ["LAB_DRIVER"] = "gpu-driver:1"
    provide("grow", "pool=cpus", "0", STOKER_TARGET="1")
    pool = pool_of("steps")
    cpus = {"selector": {"pool": "cpus"}, "node": {"gpus": 0, "cpus": 1, "memory": "1Gi"}}
    with serving(IMAGE, pool, {"cpus": cpus}) as (stoker, marks):
        rounds = [(through(stoker, marks), *gap(stoker, marks)) for _ in range(ROUNDS)]
    cold, between, idle = (median(it) for it in zip(*rounds, strict=True))
    table(
        ["Steps, seconds", "Gap", "A cold start", "Ratio", "Node idle before"],
        ["From zero", f"{between:.1f}", f"{cold:.1f}", f"{between / cold:.2f}", f"{idle:.1f}"],
    )
