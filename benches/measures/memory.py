"""What the dispatcher and a worker keep in memory."""

import time

from .bench import dispatcher, folder, mebibytes, table, until

SWEEPS = 100
COMMAND = "python train.py --steps 1000000"


def largest_sweep() -> float:
    """Every text that a job's record has is as long as it may be, and there are 1,000 jobs."""

    def texts(count: int, length: int = 255) -> list[str]:
        return [f"N{n:0{length - 1}}" for n in range(count)]

    with folder() as where, dispatcher(where, "--local") as stoker:
        stoker.text("POST", "/v1/pools/ci-rl/pause")
        sweep = stoker.submit(
            command=COMMAND,
            labels={text: text for text in texts(64)},
            outputs=texts(64),
            gates=[f"{name} > 0" for name in texts(64, 128)],
            matrix={name: texts(10 if n < 3 else 1) for n, name in enumerate(texts(16))},
        )[0]["sweep"]
        stoker.text("GET", f"/v1/jobs/{sweep}")
        stoker.text("GET", "/v1/jobs?limit=1000")
        stoker.text("POST", f"/v1/jobs/{sweep}/cancel")
        return mebibytes(stoker.pid, "VmHWM")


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
    rows.append(("With the largest sweep, at its peak", largest_sweep()))
    table(["Resident", "MiB"], *((what, f"{size:.1f}") for what, size in rows))
