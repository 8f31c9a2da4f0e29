"""A job on a `Cluster` whose ranks do as they are told, and daemons that stall or stop where they are told to."""

import contextlib
import itertools
import multiprocessing.connection
import os
import signal
import time
from dataclasses import dataclass

import psutil
import torch

from ckptd import CkptdError
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd_client import Client
from support.jobs import PATIENCE, eventually
from support.nodes import kill_together
from tests.soak.trainee import Trainee

_launches = itertools.count(1)


@dataclass(frozen=True)
class Resumed:
    step: int
    launch: int
    committed: bool
    notes: str


class _Rank:
    """Its public methods are what a rank can be told."""

    def __init__(self, launch, store, run, width, own, options):
        self._launch, self._trainee = launch, Trainee(width, own=own)
        self._client, self._pending = Client(run, store=store, **options), {}

    def restore(self):
        if not (restored := self._client.restore(self._trainee.state)):
            return None
        launch = int(restored.metrics["launch"])
        assert self._trainee.holds((launch, restored.step)), f"wrong bytes from {restored}"
        return Resumed(restored.step, launch, restored.snapshot.committed, "\n".join(restored.notes))

    def begin(self, step, commit=False, nan=False):
        self._trainee.set((self._launch, step))
        if nan:
            next(self._trainee.state["model"].parameters()).detach().fill_(torch.nan)
        metrics = {"launch": self._launch}
        self._pending[step] = self._client.save(self._trainee.state, step=step, metrics=metrics, commit=commit)

    def stage(self, step):
        self._pending[step].wait_staged()

    def wait(self, step):
        return self._pending.pop(step).wait().committed

    def save(self, step, commit=False, nan=False):
        self.begin(step, commit, nan)
        return self.wait(step)

    def close(self):
        self._client.close()


def _obey(rank, path, *arguments):
    with multiprocessing.connection.Client(f"{path}-{rank}") as test:
        me = _Rank(*arguments)
        test.send(None)
        while True:
            name, arguments, keywords = test.recv()
            try:
                test.send(getattr(me, name)(*arguments, **keywords))
            except CkptdError as error:
                test.send(error)


class Training:
    """One launch, with a rank on each of `nodes`. `options` are the client's. With `own`, ranks cannot be resharded."""

    def __init__(self, cluster, nodes, run="run", *, width=200, own=False, patience=PATIENCE, **options):
        self.launch, self.nodes, self._patience = next(_launches), list(nodes), patience
        path = cluster.folder / f"launch{self.launch}"
        with contextlib.ExitStack() as stack:
            doors = [multiprocessing.connection.Listener(f"{path}-{rank}") for rank in range(len(nodes))]
            self.job = cluster.start(_obey, nodes, path, self.launch, cluster.store, run, width, own, options)
            self._ranks = [stack.enter_context(door).accept() for door in doors]
        self.answers()

    def tell(self, name, *arguments, ranks=None, **keywords):
        for rank in range(len(self._ranks)) if ranks is None else ranks:
            self._ranks[rank].send((name, arguments, keywords))

    def has_answered(self):
        return all(rank.poll() for rank in self._ranks)

    def answers(self, ranks=None):
        """Each rank's, which may be an error."""
        asked = self._ranks if ranks is None else [self._ranks[rank] for rank in ranks]
        with contextlib.suppress(EOFError, ConnectionError):
            if all(rank.poll(self._patience) for rank in asked):
                return [rank.recv() for rank in asked]
        logs = "\n".join(f"--- rank {rank}\n{self.job.output(rank)[-3000:]}" for rank in range(len(self._ranks)))
        raise AssertionError(f"a rank hung or died\n{logs}")

    def ask(self, name, *arguments, ranks=None, **keywords):
        self.tell(name, *arguments, ranks=ranks, **keywords)
        return self.answers(ranks)

    def do(self, name, *arguments, **keywords):
        """The answer on which all ranks agree."""
        answers = self.ask(name, *arguments, **keywords)
        for error in (answer for answer in answers if isinstance(answer, CkptdError)):
            raise error
        assert len(set(answers)) == 1, answers
        return answers[0]

    def kill(self):
        """Returns what the ranks had answered by then, and had not been asked for."""
        kill_together([psutil.Process(each.pid) for each in self.job.processes if each.is_alive()])
        self.job.__exit__()
        said = []
        for rank in self._ranks:
            with rank, contextlib.suppress(EOFError, OSError):
                while rank.poll():
                    said.append(rank.recv())
        return said


def commits(store, run="run"):
    return [snapshot.step for snapshot in Repository(open_store(store)).history(run).snapshots]


def partner_of(node, nodes):
    """The one that keeps its copies."""
    ranks = set(node.status().holds[-1].ranks)
    (partner,) = (other for other in nodes if any(ranks <= set(hold.copies) for hold in other.status().holds))
    return partner


@contextlib.contextmanager
def stalled_commits(cluster):
    """No part reaches the store from a daemon that has `instrument`, so only a hold can serve a restore."""
    (flag := cluster.folder / "stalled").touch()
    try:
        yield
    finally:
        flag.unlink()


def set_fuse(node, messages):
    """Have its daemon freeze once it has sent or received that many more messages. Each half of a shard counts."""
    (node.folder / "fuse.new").write_text(str(messages))
    (node.folder / "fuse.new").rename(node.folder / "fuse")


def await_fuse(node, job):
    """Until it has blown, or the ranks have answered. True if it has blown."""
    eventually(lambda: (node.folder / "blown").exists() or job.has_answered())
    return (node.folder / "blown").exists()


def instrument(folder):
    """For `prepare`. It only delays or stops what the real code does."""
    from ckptd.daemon.peers import wire
    from ckptd.stores.local import LocalStore

    messages = itertools.count(1)

    def stallable(write):
        def stalling(store, key, data):
            while "/rank-" in key and (folder.parent / "stalled").exists():
                time.sleep(0.01)
            return write(store, key, data)

        return stalling

    def burn():
        if (fuse := folder / "fuse").exists() and next(messages) >= int(fuse.read_text()):
            (folder / "blown").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(PATIENCE)

    def fused(move):
        def moving(connection, data):
            half = len(data) // 2 if len(data) > 50_000 else 0
            for start, stop in filter(any, [(0, half), (half, len(data))]):
                with memoryview(data) as whole, whole[start:stop] as piece:
                    move(connection, piece)
                burn()

        return moving

    LocalStore.write, LocalStore.publish = stallable(LocalStore.write), stallable(LocalStore.publish)
    wire.send, wire.receive_into = fused(wire.send), fused(wire.receive_into)
