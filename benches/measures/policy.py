"""Replays each trace in a folder, and gives each policy's ratios to the stock autoscaler."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .bench import table

SETTINGS = {
    "Default": [],
    "60-minute minimum": ["--minimum", "60m"],
    "Drivers preinstalled": ["--driver", "0s"],
    "At most 4 nodes": ["--max", "4"],
}
FIELDS = ["mean_wait_s", "wasted_gpu_hours"]
Outcomes = dict[str, Any]


def simulate(trace: Path, flags: list[str]) -> Outcomes:
    command = [os.environ["STOKER"], "simulate", str(trace), "-o", "json", *flags]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return {it["policy"]: it for it in map(json.loads, lines)}


def figures(outcome: dict[str, float]) -> str:
    return "{:.0f} s, {:.1f} h".format(*(outcome[it] for it in FIELDS))


def ratios(results: list[Outcomes], policy: str) -> str:
    columns = [[it[policy][field] / it["stock"][field] for it in results] for field in FIELDS]
    return ", ".join(f"{geometric_mean(it) if all(it) else 0:.2f}" for it in columns)


def main(traces: list[Path], more: list[str]) -> None:
    results = {
        name: [simulate(trace, flags + more) for trace in traces]
        for name, flags in SETTINGS.items()
    }
    rows = [["Wait, waste", "Jobs", "`stock`", "`stoker`", "Ratios", "`clairvoyant`"]]
    for trace, it in zip(traces, results["Default"], strict=True):
        stock, own, bound = (figures(it[name]) for name in ("stock", "stoker", "clairvoyant"))
        rows.append([trace.stem, it["stoker"]["jobs"], stock, own, ratios([it], "stoker"), bound])
    table(*rows)
    policies = [it for it in results["Default"][0] if it != "stock"]
    table(
        ["Wait, waste, as ratios to `stock`", *SETTINGS],
        *([f"`{name}`", *(ratios(it, name) for it in results.values())] for name in policies),
    )


if __name__ == "__main__":
    found = sorted(Path(sys.argv[1]).glob("*.csv"))
    if not found:
        sys.exit(f"{sys.argv[1]} has no .csv file")
    main(found, sys.argv[2:])
