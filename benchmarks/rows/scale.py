"""A 70B-parameter transformer with AdamW on up to 8,192 ranks, simulated."""

import functools
from collections import Counter

from benchmarks.measure import Settings
from benchmarks.simulation.restoring import restore
from benchmarks.simulation.saving import save
from benchmarks.simulation.state import Job
from benchmarks.table import Table

_HEAP, _CPU, _READ, _LISTED = "heap (MB)", "CPU (s)", "read (MB)", "listed (MB)"
_METRICS = {
    "requests": "requests",
    "read": _READ,
    "listed": _LISTED,
    "received": "from ranks (MB)",
    "posted": "for ranks (MB)",
    "cpu": _CPU,
    "metadata": "metadata (MB)",
    "heap": _HEAP,
    "resident": "resident (MB)",
    "chunk_requests": "requests for chunks",
    "chunk_bytes": "chunks (MB)",
    "needed": "needed (MB)",
}
_LEADER, _FOLLOWER, _SAVE = "commit, rank 0's daemon", "commit, another daemon", "first save"
_SAME, _FEWER = "restore", "restore on 3/4"


def scale(settings: Settings) -> Table:
    """128 to 8,192 simulated ranks: what the busiest rank and daemon read, hold and compute"""
    import torch._dynamo  # noqa: F401 (or each new process would import it, for its optimizer)

    *_, large, huge = sizes = (128, 256) if settings.quick else (128, 1024, 8192)
    table = Table(f"Llama 3 70B with AdamW{', cut to one layer' * settings.quick}: the busiest of each kind")
    for name, hybrid in ("FSDP2", False), ("HSDP", True):
        for ranks in sizes:
            for work, cost in costs(Job(ranks, hybrid, 1 if settings.quick else 80)).items():
                for key, metric in _METRICS.items():
                    if key in cost:
                        table.add(f"{name} on {ranks}: {work}", metric, cost[key] / (1e6 if "MB" in metric else 1))
        _judge(table, f"{name} on {large}", f"{name} on {huge}", huge / large)
    return table


def costs(job: Job) -> dict[str, Counter[str]]:
    """Each figure is the highest among the ranks that were run."""
    saved, highest = save(job), functools.partial(functools.reduce, Counter.__or__)
    return {
        _SAVE: saved.costs["rank"],
        _LEADER: saved.costs["leader"],
        _FOLLOWER: saved.costs["follower"],
        _SAME: highest(restore(saved, job).values()),
        _FEWER: highest(restore(saved, job._replace(ranks=job.ranks * 3 // 4)).values()),
    }


def _judge(table: Table, large: str, huge: str, growth: float) -> None:
    for work, bound in (_SAME, 10), (_FEWER, 50):
        for metric in _METRICS["metadata"], _HEAP:
            table.at_most(f"{large}: {work}, {metric}", table.median(f"{large}: {work}", metric), bound, " MB")
    leader = functools.partial(table.median, f"{large}: {_LEADER}")
    table.at_most(f"{large}: commit, read", leader(_READ), 20, " MB")
    table.at_most(f"{large}: commit, read and listed", leader(_READ) + leader(_LISTED), 20, " MB")
    table.at_most(f"{large}: commit, CPU without a store's client", leader(_CPU), 1, " s")
    for work, bound in (_SAVE, 2), (_SAME, 2), (_FEWER, 2), (_LEADER, growth):
        for metric in _HEAP, _CPU:
            table.within(metric, f"{large}: {work}", bound, f"{huge}: {work}")
