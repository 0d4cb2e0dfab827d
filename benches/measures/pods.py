"""Jobs on a warm node with one GPU, beside plain Kubernetes Jobs on a node like it."""

import http.client
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from .bench import Stoker, dispatcher, folder, running, table, until

ROUNDS = 7
QUEUED = 8
REGISTRY = "198.18.0.1:5000"
# The first is marked as having the worker.
IMAGES = {"own": f"{REGISTRY}/train-cuda:12", "bare": f"{REGISTRY}/train-cudnn:12"}
JOBS = "/apis/batch/v1/namespaces/default/jobs"
NUMBERS = count()


@dataclass
class System:
    name: str
    # Submits a script, and gives a way to ask whether it is known to have succeeded.
    submit: Callable[[str], Callable[[], bool]]


def with_marks(marks: Path, container: dict[str, Any]) -> dict[str, Any]:
    mounts = [{"name": "marks", "mountPath": "/marks"}]
    return {
        "volumes": [{"name": "marks", "hostPath": {"path": str(marks)}}],
        "containers": [{"name": "job", "volumeMounts": mounts, **container}],
    }


def api(method: str, path: str, body: object = None) -> Any:
    """Through `kubectl proxy`, so that no program has to start for each call."""
    connection = http.client.HTTPConnection("127.0.0.1:8001")
    sent = None if body is None else json.dumps(body).encode()
    connection.request(method, path, sent, {"Content-Type": "application/json"})
    return json.load(connection.getresponse())


def plain(marks: Path) -> System:
    def submit(script: str) -> Callable[[], bool]:
        name, gpu = f"plain-{next(NUMBERS)}", {"limits": {"nvidia.com/gpu": 1}}
        job = {"image": IMAGES["own"], "command": ["sh", "-c", script], "resources": gpu}
        pod = {"restartPolicy": "Never", "nodeSelector": {"pool": "plain"}, **with_marks(marks, job)}
        api("POST", JOBS, {"metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
        path = f"{JOBS}/{name}"
        return lambda: "completionTime" in api("GET", path)["status"]

    return System("A plain Job", submit)


def own(name: str, stoker: Stoker, image: str) -> System:
    def submit(script: str) -> Callable[[], bool]:
        path = "/v1/jobs/" + stoker.submit(command=script, image=image)[0]["id"]
        return lambda: json.loads(stoker.text("GET", path))["state"] == "succeeded"

    return System(name, submit)


def lone(system: System, marks: Path) -> tuple[float, float]:
    """Seconds until the command starts, and until its result is known."""
    # The last pod is gone by then, and the kubelet's one-second beat is met at any point.
    time.sleep(3 + random.random())
    mark, began = marks / str(next(NUMBERS)), time.time()
    until(system.submit(f": >/marks/{mark.name}"), 0.02)
    return mark.stat().st_mtime - began, time.time() - began


def gaps(system: System, marks: Path) -> list[float]:
    """From the end of each queued job's command to the start of the next."""
    names = [str(next(NUMBERS)) for _ in range(QUEUED)]
    script = ": >/marks/{0}.start; sleep {1:.2f}; : >/marks/{0}.end"
    for is_done in [system.submit(script.format(it, 2 + random.random())) for it in names]:
        until(is_done, 0.5)
    spans = sorted([(marks / f"{it}.{end}").stat().st_mtime for end in ("start", "end")] for it in names)
    return [later[0] - earlier[1] for earlier, later in pairwise(spans)]


def run() -> None:
    random.seed(1)
    with folder() as where:
        (marks := where / "marks").mkdir()
        node = {"gpus": 1, "gpu_memory": "24GB", "cpus": 1, "memory": "1Gi"}
        template = {"spec": with_marks(marks, {})}
        config = {
            "kubernetes": {"worker_image": f"{REGISTRY}/stoker-worker:1"},
            "registries": {REGISTRY: {"plain_http": True}},
            "images": {IMAGES["own"]: {"worker": "/usr/local/bin/stoker-worker"}},
            "kinds": {"rl": {"pools": ["gpus"], "image": IMAGES["own"]}},
            "pools": {"gpus": {"selector": {"pool": "own"}, "node": node, "template": template}},
        }
        (where / "c.json").write_text(json.dumps(config))
        serving = dispatcher(where, "--config", "c.json", address="198.18.0.1:7117")
        with running(where, "kubectl", "proxy"), serving as stoker:
            until(lambda: "serve on" in (where / "kubectl.out").read_text())
            systems = [
                plain(marks),
                own("Stoker, worker in the image", stoker, IMAGES["own"]),
                own("Stoker, worker copied in", stoker, IMAGES["bare"]),
            ]
            # The first round pulls the images.
            rounds = [[lone(it, marks) for it in systems] for _ in range(ROUNDS + 1)][1:]
            figures = [
                [*map(median, zip(*samples, strict=True)), median(gaps(system, marks))]
                for system, samples in zip(systems, zip(*rounds, strict=True), strict=True)
            ]
    rows = [["Warm node, seconds", "Submit to command", "Submit to result", "GPU idle between jobs"]]
    for system, medians in zip(systems, figures, strict=True):
        cells = (f"{it:.2f} ({it / peer:.2f})" for it, peer in zip(medians, figures[0], strict=True))
        rows.append([system.name, *cells])
    table(*rows)
