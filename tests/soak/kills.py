"""Random `kill -9`s of trainers, single ranks and daemons. No commit may be lost, and no restore may be wrong.

A store sees a series of launches. Each restores, saves at every step, may lose its daemons a few times, and is then
killed. The ranks write down what they were promised, and each later restore is held to it.
"""

import contextlib
import os
import random
import time
from collections import Counter, deque
from dataclasses import dataclass

import torch.distributed as dist

from ckptd import CkptdError, DaemonError, NotFoundError, RankError, SaveError
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd_client import Client, PendingSave, load
from support.jobs import Job
from tests.soak.journal import Journal
from tests.soak.site import Site, kill
from tests.soak.trainee import DEFERRED, Trainee, is_whole

_KILLS_PER_STORE = 25
_KEEP_LAST, _KEEP_EVERY = 2, 5


@dataclass
class Launch:
    number: int
    store: str
    addresses: list[str]
    """Of the nodes' daemons. With none, the ranks start their own."""
    width: int
    own: bool
    journal: Journal
    last: bool


def train(rank: int, launch: Launch) -> None:
    journal, trainee = launch.journal, Trainee(launch.width, own=launch.own)
    address = launch.addresses[rank % len(launch.addresses)] if launch.addresses else None
    journal.write("started")
    try:
        policy = {"keep_last": _KEEP_LAST, "keep_every": _KEEP_EVERY}
        with Client("run", store=launch.store, address=address, **policy) as client:
            journal.write("opened")
            resumed = client.restore(trainee.state)
            right = not resumed or trainee.holds((resumed.metrics["launch"], resumed.step))
            notes = [note for note in resumed.notes if "passed over" in note] if resumed else []
            step = resumed.step if resumed else 0
            journal.write("restored", id=resumed and resumed.snapshot.id, step=step, right=right, notes=notes)
            if not launch.last:
                _save_until_killed(client, trainee, launch, step)
    except (DaemonError, RankError, SaveError) as error:
        journal.write("error", text=f"rank {rank}: {error!r}")
    except _PeerGone:
        pass


class _PeerGone(Exception):
    pass


def _save_until_killed(client: Client, trainee: Trainee, launch: Launch, step: int) -> None:
    journal, pending = launch.journal, deque[PendingSave]()
    habits = random.Random(launch.number)
    while True:
        step += 1
        try:
            if dist.is_initialized():
                dist.barrier()
        except RuntimeError:
            raise _PeerGone from None
        trainee.set((launch.number, step))
        journal.write("saving", step=step)
        habit = habits.choice(["go on", "go on", "stage", "commit"])
        try:
            pending.append(client.save(trainee.state, step=step, metrics={"launch": launch.number}))
            if habit != "go on":
                pending[-1].wait_staged()
                journal.write("staged", step=step)
            while pending and (pending[0].done() or habit == "commit"):
                journal.write("committed", id=(snapshot := pending.popleft().wait()).id, step=snapshot.step)
        except (SaveError, DaemonError) as error:
            journal.write("error", text=f"step {step}: {error!r}")


class History:
    """One store, and what has been promised about it."""

    def __init__(self, site: Site, rng: random.Random, name: str) -> None:
        self._site, self._rng, self._name = site, rng, name
        self._store = site.store(name)
        self._nodes, self._budget = rng.choice([0, 1, 2]), rng.choice([1, 2, 64]) << 20
        self._width = DEFERRED if self._budget > 2 << 20 else rng.choice([16, 300])
        # A value for each rank can only come back on the layout that saved it.
        self._sizes = [rng.choice([1, 2, 3])] if rng.random() < 0.5 else [1, 2, 3]
        self._served: dict[int, tuple[Job, str]] = {}
        self._launches = 0
        self._promised: dict[str, int] = {}
        """The step of each commit that a rank has been told of."""
        self._staged = 0
        """The newest step that every rank staged with a daemon that is still alive."""
        self._checked: set[str] = set()
        self.kills = 0

    def launch(self, *, last: bool = False) -> None:
        site, rng = self._site, self._rng
        self._launches += 1
        self._serve()
        os.environ["CKPTD_BUDGET"] = str(self._budget)
        size, journal = rng.choice(self._sizes), Journal(site.folder / f"{self._name}.{self._launches}.journal")
        addresses = [address for _, address in self._served.values()]
        launch = Launch(self._launches, self._store, addresses, self._width, len(self._sizes) == 1, journal, last)
        with Job(train, size if size > 1 else None, launch) as job:
            try:
                lost_daemon = False if last else self._harass(job, journal)
                job.results(site.patience)
            except AssertionError as error:
                self._fault(str(error))
                return
        self._audit(journal, size, lost_daemon=lost_daemon, last=last)

    def close(self) -> None:
        self._site.kill_daemons()
        for job, _ in self._served.values():
            job.__exit__()

    def _harass(self, job: Job, journal: Journal) -> bool:
        """Kill until the job has ended. True if a daemon was among the victims."""
        rng, size, lost_daemon = self._rng, len(job.processes), False

        def reach(event: str, times: int, after_step: int = -1) -> None:
            def count() -> int:
                return sum(entry.get("step", 0) > after_step for entry in journal.read(event))

            reached = self._site.comes_true(
                lambda: count() >= times or not all(each.is_alive() for each in job.processes)
            )
            assert reached, f"no {event!r} came: {journal.read('error')[-3:]}\n{job.output()[-3000:]}"
            time.sleep(rng.random() ** 2 * 0.05)

        event = rng.choice(["started", "opened", "restored", *["committed", "staged"] * 3])
        reach(event, size * (rng.randint(1, 3) if event in ("committed", "staged") else 1))
        self._expect_no_errors(journal)
        attached = event != "started"
        while rng.random() < 0.35 and (daemons := self._site.daemons()):
            self._kill("daemons", [rng.choice(daemons)])
            lost_daemon = True
            self._serve()
            if attached := rng.random() < 0.8:  # the job must get going again
                reach("committed", size, max((entry["step"] for entry in journal.read("saving")), default=0))
        ranks = [process.pid for process in job.processes]
        victim = rng.choice(["trainers", "trainers", "whole nodes", *["single ranks"] * 4 * (size > 1)])
        # No daemon sees the death of a rank that is not attached to it, so the others would wait out their timeout.
        if victim == "single ranks" and attached:
            self._kill(victim, [rng.choice(ranks)])
        elif victim == "whole nodes":
            self._kill(victim, rng.sample(everyone := ranks + self._site.daemons(), len(everyone)))
            lost_daemon = True
        else:
            self._kill("trainers", ranks)
        return lost_daemon

    def _kill(self, kind: str, pids: list[int]) -> None:
        for pid in pids:
            kill(pid)
        assert self._site.comes_true(lambda: not set(pids) & set(self._site.daemons()))
        self.kills += 1
        self._site.figures.update(["kills", f"kills of {kind}"])

    def _serve(self) -> None:
        alive = self._site.daemons()
        for node in range(self._nodes):
            if node in self._served:
                if self._served[node][0].processes[0].pid in alive:
                    continue
                self._served[node][0].__exit__()
            self._served[node] = self._site.serve(self._store, f"{self._name}-node{node}", self._budget)

    def _audit(self, journal: Journal, size: int, *, lost_daemon: bool, last: bool) -> None:
        restores = journal.read("restored")
        if last and len(restores) < size:
            self._fault(f"the last launch did not restore: {journal.read('error')}")
        if len({entry["id"] for entry in restores}) > 1:
            self._fault(f"the ranks restored different snapshots: {restores}")
        newest = max(map(keys.order, self._promised), default=None)
        for entry in restores:
            if not entry["right"] or entry["notes"]:
                self._fault(f"a wrong restore: {entry}")
            if newest and not (entry["id"] and keys.order(entry["id"]) >= newest):
                self._fault(f"restored {entry['id']}, though {max(self._promised, key=keys.order)} was committed")
            if entry["step"] < self._staged and not lost_daemon:
                self._fault(f"restored step {entry['step']}, though every rank had staged step {self._staged}")
        self._site.figures["restores checked"] += bool(restores)
        staged = [step for step, ranks in Counter(e["step"] for e in journal.read("staged")).items() if ranks == size]
        self._staged = 0 if lost_daemon else max([self._staged, *staged])
        promised = {entry["id"]: entry["step"] for entry in journal.read("committed")}
        self._site.figures["commits acknowledged"] += len(promised)
        self._promised |= promised
        self._check_store()

    def _check_store(self) -> None:
        repository = Repository(open_store(self._store))
        history = repository.history("run")
        if history.damaged:
            self._fault(f"damage: {history.damaged}")
        for snapshot in history.snapshots:
            if snapshot.id not in self._checked:
                self._checked.add(snapshot.id)
                try:
                    with contextlib.suppress(NotFoundError):  # a daemon is still pruning
                        loaded = load(str(snapshot), store=self._store, rank=0)
                        self._site.figures["snapshots read back"] += 1
                        if not is_whole(loaded, (snapshot.metrics["launch"], snapshot.step)):
                            self._fault(f"{snapshot} holds wrong data")
                except CkptdError as error:
                    self._fault(f"{snapshot} is listed, and cannot be read: {error}")
        gone = {id for id in self._promised if not repository.is_committed("run", id)}
        # Asked afterwards, since retention deletes only once there are newer commits.
        known = {*self._promised, *self._checked, *repository.ids("run")}
        for id in gone:
            newer = sum(keys.order(other) > keys.order(id) for other in known)
            if newer < _KEEP_LAST or self._promised[id] % _KEEP_EVERY == 0:
                self._fault(f"the commit {id} of step {self._promised[id]} is lost")
            if newer > _KEEP_LAST or self._promised[id] % _KEEP_EVERY == 0:
                del self._promised[id]

    def _expect_no_errors(self, journal: Journal) -> None:
        for entry in journal.read("error")[:1]:
            self._fault(f"an error before any kill: {entry['text']}")

    def _fault(self, text: str) -> None:
        self._site.fault(f"{self._name}, launch {self._launches} ({self._nodes} nodes, budget {self._budget}): {text}")


def run(site: Site, rng: random.Random, count: int) -> None:
    while (left := count - site.figures["kills"]) > 0:
        site.figures["stores"] += 1
        with contextlib.closing(History(site, random.Random(rng.random()), f"s{site.figures['stores']}")) as history:
            while history.kills < min(left, _KILLS_PER_STORE) and len(site.faults) < 10:
                history.launch()
            history.launch(last=True)
        if len(site.faults) >= 10:
            return
