"""From submission to the first training step: on this machine, and on nodes that are alike.

Each node downloads at 1 Gbit/s, from the registry and the index. A new one shows its GPU 10 s after
it has pulled its driver. The lab's GPUs are only a count, so every side trains on the CPU.
"""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from .bench import Stoker, folder, table, until
from .cluster import REGISTRY, api, plain, serving
from .cold import PROVIDER, provide
from .training import INDEX, code, index, kit, to_first_step

ROUNDS = 9
HEADER = ["Seconds to the first step", "Stoker", "Against", "Theirs", "Ratio"]
LINK = "1000"
IMAGES = ["base", "slim", "baked"]
BASE, SLIM, BAKED = (f"{REGISTRY}/{name}:1" for name in IMAGES)
PYTHON = "/opt/venv/bin/python"
PIP = f"{PYTHON} -m pip install --no-cache-dir --trusted-host 198.18.0.1 -i {INDEX}"
UV = f"uv pip install --python {PYTHON} --compile-bytecode -i {INDEX}"
JOB = ["--kind=rl", "--workdir=.", "--packages=requirements.txt"]
JOB += [f"--env=UV_INDEX_URL={INDEX}"]


def call(*command: str, cwd: Path | None = None, **variables: str) -> None:
    ran = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True)
    if ran.returncode:
        raise RuntimeError((ran.stdout + ran.stderr).decode(errors="replace")[-3000:])


def compared(case: str, own: float, rival: str, theirs: float) -> list[str]:
    return [case, f"{own:.2f}", rival, f"{theirs:.2f}", f"{own / theirs:.3f}"]


def local() -> None:
    with folder() as where, index(where):
        cwd, path = code(where), f"/usr/bin:/bin:{where}"
        (where / "uv").symlink_to(kit("base/usr/bin/uv"))

        def timed(*python: str) -> float:
            def run(mark: str) -> None:
                script = ["first_step.py", str(where / mark)]
                call(*python, *script, cwd=cwd, PATH=path, XDG_CACHE_HOME=str(where / "cache"))

            return to_first_step(where, run)

        own = partial(timed, os.environ["STOKER"], "run", "--local", *JOB, "--", "python")
        bare = partial(timed, str(kit("baked/opt/venv/bin/python")))
        (first, _), *rounds = [(own(), bare()) for _ in range(ROUNDS + 1)]
    took, ready = map(median, zip(*rounds, strict=True))
    table(
        HEADER,
        compared("Local, first run ever", first, "A ready environment", ready),
        compared("Local, second run", took, "The same", ready),
    )


def pool(name: str, gpus: int, idle_timeout: str) -> dict[str, object]:
    provider = {
        "type": "command",
        "grow": [PROVIDER, "grow", f"pool={name}", str(gpus), str(10 * gpus), LINK],
        "release": [PROVIDER, "release"],
        "list": [PROVIDER, "list", f"pool={name}"],
    }
    node = {"cpus": 2, "memory": "16Gi", **({"gpus": 1, "gpu_memory": "24GB"} if gpus else {})}
    selector = {"pool": name}
    return dict(node=node, selector=selector, max=1, idle_timeout=idle_timeout, provider=provider)


def nodes_of(pool: str) -> list[str]:
    nodes = api("GET", f"/api/v1/nodes?labelSelector=pool%3D{pool}")["items"]
    return [node["metadata"]["name"] for node in nodes]


def release_plain() -> None:
    for node in nodes_of("plain"):
        provide("release", STOKER_NODE=node)
    # What is still to be written must not slow the next run.
    os.sync()


def bytes_to(node: str) -> int:
    link = subprocess.check_output(["ip", "-json", "-stats", "link", "show", f"v{node[5:]}"])
    return int(json.loads(link)[0]["stats64"]["tx"]["bytes"])


class Lab:
    """Runs the example in each way."""

    def __init__(self, stoker: Stoker, marks: Path) -> None:
        self.stoker, self.marks, self.code = stoker, marks, code(marks)

    def command(self, *words: str) -> None:
        where = {"STOKER_URL": "http://198.18.0.1:7117", "STOKER_TOKEN": Stoker.TOKEN}
        call(os.environ["STOKER"], *words, cwd=self.code, **where)
        # The dispatcher may have closed it as idle.
        self.stoker.connection.close()

    def own(self, image: str = BASE, is_cold: bool = False) -> float:
        if is_cold:
            self.release()
        script = ["run", *JOB, f"--image={image}", "--", "python", "first_step.py"]
        return to_first_step(self.marks, lambda it: self.command(*script, f"/marks/{it}"))

    def plain(self, image: str, installer: str = ":", is_cold: bool = False) -> float:
        if is_cold:
            release_plain()

        def run(mark: str) -> None:
            if is_cold:
                provide("grow", "pool=plain", "1", "10", LINK, STOKER_TARGET="1")
            script = f"cd /marks/code; {installer} -r requirements.txt; {PYTHON} first_step.py"
            until(plain(self.marks, "plain")(f"{script} /marks/{mark}", image), 0.5)

        return to_first_step(self.marks, run)

    def release(self) -> None:
        """Leaves Stoker's pools at zero."""
        self.command("pools", "drain", "gpus")
        until(lambda: self.stoker.text("GET", "/v1/pools").count('"nodes":[]') == 2, 0.5)
        self.command("pools", "resume", "gpus")
        os.sync()

    def jobs(self) -> list[Any]:
        """The latest first."""
        return list(json.loads(self.stoker.text("GET", "/v1/jobs?limit=100"))["jobs"])

    def sweep_with_a_change(self) -> list[list[object]]:
        """On a node that has the environment from before the change."""
        (environment,) = json.loads(self.stoker.text("GET", "/v1/packages"))["environments"]
        node, whole = nodes_of("gpus")[0], sum(it["bytes"] for it in environment["layers"])
        before, seeds = bytes_to(node), ",".join(map(str, range(20)))
        self.command(
            "run", *JOB, "--packages=cloudpickle==3.0.0", f"--matrix=N={seeds}", "--", "true"
        )
        pulled = bytes_to(node) - before
        builds = sum(it["packages"]["builder"] == it["id"] for it in self.jobs()) - 1
        return [
            [
                "MB that reach the node",
                f"{pulled / 1e6:.1f}",
                f"{whole / 1e6:.0f}",
                f"{pulled / whole:.3f}",
            ],
            ["Builds for a sweep of 20", builds, "", ""],
        ]


def lab() -> None:
    for name in IMAGES:
        call("scripts/lab", "folder", f"{name}:1", str(kit(name)))
    config = {
        "images": {it: {"worker": "/usr/bin/stoker-worker"} for it in [BASE, SLIM]},
        "storage": {"packages_repository": f"{REGISTRY}/packages"},
    }
    # Neither is to pull the other's image.
    gpus, others = pool("gpus", 1, "1h") | {"images": []}, {"cpus": pool("cpus", 0, "0s")}
    with (
        folder() as where,
        index(where),
        serving(BASE, gpus, others, **config) as (stoker, marks),
    ):
        it = Lab(stoker, marks)
        first = it.own()
        parts = ["build_s", "boot_s", "pull_s", "start_s", "setup_s", "run_s", "save_s"]
        times = [[job["name"], *(job["times"][part] for part in parts)] for job in it.jobs()]
        table(["The first run ever", *parts], *times)
        table(
            ["After one small package changes", "Stoker", "All", "Ratio"], *it.sweep_with_a_change()
        )
        it.plain(BAKED, is_cold=True)
        rounds = [(it.own(), it.plain(BAKED)) for _ in range(ROUNDS + 1)][1:]
        warm, baked = map(median, zip(*rounds, strict=True))
        release_plain()
        table(HEADER, compared("Warm node", warm, "A Job with everything baked in", baked))
        cold = it.own(is_cold=True)
        it.own(SLIM, is_cold=True)
        slim = it.own(SLIM, is_cold=True)
        it.release()
        cold_pip, warm_pip = it.plain(BASE, PIP, is_cold=True), it.plain(BASE, PIP)
        cold_uv, slim_uv = it.plain(BASE, UV, is_cold=True), it.plain(SLIM, UV, is_cold=True)
    table(
        HEADER,
        compared("Warm node", warm, "A Job that runs pip", warm_pip),
        compared("Cold node, environment built", cold, "A Job that runs pip", cold_pip),
        compared("The same", cold, "A Job that runs uv", cold_uv),
        compared("The same, in an image with no CUDA", slim, "A Job that runs uv", slim_uv),
        compared("Cold nodes, first run ever", first, "A Job that runs pip", cold_pip),
    )
