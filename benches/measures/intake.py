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
SUBJECT = "stoker.submit.default"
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


def consume(count: int) -> None:
    """Takes messages off the stream BARE as Stoker does, and only acknowledges them."""
    pull = b"PUB $JS.API.CONSUMER.MSG.NEXT.BARE.bare pulled 3\r\n500\r\n"
    with socket.create_connection(("127.0.0.1", 4222), timeout=60) as server:
        server.sendall(b'CONNECT {"verbose": false}\r\nSUB pulled 1\r\n' + pull * (count // 500))
        for line in server.makefile("rb"):
            if line.startswith(b"MSG"):
                server.sendall(b"PUB %s 0\r\n\r\n" % line.split()[3])
                count -= 1
            if count == 0:
                return


def to_a_bare_consumer() -> None:
    consumer = threading.Thread(target=consume, args=[MESSAGES])
    consumer.start()
    publish("bare", JOB, MESSAGES, b'"seq"')
    consumer.join()


def create(what: str, settings: object) -> None:
    publish(f"$JS.API.{what}", json.dumps(settings).encode(), 1, b'"config"')


def is_empty(stream: str) -> bool:
    with socket.create_connection(("127.0.0.1", 4222), timeout=60) as server:
        request = b"PUB $JS.API.STREAM.INFO.%s inbox 0\r\n\r\n" % stream.encode()
        server.sendall(b'CONNECT {"verbose": false}\r\nSUB inbox 1\r\n' + request)
        info = next(line for line in server.makefile("rb") if line.startswith(b"{"))
        return bool(json.loads(info)["state"]["messages"] == 0)


def metric(stoker: Stoker, name: str) -> float:
    [value] = re.findall(rf"^stoker_{name}\S* (\S+)$", stoker.text("GET", "/metrics"), re.M)
    return float(value)


def run() -> None:
    with folder() as where:
        (where / "nats.conf").write_text("jetstream {store_dir: nats, sync_interval: always}")
        with running(where, "nats-server", "-c", "nats.conf", "-a", "127.0.0.1"):
            until(lambda: "Server is ready" in (where / "nats-server.out").read_text())
            for name in ["RAW", "BARE"]:
                stream = {"name": name, "subjects": [name.lower()], "retention": "workqueue"}
                create(f"STREAM.CREATE.{name}", stream)
            consumer = {"durable_name": "bare", "ack_policy": "explicit", "max_ack_pending": 10000}
            create("CONSUMER.CREATE.BARE.bare", {"stream_name": "BARE", "config": consumer})
            with dispatcher(where, "--local", "--nats", "nats://127.0.0.1:4222") as stoker:
                stoker.text("POST", "/v1/pools/ci-rl/pause")

                def submit() -> None:
                    # Jobs are committed in order. A scrape would cost more than this question.
                    last = json.loads(JOB) | {"name": f"last-{len(own)}"}
                    publish(SUBJECT, JOB, MESSAGES - 1, b'"seq"')
                    publish(SUBJECT, json.dumps(last).encode(), 1, b'"seq"')
                    until(lambda: last["name"] in stoker.text("GET", "/v1/jobs?limit=1"), 0.02)

                raw, bare, own = [], [], []
                for _ in range(ROUNDS):
                    raw.append(MESSAGES / timed(lambda: publish("raw", JOB, MESSAGES, b'"seq"')))
                    bare.append(MESSAGES / timed(to_a_bare_consumer))
                    until(lambda: is_empty("BARE"), 0.1)
                    own.append(MESSAGES / timed(submit))
                    # The next round must not share the server with this one's events.
                    until(lambda: metric(stoker, "nats_events_pending") == 0, 0.1)
                    until(lambda: is_empty("STOKER_REQUESTS"), 0.1)
                    until(lambda: metric(stoker, ACCEPTED) == MESSAGES * len(own), 0.1)
    stoker_s, *peers = map(median, (own, raw, bare))
    ratios = ", ".join(f"{stoker_s / peer:.2f}" for peer in peers)
    table(
        ["NATS, syncing on write", "Stoker commits", "Raw publishes", "A bare consumer", "Ratios"],
        ["Messages a second", *(f"{it:.0f}" for it in (stoker_s, *peers)), ratios],
    )
