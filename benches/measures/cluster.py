"""Stoker and plain Jobs, side by side in the lab. Commands leave marks in a folder."""

import http.client
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from .bench import Stoker, dispatcher, folder, running, until

REGISTRY = "198.18.0.1:5000"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
NUMBERS = count()
# Submits a script in an image, and gives a way to ask whether it is known to have succeeded.
Submit = Callable[[str, str], Callable[[], bool]]


def api(method: str, path: str, body: object = None) -> dict[str, Any]:
    """Through `kubectl proxy`, so that no program has to start for each call."""
    connection = http.client.HTTPConnection("127.0.0.1:8001")
    sent = None if body is None else json.dumps(body).encode()
    connection.request(method, path, sent, {"Content-Type": "application/json"})
    return dict(json.load(connection.getresponse()))


def with_marks(marks: Path, container: dict[str, Any]) -> dict[str, Any]:
    mounts = [{"name": "marks", "mountPath": "/marks"}]
    return {
        "volumes": [{"name": "marks", "hostPath": {"path": str(marks)}}],
        "containers": [{"name": "job", "volumeMounts": mounts, **container}],
    }


def plain(marks: Path, pool: str) -> Submit:
    def submit(script: str, image: str) -> Callable[[], bool]:
        name, gpu = f"plain-{next(NUMBERS)}", {"limits": {"nvidia.com/gpu": 1}}
        job = {"image": image, "command": ["sh", "-c", script], "resources": gpu}
        pod = {"restartPolicy": "Never", "nodeSelector": {"pool": pool}, **with_marks(marks, job)}
        api("POST", JOBS, {"metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
        return lambda: "completionTime" in api("GET", f"{JOBS}/{name}")["status"]

    return submit


def own(stoker: Stoker) -> Submit:
    def submit(script: str, image: str) -> Callable[[], bool]:
        path = "/v1/jobs/" + stoker.submit(command=script, image=image)[0]["id"]
        return lambda: json.loads(stoker.text("GET", path))["state"] == "succeeded"

    return submit


@contextmanager
def serving(
    image: str, pool: dict[str, Any], others: dict[str, Any] | None = None, **more: object
) -> Iterator[tuple[Stoker, Path]]:
    """A dispatcher with a pool of 1-GPU nodes and any `others`, and the folder of marks."""
    with folder() as where:
        (marks := where / "marks").mkdir()
        node = {"gpus": 1, "gpu_memory": "24GB", "cpus": 1, "memory": "1Gi"}
        worker, driver = f"{REGISTRY}/stoker-worker:1", {"app": "lab-driver"}
        template = {"spec": with_marks(marks, {})}
        pools = {"gpus": pool, **(others or {})}.items()
        config = {
            "kubernetes": {"worker_image": worker, "driver_pods": driver},
            "registries": {REGISTRY: {"plain_http": True}},
            "kinds": {"rl": {"pools": ["gpus"], "image": image}},
            "pools": {name: {"node": node, "template": template, **it} for name, it in pools},
            **more,
        }
        (where / "c.json").write_text(json.dumps(config))
        starting = dispatcher(where, "--config", "c.json", address="198.18.0.1:7117")
        with running(where, "kubectl", "proxy"), starting as stoker:
            until(lambda: "serve on" in (where / "kubectl.out").read_text())
            yield stoker, marks
