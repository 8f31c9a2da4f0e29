"""A long history is not read again, and yet retention and sweeps do just what they would with all of it."""

import contextlib
import itertools
import math
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from ckptd import StoreError
from ckptd.daemon import chores
from ckptd.format import keys
from ckptd.format.metadata import seal, store_metrics
from ckptd.repository import Repository, removal, shortlist
from ckptd.repository.commit import Header
from ckptd.repository.retention import Policy
from ckptd.repository.shortlist import ShortReader
from ckptd_client import Client
from support.memory import Interleaved, MemoryStore, new_launch, write_part
from support.steps import repository_of


class Store(MemoryStore):
    def each(self, read, inputs):
        return list(map(read, inputs))


def save(ledger, count, step, loss=0, lineage="line", best=None):
    header = Header(lineage=lineage, world_size=1, best=best, metrics=store_metrics({"loss": loss, "other": -step}))
    return ledger.commit(count, header, [write_part(ledger, count, step)]).id


def tidy(repository, policy, reader=None):
    """As a launch's first commit is followed up."""
    if policy.deletes:
        reader = reader or ShortReader(repository, "run", policy, "line")
        removal.prune(repository, "run", policy, "line", reader=reader)
    return removal.sweep(repository, "run", reader=ShortReader(repository, "run", policy, "line"))


def long_run(length, policy, store=Store):
    ledger = new_launch(repository := Repository(store()))
    for count in range(1, length + 1):
        repository.report("run", save(ledger, count, 10 * count, count, best=policy.best), {"late": count})
    tidy(repository, policy)
    return repository


@pytest.mark.parametrize(
    "policy", [Policy(), Policy(keep_last=2, keep_every=10), Policy(keep_best=3, keep_every=10, best="late:min")]
)
def test_a_launch_reads_no_more_of_a_long_run_than_of_a_short_one(policy):
    def work(length):
        repository = long_run(length, policy)
        ledger, reader = new_launch(repository), ShortReader(repository, "run", policy, "line")
        for count in range(1, 5):
            repository.store.requests.clear()
            save(ledger, count, step=count, best=policy.best)
            tidy(repository, policy, reader)
            yield repository.store.requests.copy()
        assert len(repository.ids("run")) == length + (policy.keep_last or 1 if policy.deletes else 4)
        assert len(repository.shortlists("run")) == 1

    assert list(work(50)) == list(work(150))


@pytest.mark.parametrize("seed", range(12))
def test_a_shortlist_changes_nothing_that_is_deleted_whatever_others_do(seed, monkeypatch):
    monkeypatch.setattr(shortlist, "RECENT", 2)
    chance, repository, seen = random.Random(seed), Repository(store := Store()), Counter()
    best = [None, "loss:min", "loss:min"][seed % 3]
    policy = Policy(keep_last=1 + seed % 2, keep_best=best and 2, keep_every=2, best=best)
    ledger, reader, mirror = new_launch(repository), ShortReader(repository, "run", policy, "line"), {}

    def score():
        return math.nan if chance.random() < 0.1 else chance.randrange(100)

    def remove(id):
        mirror[id] = {key: store.objects[key] for key in store.walk(f"run/{id}")}
        removal.remove(repository, "run", id)

    def copy_back(_):
        for key, data in mirror.popitem()[1].items() if mirror else ():
            store.write(key, data)

    def damage_shortlist(_):
        for key in repository.shortlists("run"):
            store.write(key, b"{}")

    changes = [
        remove,
        copy_back,
        damage_shortlist,
        lambda _: removal.prune(repository, "run", Policy(keep_last=8, keep_every=4)),
        lambda id: repository.report("run", id, store_metrics({"loss": score()})),
        lambda id: store.publish(keys.tag_key("run", "tag", id), b""),
        lambda _: repository.delete_tags("run", lambda *_: True),
        lambda id: repository.record_damage("run", id),
        lambda id: repository.record_damage("run", id, mended=True),
    ]
    for count in range(1, 70):
        if chance.random() < 0.15:
            ledger, reader = new_launch(repository), ShortReader(repository, "run", policy, "line")
        if chance.random() < 0.1:
            other = {"lineage": chance.choice(["line", "fresh"]), "best": chance.choice([None, "loss:max"])}
            save(ledger, 2 * count - 1, 2 * count, score(), **other)
        latest = save(ledger, 2 * count, count, score(), best=best)
        if chance.random() < 0.2:
            unhealthy = msgspec.structs.replace(repository.commit("run", latest), nan=["weight"])
            store.publish(keys.commit_key("run", latest), seal(unhealthy, group=True))
        if chance.random() < 0.5:
            chance.choice(changes)(chance.choice(repository.ids("run")))
        expected = removal.prune(repository, "run", policy, "line", dry_run=True)
        seen["short"] += len(reader.read().snapshots) < len(repository.ids("run"))
        pruned = removal.prune(repository, "run", policy, "line", reader=reader)
        assert [each.id for each in pruned] == [each.id for each in expected]
        seen["pruned"] += len(pruned)
    assert seen["short"] > 20 and seen["pruned"] > 20


def test_the_best_that_a_copied_snapshot_records_is_spared_at_once():
    policy, repository = Policy(keep_every=10), Repository(Store())
    early, ledger = new_launch(repository), new_launch(repository)
    for count in range(1, 41):
        save(ledger, count, 10 * count, loss=5)
    best = save(ledger, 41, step=1, loss=1)
    tidy(repository, policy)
    assert repository.shortlists("run")
    elsewhere = type(early)(Repository(Store(repository.store.objects)), "run", early.launch)
    removal.remove(elsewhere.repository, "run", *elsewhere.repository.ids("run"))
    for key in elsewhere.store.walk(f"run/{save(elsewhere, 1, step=0, loss=9, best='loss:min')}"):
        repository.store.write(key, elsewhere.store.objects[key])
    save(ledger, 42, step=2, loss=5)
    tidy(repository, policy)
    assert repository.is_committed("run", best)


@pytest.mark.parametrize("deleter", ["rm", "prune", "retention"])
def test_the_next_launch_sweeps_what_an_interrupted_deletion_left_of_an_old_snapshot(deleter, monkeypatch):
    def fail():
        raise StoreError("the deletion ends here")

    monkeypatch.setattr(shortlist, "RECENT", 2)
    policy = Policy(keep_every=20) if deleter == "retention" else Policy()
    swept = set()
    for at in itertools.count():
        repository = long_run(6, policy, Interleaved)
        assert repository.shortlists("run")
        save(ledger := new_launch(repository), 1, step=1)
        save(ledger, 2, step=2)
        repository.store.at, repository.store.meanwhile = at, fail
        with contextlib.suppress(StoreError):
            if deleter == "rm":
                removal.remove(repository, "run", repository.ids("run")[0])
            else:
                reader = ShortReader(repository, "run", policy, "line") if deleter == "retention" else None
                removal.prune(repository, "run", Policy(keep_every=20), "line", reader=reader)
        interrupted, repository.store.at = repository.store.at is None, None
        save(new_launch(repository), 1, step=20)
        swept.update(tidy(repository, policy))
        assert not repository.history("run").uncommitted
        if not interrupted:
            break
    assert swept


def test_a_snapshot_that_was_half_deleted_since_it_was_read_is_not_settled():
    policy, repository = Policy(keep_every=1), long_run(40, Policy())
    reader, ledger = ShortReader(repository, "run", policy, "line"), new_launch(repository)
    reader.read()
    repository.store.delete([keys.commit_key("run", half := repository.ids("run")[-shortlist.RECENT])])
    save(ledger, 1, step=1)
    assert tidy(repository, policy, reader) == [half]


def test_a_full_disk_does_without_a_shortlist():
    class Full(Store):
        def publish(self, key, data):
            raise StoreError("No space left on device")

    full = Repository(Full(long_run(80, Policy()).store.objects))
    tidy(full, Policy(keep_every=20))
    assert len(full.ids("run")) == 40 and not full.shortlists("run")


def test_a_shortlist_that_can_be_neither_read_nor_deleted_stops_no_prune_and_gets_no_company():
    class Locked(Store):
        def read(self, key, limit):
            self.check([key])
            return super().read(key, limit)

        def delete(self, keys):
            self.check(keys)
            super().delete(keys)

        def check(self, keys):
            if any(".shortlists" in key for key in keys):
                raise StoreError("Permission denied")

    locked = Repository(Locked(long_run(80, Policy()).store.objects))
    (before,) = locked.shortlists("run")
    tidy(locked, Policy(keep_every=20))
    assert len(locked.ids("run")) == 40 and locked.shortlists("run") == [before]


def test_a_job_that_deletes_nothing_keeps_a_shortlist_for_the_next(store):
    repository = repository_of(store)
    with Client("run", store=store) as client:
        for step in range(chores.SWEEP_EVERY):
            last = client.save({"step": step}, step=step)
    (key,) = repository.shortlists("run")
    assert keys.order(Path(key).name.partition(".")[0])[2] == chores.SWEEP_EVERY - shortlist.RECENT
    write_part(new_launch(repository), 1, step=0)
    with Client("run", store=store) as client:
        client.save({"step": 0}, step=0)
    assert len(repository.ids("run")) == chores.SWEEP_EVERY + 1 and repository.is_committed("run", last.wait().id)
    removal.remove_launches(repository, "run")
    removal.remove(repository, "run", *repository.ids("run"))
    assert repository.store.walk("run") == {}
