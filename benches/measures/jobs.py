"""How many `true` jobs finish in a second on 8 slots, and how soon a lone job starts."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from .bench import dispatcher, folder, running, table, timed, until

SLOTS = 8
ROUNDS = 3
LONE_JOBS = 15


@dataclass
class System:
    name: str
    batch_size: int
    # Each submits, and the first also waits for the end.
    batch: Callable[[int], object]
    lone: Callable[[list[str]], object]


@contextmanager
def stoker(where: Path) -> Iterator[System]:
    with dispatcher(where, "--local", "--slots", str(SLOTS)) as it:
        yield System(
            "Stoker",
            1000,
            lambda size: it.wait(it.sweep(size, command=["true"]), 0.05),
            lambda command: it.submit(command=command),
        )


@contextmanager
def hyperqueue(where: Path) -> Iterator[System]:
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    # It prints its settings as it starts.
    printed = os.dup(1)
    os.dup2(2, 1)
    with LocalCluster(str(where / "hq"), WorkerConfig(cores=SLOTS)) as cluster:
        os.dup2(printed, 1)
        client = cluster.client()

        def submit(command: list[str], size: int = 1) -> object:
            job = Job(default_workdir=where)
            for _ in range(size):
                job.program(command)
            return client.submit(job)

        def batch(size: int) -> None:
            with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
                client.wait_for_jobs([submit(["true"], size)])

        yield System("HyperQueue", 1000, batch, submit)


@contextmanager
def slurm(where: Path) -> Iterator[System]:
    settings = f"""
        ClusterName=bench SlurmctldHost=localhost SlurmUser=root AuthType=auth/none
        CredType=cred/none StateSaveLocation={where}/state SlurmdSpoolDir={where}/spool
        SlurmctldPidFile={where}/ctld.pid SlurmdPidFile={where}/d.pid MpiDefault=none
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
    """.split()
    settings += [f"NodeName=localhost CPUs={SLOTS}", "PartitionName=all Nodes=ALL Default=YES"]
    (where / "slurm.conf").write_text("\n".join(settings) + "\n")
    os.environ["SLURM_CONF"] = str(where / "slurm.conf")

    def ask(*command: str) -> str:
        return subprocess.run(command, cwd=where, capture_output=True, text=True).stdout

    def batch(size: int) -> None:
        if not ask("sbatch", f"--array=1-{size}", "--wrap=true"):
            raise RuntimeError("sbatch failed")
        until(lambda: not ask("squeue", "--noheader"), 0.1)

    with running(where, "slurmctld", "-D"), running(where, "slurmd", "-D"):
        until(lambda: "idle" in ask("sinfo"), 0.2)
        yield System(
            "Slurm", 100, batch, lambda it: ask("sbatch", "--wrap", subprocess.list2cmdline(it))
        )


def time_to_start(system: System, where: Path) -> float:
    """The command opens a pipe, which wakes this process."""
    pipe = where / f"pipe-{time.monotonic_ns()}"
    os.mkfifo(pipe)
    time.sleep(0.3)
    return timed(lambda: (system.lone(["cp", "/dev/null", str(pipe)]), pipe.read_bytes()))


def run() -> None:
    with folder() as where, ExitStack() as stack:
        # Each has its own folder, since the peers leave files there for every job.
        systems = [
            stack.enter_context(start(stack.enter_context(folder())))
            for start in (stoker, hyperqueue, slurm)
        ]
        rates: list[list[float]] = [[] for _ in systems]
        waits: list[list[float]] = [[] for _ in systems]
        for _ in range(ROUNDS):
            for index, it in enumerate(systems):
                rates[index].append(it.batch_size / timed(partial(it.batch, it.batch_size)))
                waits[index] += [time_to_start(it, where) * 1000 for _ in range(LONE_JOBS)]
    rows: list[list[str]] = [["Local, 8 slots", *(it.name for it in systems), "Ratios"]]
    for title, samples in [("`true` jobs a second", rates), ("Submit to start, ms", waits)]:
        own, *peers = map(median, samples)
        ratios = ", ".join(f"{own / peer:.2f}" for peer in peers)
        rows.append([title, *(f"{it:.1f}" for it in (own, *peers)), ratios])
    table(*rows)
