"""What the dispatcher and a worker keep in memory."""

import time

from .bench import dispatcher, folder, mebibytes, table, until

SWEEPS = 100
COMMAND = "python train.py --steps 1000000"


def run() -> None:
    rows: list[tuple[str, float]] = []
    with folder() as where, dispatcher(where, "--local") as stoker:

        def note(what: str) -> None:
            time.sleep(3)
            rows.append((what, mebibytes(stoker.pid, "VmRSS")))

        note("Dispatcher, idle")
        command = f"seq 3000000; echo $PPID >{where}/w; mv {where}/w {where}/worker; sleep 3"
        [job] = stoker.submit(command=command)
        until((where / "worker").exists)
        time.sleep(1)
        worker = mebibytes((where / "worker").read_text().strip(), "VmHWM")
        stoker.wait(job["id"])

        stoker.text("POST", "/v1/pools/ci-rl/pause")
        for finished in (0, 100_000, 200_000):
            sweeps = [stoker.sweep(1000, command=COMMAND) for _ in range(SWEEPS)]
            note(f"100,000 queued, {finished:,} finished")
            for sweep in sweeps:
                stoker.text("POST", f"/v1/jobs/{sweep}/cancel")
        note("None queued, 300,000 finished")
    rows.append(("Worker, at its peak", worker))
    table(["Resident", "MiB"], *((what, f"{size:.1f}") for what, size in rows))
