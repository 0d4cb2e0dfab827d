"""How long a search takes among 10,000 ended jobs, and among 100,000."""

import json
from statistics import median

from .bench import Stoker, dispatcher, folder, mebibytes, table, timed

ROUNDS = 200
STEPS = 32
MODELS = ["resnet", "vit", "ppo", "lstm", "whisper"]
QUERIES = {
    "The latest page": "",
    "A word that a fifth of them have": "q=resnet",
    "The name of one old job": "q=vit-00421",
    "A word that none has": "q=alexnet",
    "A label that one old job has": "label=run=421",
    "Two common words that are never together": "q=resnet+whisper",
}


def fill(stoker: Stoker, numbers: range) -> None:
    """Each file's first job is cancelled, and the rest with it, because they need it."""
    for first in numbers[::STEPS]:
        names = {n: f"{MODELS[n % 5]}-{n:05}" for n in range(first, first + STEPS)}
        jobs = (
            {"name": name, "kind": "rl", "command": "true", "labels": {"run": n}}
            | {"needs": [names[first]] * (n > first)}
            for n, name in names.items()
        )
        made = json.loads(stoker.text("POST", "/v1/jobs", "\n---\n".join(map(json.dumps, jobs))))
        stoker.text("POST", f"/v1/jobs/{made['jobs'][0]['id']}/cancel")


def milliseconds(stoker: Stoker, query: str) -> float:
    path = f"/v1/search?{query}"
    return 1000 * median(timed(lambda: stoker.text("GET", path)) for _ in range(ROUNDS))


def run() -> None:
    columns = []
    with folder() as where:
        (where / "stoker.yaml").write_text("limits: {requests_per_second: 100000}")
        flags = ["--local", "--config", "stoker.yaml"]
        with dispatcher(where, *flags) as stoker:
            stoker.text("POST", "/v1/pools/ci-rl/pause")
            for numbers in range(10_016), range(10_016, 100_000):
                fill(stoker, numbers)
                columns.append([milliseconds(stoker, query) for query in QUERIES.values()])
        with dispatcher(where, *flags) as stoker:
            first = timed(lambda: stoker.text("GET", "/v1/search"))
            resident = mebibytes(stoker.pid, "VmRSS")
    table(
        ["One search, ms", "10,000 jobs", "100,000 jobs", "Ratio"],
        *(
            [name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}"]
            for name, few, many in zip(QUERIES, *columns, strict=True)
        ),
    )
    print(f"After a restart the first search takes {first:.1f} s, in {resident:.0f} MiB.")
