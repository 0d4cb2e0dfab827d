"""What every measure needs: a folder, processes, a dispatcher and a table."""

import http.client
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PATIENCE = 900


def until(holds: Callable[[], object], pause: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def table(*rows: Sequence[object]) -> None:
    """Prints Markdown. The first row is the header."""
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


@contextmanager
def running(where: Path, *command: str, **variables: str) -> Iterator[int]:
    """Gives the process's id. What it has printed is shown if the measure fails."""
    log = where / f"{Path(command[0]).name}.out"
    with log.open("wb") as out:
        env = os.environ | variables
        process = subprocess.Popen(command, cwd=where, env=env, stdout=out, stderr=out)
    try:
        yield process.pid
    except BaseException:
        print(log.read_text(errors="replace")[-2000:])
        raise
    finally:
        process.terminate()
        process.wait()


def mebibytes(pid: int | str, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class Stoker:
    """A client with one connection."""

    TOKEN = "a-token-for-benchmarks-only"

    def __init__(self, address: str, pid: int) -> None:
        self.connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        self.pid = pid

    def text(self, method: str, path: str, body: object = None) -> str:
        headers = {"Authorization": f"Bearer {self.TOKEN}"}
        sent = body if body is None or isinstance(body, str) else json.dumps(body)
        self.connection.request(method, path, sent, headers)
        response = self.connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            raise RuntimeError(text)
        return text

    def submit(self, **job: object) -> list[Any]:
        return list(json.loads(self.text("POST", "/v1/jobs", {"kind": "rl", **job}))["jobs"])

    def sweep(self, size: int, **job: object) -> str:
        return str(self.submit(**job, matrix={"N": list(range(size))})[0]["sweep"])

    def wait(self, job: str, pause: float = 0.005) -> None:
        """For a job or a sweep, which must succeed."""
        unfinished = "/v1/jobs?state=queued,starting,running&limit=1"
        until(lambda: not json.loads(self.text("GET", unfinished))["jobs"], pause)
        found = json.loads(self.text("GET", f"/v1/jobs/{job}"))
        if found["state"] != "succeeded":
            raise RuntimeError(str(found)[:2000])

    def is_ready(self) -> bool:
        try:
            return bool(self.text("GET", "/readyz"))
        except (OSError, RuntimeError):
            self.connection.close()
            return False


@contextmanager
def dispatcher(where: Path, *flags: str, address: str = "127.0.0.1:7117") -> Iterator[Stoker]:
    command = [os.environ["STOKER"], "serve", "--listen", address, "--data-dir", "data", *flags]
    with running(where, *command, STOKER_TOKEN=Stoker.TOKEN) as pid:
        stoker = Stoker(address, pid)
        until(stoker.is_ready, 0.05)
        yield stoker
