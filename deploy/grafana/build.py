#!/usr/bin/env python3
"""Writes the dashboards into dashboards/. With --check, fails if they are out of date instead."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from panels import Panel, board, graph, ranking, stat, thresholds

POOL = 'pool=~"$pool"'
BOTH = f'{POOL}, project=~"$project"'
MONEY = "currencyEUR"
RANGE, BAR, RATE = "$__range", "$__interval", "$__rate_interval"


def now(metric: str, by: str = "", where: str = BOTH) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(stoker_{metric}{{{where}}})"


def rise(metric: str, window: str, by: str = "", where: str = BOTH, how: str = "increase") -> str:
    selector = f"stoker_{metric}{{{where}}}" if where else f"stoker_{metric}"
    return f"sum{f' by ({by}) ' if by else ''}({how}({selector}[{window}]))"


def count(metric: str, window: str, by: str = "", where: str = BOTH) -> str:
    """Prometheus extrapolates, and nobody has run 1.03 jobs."""
    return f"round({rise(metric, window, by, where)})"


def share(part: str, whole: str) -> str:
    """Nothing, rather than NaN, where the whole is zero."""
    return f"{part} / ({whole} > 0)"


def mean(histogram: str, window: str, by: str = "", where: str = BOTH) -> str:
    total, number = (rise(f"{histogram}_{it}", window, by, where) for it in ["sum", "count"])
    return share(total, number)


def quantile(level: float, histogram: str, window: str, by: str = "", where: str = BOTH) -> str:
    buckets = rise(f"{histogram}_bucket", window, ", ".join(filter(None, ["le", by])), where)
    return f"histogram_quantile({level}, {buckets}) >= 0"


def finished(states: str) -> str:
    return count("jobs_finished_total", RANGE, where=f'{BOTH}, state=~"{states}"')


def spent(parts: str, by: str = "") -> str:
    return rise("spend_total", RANGE, by, f'{BOTH}, part=~"{parts}"')


def gpu_use(by: str = "") -> str:
    read = f"({now('gpus_allocated', by)} - {now('gpus_unread', by)})"
    return share(now("gpus_used", by), read)


def queued() -> Panel:
    return stat("Queued", "Jobs waiting for a node.", "short", now("jobs_queued"))


MORE_IS_BETTER = (0.5, "orange"), (0.75, "green")

ENOUGH = [
    queued(),
    stat(
        "Oldest wait",
        "The longest that a queued job has waited.",
        "s",
        f"max(stoker_queue_oldest_wait_seconds{{{BOTH}}})",
        thresholds("green", (600, "orange"), (1800, "red")),
    ),
    stat(
        "Mean time to start",
        "From submission until a worker takes the job up, in this time range.",
        "s",
        mean("time_to_start_seconds", RANGE),
    ),
    stat(
        "Warm starts",
        "The share of jobs whose node was ready and had their image.",
        "percentunit",
        share(
            rise("starts_total", RANGE, where=f'{BOTH}, warmth="warm"'), rise("starts_total", RANGE)
        ),
    ),
    graph(
        "Why jobs wait",
        "`pool_full` asks for a higher `max`, and `node_booting` for warming.",
        "short",
        {"{{pool}}: {{reason}}": now("queue_reasons", "pool, reason")},
        stacked=True,
    ),
    graph(
        "Nodes against each pool's limit",
        "A pool that sits at its limit while jobs wait is too small. Nodes have no project.",
        "short",
        {
            "{{pool}}": now("nodes", "pool", f'{POOL}, state!="foreign"'),
            "{{pool}} limit": now("pool_max_nodes", "pool", POOL),
        },
    ),
    graph(
        "Where the wait goes",
        "The mean of each part, for the jobs that started.",
        "s",
        {"{{phase}}": mean("start_phase_seconds", BAR, "phase")},
        bars=True,
    ),
    graph(
        "Starts",
        "`warm` had a node and its image, `pulled` only a node, and `booted` neither.",
        "short",
        {"{{warmth}}": count("starts_total", BAR, "warmth")},
        bars=True,
    ),
]

TOO_MUCH = [
    stat(
        "GPUs ready",
        "On nodes that have come up, whichever project holds them.",
        "short",
        now("gpus_ready", where=POOL),
    ),
    stat("GPUs allocated", "Held by jobs.", "short", now("gpus_allocated")),
    stat(
        "GPU use",
        "How busy the allocated GPUs are. Those with no reading are left out.",
        "percentunit",
        gpu_use(),
        thresholds("red", (0.2, "orange"), (0.5, "green")),
    ),
    stat(
        "Paid time that trained",
        "The share of node time, in this time range, in which a job's command ran.",
        "percentunit",
        share(
            rise("node_seconds_total", RANGE, where=f'{BOTH}, part="training"'),
            rise("node_seconds_total", RANGE),
        ),
        thresholds("red", *MORE_IS_BETTER),
    ),
    graph(
        "GPUs",
        "Above allocated is idle capacity. Between allocated and used is a job's own waste.",
        "short",
        {
            "ready": now("gpus_ready", where=POOL),
            "allocated": now("gpus_allocated"),
            "used": now("gpus_used"),
            "no reading": now("gpus_unread"),
        },
    ),
    graph(
        "Nodes by state",
        "All but `requested` and `foreign` are paid for.",
        "short",
        {"{{state}}": f"{now('nodes', 'state', POOL)} > 0"},
        stacked=True,
    ),
]

SUPPLY = [
    graph(
        "Provider calls",
        "Requests to add, list and remove nodes, by how they ended.",
        "short",
        {
            "{{zone}} {{request}}: {{outcome}}": (
                f"{count('provider_calls_total', BAR, 'zone, request, outcome', POOL)} > 0"
            )
        },
        bars=True,
    ),
    graph(
        "Provider latency",
        "The 95th percentile.",
        "s",
        {
            "{{zone}} {{request}}": quantile(
                0.95, "provider_call_duration_seconds", RATE, "zone, request", POOL
            )
        },
    ),
    graph(
        "Pre-pulls",
        "Images pulled before a job needed them.",
        "short",
        {"{{outcome}}": count("prepulls_total", BAR, "outcome", POOL)},
        bars=True,
    ),
    graph(
        "Failures to get a node",
        "Stock-outs, refusals by the provider, and nodes that were quarantined.",
        "short",
        {
            "{{reason}}": count("provider_failures_total", BAR, "reason", POOL),
            "quarantined": count("node_failures_total", BAR, where=POOL),
        },
        bars=True,
    ),
]

HEALTH = [
    stat("Engine inbox", "Messages waiting for the engine.", "short", "max(stoker_engine_inbox)"),
    stat("Store size", "On the data volume.", "bytes", "max(stoker_store_size_bytes)"),
    stat(
        "NATS connected",
        "Empty if the config has no NATS.",
        "bool_yes_no",
        "min(stoker_nats_connected)",
        thresholds("red", (1, "green")),
    ),
    stat(
        "Events waiting for NATS",
        "They are sent when it is back.",
        "short",
        "max(stoker_nats_events_pending)",
    ),
    graph(
        "Engine and store latency",
        "The 99th percentile. A turn that changes anything includes a commit, with its sync.",
        "s",
        {
            "turn": quantile(0.99, "engine_turn_duration_seconds", RATE, where=""),
            "commit": quantile(0.99, "commit_duration_seconds", RATE, where=""),
        },
    ),
    graph(
        "Storage failures",
        "Calls to the bucket or folder for logs and files that failed.",
        "short",
        {"failed": count("storage_failures_total", BAR, where="")},
        bars=True,
    ),
]

OUTCOMES = [
    queued(),
    stat("Running", "Jobs starting or running.", "short", now("jobs_running")),
    stat("Finished", "In this time range.", "short", finished("succeeded|failed|cancelled")),
    stat(
        "Success rate",
        "Of the jobs that were not cancelled.",
        "percentunit",
        share(finished("succeeded"), finished("succeeded|failed")),
        thresholds("red", *MORE_IS_BETTER),
    ),
    graph(
        "Outcomes",
        "Jobs that finished.",
        "short",
        {"{{state}}": count("jobs_finished_total", BAR, "state")},
        bars=True,
    ),
    ranking(
        "Why jobs failed",
        "In this time range.",
        "short",
        "{{reason}}",
        count("jobs_finished_total", RANGE, "reason", f'{BOTH}, state="failed"') + " > 0",
    ),
    graph(
        "Running, by project",
        "Fair share evens these out while jobs wait.",
        "short",
        {"{{project}}": now("jobs_running", "project")},
        stacked=True,
    ),
    ranking(
        "Why attempts were retried",
        "In this time range.",
        "short",
        "{{reason}}",
        count("retries_total", RANGE, "reason") + " > 0",
    ),
]

TIMES = [
    ranking(
        "Time to start, by project",
        "The 95th percentile in this time range, as closely as the buckets tell.",
        "s",
        "{{project}}",
        quantile(0.95, "time_to_start_seconds", RANGE, "project"),
    ),
    ranking(
        "Run time, by project",
        "The mean, for jobs that finished in this time range.",
        "s",
        "{{project}}",
        mean("run_duration_seconds", RANGE, "project"),
    ),
    graph(
        "GPU use, by project",
        "A low one may be waiting for its data, or may not need a GPU.",
        "percentunit",
        {"{{project}}": gpu_use("project")},
    ),
    graph(
        "Oldest wait, by project",
        "The longest that a queued job has waited.",
        "s",
        {"{{project}}": f"max by (project) (stoker_queue_oldest_wait_seconds{{{BOTH}}})"},
    ),
]

INTAKE = [
    graph(
        "GitLab runners",
        "While polling is paused, further jobs stay pending in GitLab.",
        "short",
        {
            "{{kind}} waiting": "max by (kind) (stoker_gitlab_jobs_waiting)",
            "{{kind}} paused": "max by (kind) (stoker_gitlab_polling_paused)",
        },
    ),
    graph(
        "Requests from NATS",
        "The cause of each rejection is on `stoker.rejected.<project>`.",
        "short",
        {"{{outcome}}": count("nats_messages_total", BAR, "outcome", "")},
        bars=True,
    ),
]

SPEND = [
    stat(
        "Spent",
        "In this time range, while the dispatcher was scraped.",
        MONEY,
        rise("spend_total", RANGE),
    ),
    stat("This month", "As `stoker cost` has it, in UTC.", MONEY, now("month_spend")),
    stat(
        "Spent on training",
        "The rest went on boots, pulls, setup, saving outputs and idle nodes.",
        "percentunit",
        share(spent("training"), rise("spend_total", RANGE)),
        thresholds("red", *MORE_IS_BETTER),
    ),
    stat(
        "Per successful job",
        "All that was spent in this time range, over the jobs that succeeded in it.",
        MONEY,
        share(rise("spend_total", RANGE), finished("succeeded")),
    ),
    graph(
        "Spend",
        "`overhead` is a job's pull, setup and saving. Idle time is the project `(shared)`'s.",
        MONEY,
        {"{{part}}": rise("spend_total", BAR, "part")},
        bars=True,
    ),
    graph(
        "Spend an hour",
        "The rate at which each pool is spending.",
        MONEY,
        {"{{pool}}": f"{rise('spend_total', RATE, 'pool', how='rate')} * 3600"},
        stacked=True,
    ),
]

SHARES = [
    ranking(
        "By project",
        "In this time range.",
        MONEY,
        "{{project}}",
        rise("spend_total", RANGE, "project"),
    ),
    ranking(
        "By pool", "In this time range.", MONEY, "{{pool}}", rise("spend_total", RANGE, "pool")
    ),
    ranking(
        "Budgets",
        "How much of its `monthly_budget` each project has spent, in all pools.",
        "percentunit",
        "{{project}}",
        share(*(now(it, "project", 'project=~"$project"') for it in ["budget_spent", "budget"])),
        thresholds("green", (0.75, "orange"), (0.9, "red")),
    ),
    ranking(
        "Boot and idle, by pool",
        "A higher `wait_worth` trades boots for idle time.",
        MONEY,
        "{{pool}} {{part}}",
        spent("boot|idle", "pool, part"),
    ),
]

BOARDS = {
    "capacity": board(
        "Capacity",
        "24h",
        {
            "Do we have enough?": ENOUGH,
            "Are we paying for too much?": TOO_MUCH,
            "Getting nodes": SUPPLY,
            "The dispatcher": HEALTH,
        },
    ),
    "jobs": board("Jobs", "24h", {"Outcomes": OUTCOMES, "Times": TIMES, "Intake": INTAKE}),
    "cost": board("Cost", "7d", {"Spend": SPEND, "Whose it is": SHARES}),
}

if __name__ == "__main__":
    for name, model in BOARDS.items():
        path = Path(__file__).parent / "dashboards" / f"{name}.json"
        text = json.dumps(model, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run {__file__}")
