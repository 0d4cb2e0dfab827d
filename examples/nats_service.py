"""Submits jobs to Stoker over NATS and follows them to their end.

    pip install nats-py pyyaml
    python3 examples/nats_service.py examples/rl.yaml examples/supervised.yaml

It exits with 0 if every job succeeded. It needs no Stoker token: NATS permissions on the project's
subjects decide what it may do.
"""

import argparse
import asyncio
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import nats
import yaml
from nats.aio.msg import Msg
from nats.js.api import DeliverPolicy

Json = dict[str, Any]
FINAL_STATES = {"succeeded", "failed", "cancelled"}


async def run(url: str, project: str, specs: dict[str, Json]) -> bool:
    """Runs the jobs, given by key, and says whether all of them succeeded."""
    connection = await nats.connect(url)
    stream = connection.jetstream()
    inbox: asyncio.Queue[Msg] = asyncio.Queue()

    # Events and rejections are stored, so these two subscriptions miss nothing across a reconnect.
    for topic in (f"stoker.events.{project}.*", f"stoker.rejected.{project}"):
        await stream.subscribe(
            topic, cb=inbox.put, ordered_consumer=True, deliver_policy=DeliverPolicy.NEW
        )
    await connection.subscribe(f"stoker.progress.{project}.*", cb=inbox.put)

    for key, spec in specs.items():
        # The acknowledgement means that NATS has the job, even while Stoker is down. The key makes
        # it safe to publish again when no acknowledgement comes.
        await stream.publish(f"stoker.submit.{project}", json.dumps(spec | {"key": key}).encode())

    names: dict[str, str] = {}
    results: dict[str, bool] = {}
    while len(results) < len(specs):
        message = await inbox.get()
        topic, body = message.subject.split(".")[1], json.loads(message.data)
        if topic == "progress" and body["id"] in names:
            print(f"{names[body['id']]}: step {body['step']} of {body['total']} {body['metrics']}")
        elif topic == "rejected" and body["key"] in specs:
            print(f"{body['name'] or 'a job'}: rejected: {body['detail']}")
            results[body["key"]] = False
        elif topic == "events" and body["key"] in specs:
            names[body["id"]] = body["name"]
            print(
                f"{body['name']}: {body['state']} in {body['pool']} {body['progress']['metrics']}"
            )
            if body["state"] in FINAL_STATES:
                results[body["key"]] = body["state"] == "succeeded"

    await connection.close()
    return all(results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs Stoker jobs over NATS.")
    parser.add_argument("files", nargs="+", type=Path, help="job files")
    parser.add_argument("--url", default=os.environ.get("NATS_URL", "nats://127.0.0.1:4222"))
    parser.add_argument("--project", default="default")
    options = parser.parse_args()
    # BaseLoader keeps every value as it was written, as Stoker does: 3.10 stays 3.10.
    specs = {
        str(uuid.uuid4()): yaml.load(file.read_bytes(), yaml.BaseLoader) for file in options.files
    }
    sys.exit(0 if asyncio.run(run(options.url, options.project, specs)) else 1)


if __name__ == "__main__":
    main()
