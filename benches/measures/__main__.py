"""Runs the measures that are named, for the scripts beside this folder."""

import sys

from . import intake, jobs, log, memory, pods

LOCAL = {"jobs": jobs.run, "nats": intake.run, "memory": memory.run, "log": log.run}
ALL = {**LOCAL, "pods": pods.run}

names = sys.argv[1:] or list(LOCAL)
if unknown := set(names) - set(ALL):
    sys.exit(f"there is no measure {unknown.pop()}; choose from {', '.join(LOCAL)}")
for name in names:
    ALL[name]()
