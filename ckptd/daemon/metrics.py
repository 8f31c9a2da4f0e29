"""The daemon's status for Prometheus."""

from collections.abc import Callable, Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ckptd.errors import DaemonError
from ckptd.ipc import daemon_pb2 as pb

_COUNTERS = {
    "commits": "Saves that were committed.",
    "failures": "Saves that failed.",
    "held": "Saves that were held.",
    "sent_bytes": "Bytes of holds copied to partners.",
    "received_bytes": "Bytes of holds that came from other nodes.",
    "written_bytes": "Bytes of shards written to the store.",
    "reused_bytes": "Bytes of unchanged shards that were linked or copied instead.",
    "fetched_bytes": "Bytes read from the store for several ranks at once.",
    "cached_bytes": "Bytes that restores took from the daemon's memory.",
}
_GAUGES = {
    "budget_bytes": "The most memory that slots may take.",
    "slot_bytes": "Memory in slots.",
    "busy_bytes": "Memory in slots that are reserved or being written.",
    "held_bytes": "Memory in slots that holds keep.",
    "scratch_bytes": "Bytes that holds keep in the scratch folder.",
}
_RUN_GAUGES = {
    "idle_seconds": "The time since the run's last commit, or since its job began.",
    "closed": "1 if the run's job has closed its clients.",
    "last_commit_step": "The step of the run's last commit.",
    "last_commit_timestamp_seconds": "When that was committed.",
    "last_commit_duration_seconds": "How long that took, from the start of its save.",
}


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], pb.StatusResponse]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"ckptd_{name}", text, getattr(status, name))
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"ckptd_{name}", text, getattr(status, name))
        yield GaugeMetricFamily("ckptd_clients", "Open clients.", len(status.clients))
        yield GaugeMetricFamily("ckptd_saves_in_flight", "Saves that have no outcome yet.", len(status.saves))
        oldest = max((save.age_seconds for save in status.saves), default=0)
        yield GaugeMetricFamily("ckptd_oldest_save_seconds", "The age of the oldest save in flight.", oldest)
        steps = GaugeMetricFamily("ckptd_run_hold_step", "The step of the run's newest hold.", labels=["run"])
        ages = GaugeMetricFamily("ckptd_run_hold_age_seconds", "The age of that hold.", labels=["run"])
        for hold in {hold.run: hold for hold in sorted(status.holds, key=lambda hold: -hold.age_seconds)}.values():
            steps.add_metric([hold.run], hold.step)
            ages.add_metric([hold.run], hold.age_seconds)
        yield from (steps, ages)
        families = [GaugeMetricFamily(f"ckptd_run_{name}", text, labels=["run"]) for name, text in _RUN_GAUGES.items()]
        for run in status.runs:
            values = [run.idle_seconds, run.closed]
            if run.HasField("last_commit"):
                last = run.last_commit
                values += [last.step, datetime.fromisoformat(last.time).timestamp(), last.seconds]
            for family, value in zip(families, values, strict=False):
                family.add_metric([run.run], value)
        yield from families


def serve_metrics(endpoint: tuple[str, int], status: Callable[[], pb.StatusResponse]) -> None:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        start_http_server(endpoint[1], endpoint[0], registry)
    except (OSError, UnicodeError) as error:
        raise DaemonError(f"cannot serve metrics on port {endpoint[1]} of {endpoint[0]!r}: {error}") from error
