"""Jobs committed from NATS in a second, beside what that server can store at all."""

import json
import re
import socket
import threading
from statistics import median

from .bench import Stoker, dispatcher, folder, running, table, timed, until

MESSAGES = 5000
ROUNDS = 3
ACCEPTED = 'nats_messages_total{outcome="accepted"'
JOB = b'{"model": "ppo", "command": "python train.py --steps 1000000"}'


def publish(subject: str, body: bytes, count: int, answer: bytes) -> None:
    """Sends them all without waiting, and returns when each has had that answer."""
    with socket.create_connection(("127.0.0.1", 4222), timeout=60) as server:
        message = b"PUB %s inbox %d\r\n%s\r\n" % (subject.encode(), len(body), body)
        hello = b'CONNECT {"verbose": false}\r\nSUB inbox 1\r\n'
        threading.Thread(target=server.sendall, args=[hello + message * count]).start()
        for line in server.makefile("rb"):
            if b'"error"' in line:
                raise RuntimeError(line)
            count -= answer in line
            if count == 0:
                return


def metric(stoker: Stoker, name: str) -> float:
    [value] = re.findall(rf"^stoker_{name}\S* (\S+)$", stoker.text("GET", "/metrics"), re.M)
    return float(value)


def run() -> None:
    with folder() as where:
        (where / "nats.conf").write_text("jetstream {store_dir: nats, sync_interval: always}")
        with running(where, "nats-server", "-c", "nats.conf", "-a", "127.0.0.1"):
            until(lambda: "Server is ready" in (where / "nats-server.out").read_text())
            stream = {"name": "RAW", "subjects": ["raw"], "retention": "workqueue"}
            publish("$JS.API.STREAM.CREATE.RAW", json.dumps(stream).encode(), 1, b'"config"')
            with dispatcher(where, "--local", "--nats", "nats://127.0.0.1:4222") as stoker:
                stoker.text("POST", "/v1/pools/ci-rl/pause")

                def submit() -> None:
                    goal = metric(stoker, ACCEPTED) + MESSAGES
                    publish("stoker.submit.default", JOB, MESSAGES, b'"seq"')
                    until(lambda: metric(stoker, ACCEPTED) >= goal, 0.02)

                raw, own = [], []
                for _ in range(ROUNDS):
                    raw.append(MESSAGES / timed(lambda: publish("raw", JOB, MESSAGES, b'"seq"')))
                    own.append(MESSAGES / timed(submit))
                    # The next round must not share the server with this one's events.
                    until(lambda: metric(stoker, "nats_events_pending") == 0, 0.1)
    rates = median(own), median(raw)
    table(
        ["NATS, syncing on write", "Stoker commits", "Raw publishes", "Ratio"],
        ["Messages a second", *(f"{it:.0f}" for it in rates), f"{rates[0] / rates[1]:.2f}"],
    )
