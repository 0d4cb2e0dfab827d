"""From submission to command on a pool at zero, beside a plain Job whose node starts as promptly.

Both get the same node: it joins with no GPU, pulls a driver's image, and shows its GPU 10 s later.
The job's image is 400 MiB, and comes over 400 Mbit/s.
"""

import json
import os
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

from .bench import Stoker, table, until
from .cluster import NUMBERS, REGISTRY, api, own, plain, serving

ROUNDS = 3
IMAGE = f"{REGISTRY}/large:1"
PROVIDER = os.path.abspath("scripts/lab-provider")
NODE = ["1", "10", "400"]
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "20 MiB driver": ("gpu-driver:1", {}),
    "400 MiB driver, GPU check": (
        "large-driver:1",
        {"check": {"image": f"{REGISTRY}/pause:1", "command": ["true"]}},
    ),
}


def provide(*arguments: str, **variables: str) -> None:
    env, nowhere = os.environ | variables, subprocess.DEVNULL
    subprocess.run([PROVIDER, *arguments], env=env, stdout=nowhere, check=True)


def as_a_plain_job(marks: Path) -> tuple[float, float, float]:
    """The seconds that the boot took, then the driver, and then the pull and the start."""
    mark, began = marks / str(next(NUMBERS)), time.time()
    provide("grow", "pool=cold-plain", *NODE, STOKER_TARGET="1")
    is_done = plain(marks, "cold-plain")(f": >/marks/{mark.name}", IMAGE)

    def nodes() -> list[Any]:
        return list(api("GET", "/api/v1/nodes?labelSelector=pool%3Dcold-plain")["items"])

    until(lambda: "KubeletReady" in json.dumps(nodes()), 0.1)
    booted = time.time()
    until(lambda: "nvidia.com/gpu" in nodes()[0]["status"]["allocatable"], 0.1)
    equipped = time.time()
    until(is_done, 0.5)
    provide("release", STOKER_NODE=nodes()[0]["metadata"]["name"])
    return booted - began, equipped - booted, mark.stat().st_mtime - equipped


def nodes_of(stoker: Stoker) -> list[Any]:
    pools = json.loads(stoker.text("GET", "/v1/pools"))["pools"]
    return list(next(pool["nodes"] for pool in pools if pool["name"] == "gpus"))


def through(stoker: Stoker, marks: Path) -> float:
    mark, began = marks / str(next(NUMBERS)), time.time()
    until(own(stoker)(f": >/marks/{mark.name}", IMAGE), 0.5)
    until(lambda: not nodes_of(stoker), 0.2)
    return mark.stat().st_mtime - began


def pool_of(label: str) -> dict[str, Any]:
    provider = {
        "type": "command",
        "grow": [PROVIDER, "grow", f"pool={label}", *NODE],
        "release": [PROVIDER, "release"],
        "list": [PROVIDER, "list", f"pool={label}"],
    }
    return {"selector": {"pool": label}, "max": 1, "idle_timeout": "0s", "provider": provider}


def run() -> None:
    for name in ["large:1", "large-driver:1"]:
        subprocess.run(["scripts/lab", "image", name, "400"], capture_output=True, check=True)
    rows = [["Cold node, seconds", "Stoker", "A plain Job", "Ratio", "Boot", "Driver", "Pull"]]
    for name, (driver, settings) in CASES.items():
        os.environ["LAB_DRIVER"] = driver
        with serving(IMAGE, pool_of("cold") | settings) as (stoker, marks):
            rounds = [(as_a_plain_job(marks), through(stoker, marks)) for _ in range(ROUNDS)]
        took, peer = median(it for _, it in rounds), median(sum(it) for it, _ in rounds)
        parts = (f"{median(it):.1f}" for it in zip(*(it for it, _ in rounds), strict=True))
        rows.append([name, f"{took:.1f}", f"{peer:.1f}", f"{took / peer:.2f}", *parts])
    table(*rows)
