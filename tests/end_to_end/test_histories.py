"""Random histories against a model: overlapping and broken saves, holds, restores, tags, prunes, deletions, crashes."""

import contextlib
import functools
import itertools
import signal
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from ckptd import DamageError, NotFoundError, SaveError, StoreError
from ckptd.format.keys import snapshot_id
from ckptd.repository import removal
from ckptd.repository.retention import Policy
from ckptd_client import Client
from support.by_hand import DELETIONS, ByHand
from support.cli import ckptd
from support.daemons import daemon_of
from support.jobs import eventually
from support.memory import new_launch, write_part
from support.steps import assert_at, repository_of, state_at, whole_steps

DISTURBANCES = ["handler saves", "thread saves", "Ctrl-C", "Ctrl-C twice"]
ENDS = ["a commit", "a later job's commit", "close", "a crash"]
picks = st.integers(0, 100)
numbers = itertools.count(1)


@dataclass
class Saved:
    id: str
    step: int
    healthy: bool
    loss: int
    launch: int
    lineage: int
    tags: set = field(default_factory=set)


@dataclass
class Launch:
    client: Client
    number: int
    lineage: int
    keep_last: int | None
    fresh: bool = True


class History(RuleBasedStateMachine):
    def __init__(self, store, seen, models):
        super().__init__()
        self.models = models
        self.store, self.repository, self.run, self.seen = store, repository_of(store), f"run-{next(numbers)}", seen
        self.saved, self.zombies, self.job = [], [], None

    def retain(self, lineage, keep_last):
        line = [each for each in self.saved if each.lineage == lineage]
        healthy = [each for each in line if each.healthy]
        best = sorted(healthy, key=lambda each: -each.loss)[-1:]
        doomed = [each for each in line[:-keep_last] if not each.tags and each not in healthy[-1:] + best]
        self.saved = [each for each in self.saved if each not in doomed]
        self.seen.update(["pruned"] if doomed else [])

    def save_by(self, job, step, healthy, loss):
        pending = job.client.save(state_at(step, nan=not healthy), step=step, metrics={"loss": loss})
        if any(each.launch > job.number for each in self.saved):
            with pytest.raises(SaveError, match="a later launch has committed"):
                pending.wait()
            self.seen.add("zombie refused")
        else:
            self.saved.append(Saved(pending.wait().id, step, healthy, loss, job.number, job.lineage))
            if job.keep_last:
                self.retain(job.lineage, job.keep_last)
        job.client.wait()

    @initialize(keep_last=st.sampled_from([1, 2, None]))
    def start(self, keep_last):
        client = Client(self.run, store=self.store, keep_last=keep_last, best="loss:min")
        self.job = Launch(client, number := next(numbers), number, keep_last)

    @rule(saves=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3))
    def save(self, saves):
        for step, health, loss in saves:
            self.save_by(self.job, step, health < 3, loss)

    @rule(step=st.integers(0, 5), ways=st.permutations(DISTURBANCES))
    def disturb_saves(self, step, ways):
        for how in ways:
            self.disturb_a_save(step, how)

    def disturb_a_save(self, step, how):
        """From within its walk, which is when a second save once overtook the first."""

        def save(state, step):
            client.save(state, step=step, metrics={"loss": 2})

        def disturb():
            if how == "thread saves":
                thread.start()
            for _ in range({"thread saves": 0, "Ctrl-C twice": 2}.get(how, 1)):
                signal.raise_signal(signal.SIGINT)
            return {}

        job, client = self.job, self.job.client
        if any(each.launch > job.number for each in self.saved):
            return
        second = functools.partial(save, state_at(step + 1), step + 1)
        thread, first = threading.Thread(target=second), client._open.link.saves.count + 1
        handler = (lambda *_: second()) if how == "handler saves" else signal.default_int_handler
        previous = signal.signal(signal.SIGINT, handler)
        try:
            with pytest.raises(KeyboardInterrupt) if how.startswith("Ctrl-C") else contextlib.nullcontext():
                save(state_at(step) | {"disturbing": SimpleNamespace(state_dict=disturb)}, step)
        finally:
            signal.signal(signal.SIGINT, previous)
        if how == "thread saves":
            thread.join()
        client.wait()
        for offset in range({"Ctrl-C": 1, "Ctrl-C twice": 0}.get(how, 2)):
            id = snapshot_id(client._open.link.launch, first + offset)
            self.saved.append(Saved(id, step + offset, True, 2, job.number, job.lineage))
            if job.keep_last:
                self.retain(job.lineage, job.keep_last)
        self.seen.add(how)

    @rule(
        holds=st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=2),
        ends=st.permutations(ENDS),
        keep_last=st.sampled_from([1, 2, None]),
    )
    def hold_until_each_end(self, holds, ends, keep_last):
        for end in ends:
            self.hold_until_an_end(holds, end, keep_last)

    def hold_until_an_end(self, holds, end, keep_last):
        job = self.job
        if any(each.launch > job.number for each in self.saved):
            return
        for step, healthy in [(3, True), *holds]:
            snapshot = job.client.save(state_at(step, nan=not healthy), step=step, metrics={"loss": 1}, commit=False)
            if healthy:
                held = Saved(snapshot.wait().id, step, True, 1, job.number, job.lineage)
        self.restore_to(None, held)
        self.the_store_holds_what_the_model_does()
        self.seen.add(f"held until {end}")
        if end == "a commit":
            return self.save_by(job, 4, True, 2)
        if end == "a later job's commit":
            self.start(keep_last)
            self.save_by(self.job, 4, True, 2)
            with pytest.raises(SaveError, match="a later launch has committed"):
                job.client.close()
            return self.restore()
        job.client._open.lifetime.close(clean=end == "close")
        self.saved.append(held)
        if job.keep_last:
            self.retain(job.lineage, job.keep_last)
        self.start(keep_last)
        self.restore()  # after a crash, while the commit may be under way
        eventually(lambda: all(each.committed for each in daemon_of(self.store).holds if each.id == held.id))

    @rule()
    def restore(self):
        healthy = [each for each in self.saved if each.healthy]
        if self.saved and not healthy:
            with pytest.raises(DamageError, match="none is whole and healthy"):
                self.job.client.restore(state_at(-1))
        elif healthy:
            self.restore_to(None, healthy[-1])
            self.seen.update(["fell back"] if healthy[-1] is not self.saved[-1] else [])
        elif self.job.fresh:
            assert self.job.client.restore(state_at(-1)) is None
        else:
            with pytest.raises(NotFoundError, match="every snapshot of run"):
                self.job.client.restore(state_at(-1))

    @rule()
    def diverge_and_restore(self):
        self.save([(1, 0, 1), (2, 3, 0)])
        self.restore()

    def restore_to(self, ref, expected):
        state = state_at(-1)
        assert self.job.client.restore(state, ref).snapshot.id == expected.id
        if expected.healthy:
            assert_at(state, expected.step)
        self.job.lineage, self.job.fresh = expected.lineage, False

    @precondition(lambda self: self.saved)
    @rule(pick=picks)
    def roll_back(self, pick):
        chosen = self.saved[pick % len(self.saved)]
        if chosen.tags:
            self.restore_to(min(chosen.tags), chosen)
        else:
            self.restore_to(chosen.step, [each for each in self.saved if each.step == chosen.step][-1])

    @precondition(lambda self: self.saved)
    @rule(pick=picks, tag=st.sampled_from("ab"))
    def tag(self, pick, tag):
        chosen = self.saved[pick % len(self.saved)]
        self.repository.tag(self.repository.snapshot(self.run, chosen.id), tag)
        for each in self.saved:
            each.tags.discard(tag)
        chosen.tags.add(tag)

    @rule(keep_last=st.integers(1, 2))
    def prune(self, keep_last):
        removal.prune(self.repository, self.run, Policy(keep_last=keep_last))
        removal.sweep(self.repository, self.run)
        for lineage in {each.lineage for each in self.saved}:
            self.retain(lineage, keep_last)

    @rule(keep_last=st.sampled_from([1, 2, None]), resume=st.booleans())
    def crash(self, keep_last, resume):
        """The trainer's socket closes with no goodbye, and a launch that died in mid-save leaves a part."""
        self.job.client._open.lifetime.close(clean=False)
        write_part(new_launch(self.repository, self.run), 1, step=99)
        self.start(keep_last)
        if resume:
            self.restore()

    @rule(keep_last=st.sampled_from([1, None]))
    def start_a_duplicate(self, keep_last):
        self.zombies.append(self.job)
        self.start(keep_last)
        self.restore()

    @precondition(lambda self: self.zombies)
    @rule(pick=picks, step=st.integers(0, 5))
    def save_as_a_zombie(self, pick, step):
        self.save_by(self.zombies[pick % len(self.zombies)], step, True, 2)

    def takeover(self, keep_last):
        self.zombies.append(self.job)
        return contextlib.closing(ByHand(self.store, self.run, keep_last, "loss:min"))

    @rule(
        begun=st.permutations([1, 2, 3]),
        finished=st.permutations([1, 2, 3]),
        lost=st.dictionaries(st.integers(1, 3), st.sampled_from(list(DELETIONS)), max_size=2),
        keep_last=st.sampled_from([1, None]),
    )
    def save_out_of_order_and_delete_in_mid_save(self, begun, finished, lost, keep_last):
        number = next(numbers)
        with self.takeover(keep_last) as job:
            for count in begun:
                job.write(count, self.models[count])
            for count, how in lost.items():
                DELETIONS[how](job.folder(count))
            removal.sweep(self.repository, self.run)
            for count in finished:
                job.finish(count)
            failures = {count: job.failure(count) for count in (1, 2, 3)}
        assert all(failures[count] for count in lost) and not failures[max(failures.keys() - lost)]
        for count, failure in failures.items():
            if not failure:
                self.saved.append(Saved(job.folder(count).name, count, True, count, number, number))
                if keep_last:
                    self.retain(number, keep_last)
            else:
                assert count in lost or "overtaken" in failure
                self.seen.add("lost in mid-save" if count in lost else "overtaken")
        whole_steps(self.store, self.run)
        self.save_by(self.job, 0, True, 2)
        self.start(keep_last)
        self.restore()

    @precondition(lambda self: self.saved)
    @rule(pick=picks)
    def remove(self, pick):
        self.job.fresh &= all(each.launch != self.job.number for each in self.saved)
        removal.remove(self.repository, self.run, self.saved.pop(pick % len(self.saved)).id)

    @precondition(lambda self: len(self.saved) > 3)
    @rule(keep_last=st.sampled_from([1, None]))
    def remove_the_run_in_mid_save(self, keep_last):
        with self.takeover(keep_last) as job:
            job.write(1, self.models[1])
            ckptd("rm", self.run, "--all", "--force", "--yes", store=self.store)
            job.finish(1)
            assert "has been deleted" in job.failure(1)
        while self.zombies:
            with self.zombies.pop().client as client, pytest.raises(StoreError, match="does not find the run"):
                client.restore(state_at(-1))
        self.saved = []
        self.seen.add("run removed")
        self.start(keep_last)

    @invariant()
    def the_store_holds_what_the_model_does(self):
        listed = self.repository.history(self.run).snapshots
        assert [(each.id, each.step, each.healthy, set(each.tags)) for each in listed] == [
            (each.id, each.step, each.healthy, each.tags) for each in self.saved
        ]

    def teardown(self):
        for job in filter(None, [self.job, *self.zombies]):
            job.client.close()
        whole_steps(self.store, self.run)


def test_the_store_follows_the_model(store, serve):
    serve(store)
    seen = set()
    with Client("models", store=store) as client:
        models = {step: client.save(state_at(step), step=step, metrics={"loss": step}).wait() for step in (1, 2, 3)}
    options = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=10,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(lambda: History(store, seen, models), settings=options)
    assert seen == {
        "pruned",
        "fell back",
        "zombie refused",
        "lost in mid-save",
        "overtaken",
        "run removed",
        *DISTURBANCES,
        *(f"held until {end}" for end in ENDS),
    }
