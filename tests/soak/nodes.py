"""Random losses of whole nodes under a job that holds at every step.

One store sees a series of launches, on two to four nodes. Each restores, saves a few times, and loses a node at a
random moment. The first node is never lost, so that its daemon's memory can be watched. The ranks move among the nodes.
"""

import contextlib
import random
import time

from ckptd import CkptdError, NotFoundError
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd_client import load
from support.nodes import Cluster, Node
from support.training import Training, await_fuse, instrument, set_fuse
from tests.soak.leak import measure
from tests.soak.site import Site
from tests.soak.trainee import is_whole

_COMMIT_EVERY = 7
"""Retention keeps these."""
_SLACK = {"KiB of heap": 16384, "descriptors": 24, "threads": 16, "mappings": 96, "KiB of slots": 8192}
"""Growth that is no leak: connections and their threads last for a minute, and slots follow the number of nodes."""


class History:
    def __init__(self, site: Site, rng: random.Random, cluster: Cluster) -> None:
        self._site, self._rng, self._cluster = site, rng, cluster
        (self.veteran,) = self._add(1)
        self._allowed: set[tuple[int, int] | None] = {None}
        """The launch and step of the last save that a rank was told of, and of those begun since."""
        self._promised: set[tuple[int, int]] = set()
        self._checked: set[str] = set()

    def launch(self, *, last: bool = False) -> None:
        rng, cluster = self._rng, self._cluster
        count = rng.choice([2, 2, 3, 4])
        self._add(max(count - len(cluster.nodes), 0))
        nodes = rng.sample(cluster.nodes, count)
        job = Training(cluster, nodes, patience=self._site.patience, keep_last=2, keep_every=_COMMIT_EVERY)
        resumed = job.do("restore")
        found, step = resumed and (resumed.launch, resumed.step), resumed.step if resumed else 0
        assert found in self._allowed, f"restored {resumed}, and not one of {self._allowed}"
        self._site.figures[f"restores from {'a hold' if resumed and not resumed.committed else 'the store'}"] += 1
        (cluster.folder / "stalled").unlink(missing_ok=True)
        for _ in range(rng.randint(1, 3)):
            step += 1
            if job.do("save", step, commit=step % _COMMIT_EVERY == 0):
                self._promised.add((job.launch, step))
        self._allowed = {(job.launch, step)}
        if last:
            job.do("close")
        else:
            self._lose(job, step + 1, rng.choice([node for node in nodes if node is not self.veteran]))

    def _lose(self, job: Training, step: int, victim: Node) -> None:
        rng, commit = self._rng, step % _COMMIT_EVERY == 0
        moment = rng.choice(["between saves", "at a random time", *["at a random message"] * 2])
        if moment != "between saves":
            set_fuse(victim, rng.randint(1, 40) if moment == "at a random message" else 10**9)
            self._allowed.add((job.launch, step))
            job.tell("save", step, commit=commit)
            time.sleep(rng.random() * 0.03) if moment == "at a random time" else await_fuse(victim, job)
        if not commit and rng.random() < 0.6:  # as if the store were slow, until the next restore has ended
            (self._cluster.folder / "stalled").touch()
        self._cluster.lose(victim)
        if commit in job.kill():
            self._allowed = {(job.launch, step)}
            self._promised |= self._allowed if commit else set()
        self._site.figures.update(["losses", f"losses {moment}"])

    def check_store(self) -> None:
        store = self._cluster.store
        history = Repository(open_store(store)).history("run")
        assert not history.damaged, f"damage: {history.damaged}"
        stamps = {snapshot.id: (int(snapshot.metrics["launch"]), snapshot.step) for snapshot in history.snapshots}
        assert not (lost := self._promised - set(stamps.values())), f"the commits of {lost} are lost"
        for id in stamps.keys() - self._checked:
            with contextlib.suppress(NotFoundError):  # a daemon is still pruning
                assert is_whole(load(f"run@{id}", store=store, rank=0), stamps[id]), f"{id} holds wrong data"
                self._site.figures["snapshots read back"] += 1
        self._checked |= stamps.keys()

    def _add(self, count: int) -> list[Node]:
        return self._cluster.add(count, prepare=instrument, budget="64MiB")


def run(site: Site, rng: random.Random, count: int) -> None:
    with Cluster(site.store("nodes")) as cluster:
        history, samples = History(site, rng, cluster), []
        try:
            for number in range(count + 1):
                history.launch(last=number == count)
                if number % 5 == 0 or number == count:
                    history.check_store()
                slots = history.veteran.status().slot_bytes >> 10
                samples.append(measure(history.veteran.pid) | {"KiB of slots": slots})
        except (AssertionError, CkptdError) as error:
            site.fault(f"launch {number + 1}: {error!r}")
            return
        cluster.lose(*cluster.nodes)
    early, late = samples[: len(samples) // 3 + 1], samples[-len(samples) // 10 :]
    for kind, slack in _SLACK.items():
        print(f"{kind}: {' '.join(str(sample[kind]) for sample in samples[:: max(len(samples) // 15, 1)])}")
        if (least := min(sample[kind] for sample in late)) > (most := max(sample[kind] for sample in early)) + slack:
            site.fault(f"the daemon's {kind} grew from {most} to {least}")
