"""Deleting costs the same however long the run is, heeds what others do meanwhile, and takes only ckptd's files."""

from collections import Counter
from pathlib import Path

import pytest

from ckptd import NotFoundError, SaveError, StoreError
from ckptd.format.keys import Ref
from ckptd.repository import Repository, removal
from ckptd.repository.parts import Parts
from ckptd.repository.retention import Policy
from ckptd_client import Client
from support.memory import Interleaved, MemoryStore, commit, new_launch, write_part
from support.steps import debris_in, repository_of, resumed_step, state_at, whole_steps


def test_a_save_makes_as_many_requests_in_a_long_run_as_in_a_short_one(s3_url, s3_proxy):
    with Client("run", store=s3_url, keep_last=2, keep_every=2, best="loss:min") as client:
        requests = {}
        for step in range(1, 18):
            s3_proxy.log.clear()
            client.save(state_at(step), step=step)
            client.wait()
            client.report(step, {"loss": step})
            client.wait()
            requests[step] = Counter(request.operation for request in s3_proxy.requests())
    assert (requests[16], requests[17]) == (requests[6], requests[7])
    assert [each.step for each in repository_of(s3_url).history("run").snapshots] == [1, *range(2, 17, 2), 17]


def flip(path):
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))


MEANWHILE = {
    # What is done to step 1, the best; 2, the newest healthy; or 3, the last. Then the steps that a save of 4 leaves.
    "nothing": (lambda run, ids, repository: None, [1, 2, 4]),
    "tag": (lambda run, ids, repository: repository.tag(repository.snapshot("run", ids[3]), "keep"), [1, 2, 3, 4]),
    "late metric": (lambda run, ids, repository: repository.report("run", ids[2], {"loss": 0}), [2, 4]),
    "damaged victim": (lambda run, ids, repository: flip(run / ids[3] / "zarr.json"), [1, 2, 3, 4]),
}


@pytest.mark.parametrize("case", MEANWHILE)
def test_a_prune_heeds_what_was_done_since_the_last_one(store, case):
    change, left = MEANWHILE[case]
    repository = repository_of(store)
    with Client("run", store=store, keep_last=1, best="loss:min") as client:
        ids = {n: client.save(state_at(n, nan=n > 2), step=n, metrics={"loss": n}).wait().id for n in (1, 2, 3)}
        client.wait()
        change(Path(store, "run"), ids, repository)
        ids[4] = client.save(state_at(4, nan=True), step=4).wait().id
    assert repository.ids("run") == [ids[step] for step in left]


LOSSES = {
    "removed": lambda folder: removal.remove(repository_of(str(folder.parents[1])), "run", folder.name),
    "being removed": lambda folder: (folder / "zarr.json").unlink(),
    "damaged": lambda folder: flip(folder / "zarr.json"),
    "damaged score": lambda folder: flip(next(folder.parent.glob(f".metrics/{folder.name}.*"))),
}


@pytest.mark.parametrize(
    ("role", "loss"),
    [(r, loss) for r in ("last", "healthy", "best") for loss in LOSSES if r == "best" or "score" not in loss],
)
def test_a_snapshot_that_is_lost_since_the_last_prune_is_not_the_way_back(store, role, loss):
    """Step 2 has the role. Step 1 is next in line, and has only a tag to keep it until step 2 is lost."""
    repository, best = repository_of(store), "loss:min" if role == "best" else None
    with Client("run", store=store, keep_last=3 if role == "last" else 1, best=best) as client:
        repository.tag(first := client.save(state_at(1), step=1, metrics={"loss": 2}).wait(), "for-now")
        second = client.save(state_at(2), step=2).wait()
        client.report(2, {"loss": 1})
        client.save(state_at(3, nan=role == "healthy"), step=3)
        client.wait()
        LOSSES[loss](Path(store, "run", second.id))
        repository.untag("run", "for-now")
        client.save(state_at(4, nan=role == "healthy"), step=4)
    assert repository.is_committed("run", first.id)


def test_the_way_back_is_made_durable_before_anything_is_deleted():
    class Recording(MemoryStore):
        def secure(self, key):
            calls.append(("secure", key))

        def delete(self, keys):
            calls.extend(("delete", key) for key in keys)
            super().delete(keys)

    calls, ledger = [], new_launch(Repository(Recording()))
    old, new = (f"run/{commit(ledger, step, step).id}/zarr.json" for step in (1, 2))
    removal.prune(ledger.repository, "run", Policy(keep_last=1))
    assert calls[:2] == [("secure", new), ("delete", old)]


def test_a_replaced_job_cannot_commit_and_its_debris_goes(store):
    with Client("run", store=store, keep_last=1) as zombie:
        zombie.save(state_at(1), step=1).wait()
        write_part(new_launch(repository_of(store)), 1, step=2)
        with Client("run", store=store, keep_last=2) as successor:
            assert resumed_step(successor) == 1
            assert len(debris_in(store)) == 1
            successor.save(state_at(2), step=2)
        with pytest.raises(SaveError, match=r"a later launch has committed .* duplicate or has been replaced"):
            zombie.save(state_at(9), step=9).wait()
    assert (whole_steps(store), debris_in(store)) == ([1, 2], [])


def test_a_sweep_takes_only_saves_that_can_no_longer_commit():
    repository = Repository(MemoryStore())
    dead, live = new_launch(repository), new_launch(repository)
    write_part(dead, 1, step=1)
    dead.record_failure(1, 0, "killed")
    write_part(dead, 2, step=2)
    repository.store.publish(f"run/.copies/{dead.id(2)}", b"")
    first = write_part(live, 1, step=1)
    assert removal.sweep(repository, "run") == []

    commit(live, 1, 1, first)
    in_flight, starting = write_part(live, 2, step=2), new_launch(repository)
    write_part(starting, 1, step=2)
    before = dict(repository.store.objects)
    assert removal.sweep(repository, "run", dry_run=True) == [dead.id(1)]
    assert repository.store.objects == before
    assert removal.sweep(repository, "run") == [dead.id(1)]
    assert repository.ids("run") == [dead.id(2), live.id(1), live.id(2), starting.id(1)]
    assert repository.store.walk("run/.failures") == {}
    assert commit(live, 2, 2, in_flight).step == 2


def interleavings(prepare, first, second):
    """Yield the repository, and whether each succeeded, after `second` has run before each request of `first`."""

    def attempt(work):
        try:
            work(repository, *prepared)
            succeeded[work] = True
        except (NotFoundError, SaveError):
            succeeded[work] = False

    for at in range(1000):
        repository, succeeded = Repository(Interleaved()), {}
        prepared = prepare(repository)
        repository.store.at, repository.store.meanwhile = at, lambda: attempt(second)
        attempt(first)
        if second not in succeeded:
            return
        yield repository, succeeded[first], succeeded[second]


def test_a_tag_that_races_with_retention_holds_or_raises():
    def prepare(repository):
        ledger = new_launch(repository)
        return [repository.snapshot("run", commit(ledger, step, step).id) for step in (1, 2)]

    def prune(repository, *_):
        removal.prune(repository, "run", Policy(keep_last=1))

    def tag(repository, old, _):
        repository.tag(old, "keep")

    cases = [(repository, tagged) for repository, _, tagged in interleavings(prepare, prune, tag)]
    cases += [(repository, tagged) for repository, tagged, _ in interleavings(prepare, tag, prune)]
    assert {tagged for _, tagged in cases} == {True, False}
    for repository, tagged in cases:
        left = [(each.step, each.tags) for each in repository.history("run").snapshots]
        assert left == ([(1, ("keep",)), (2, ())] if tagged else [(2, ())])
        assert len(repository.tags("run")) == tagged
    for repository, *_ in interleavings(prepare, prune, lambda *arguments: prune(*arguments)):
        assert len(repository.ids("run")) == 1


def test_a_commit_that_races_with_a_later_launch_is_whole_or_raises():
    def prepare(repository):
        old = new_launch(repository)
        return old, write_part(old, 1, step=1)

    def finish(repository, old, document):
        commit(old, 1, 1, document)

    def replace(repository, *_):
        commit(new_launch(repository), 1, step=2)
        removal.sweep(repository, "run")

    cases = [(repository, committed) for repository, committed, _ in interleavings(prepare, finish, replace)]
    cases += [(repository, committed) for repository, _, committed in interleavings(prepare, replace, finish)]
    assert {committed for _, committed in cases} == {True, False}
    for repository, committed in cases:
        snapshots = repository.history("run").snapshots
        assert [each.step for each in snapshots] in ([[1, 2]] if committed else [[1, 2], [2]])
        assert all(Parts(repository, each)[0] for each in snapshots)


def test_deleting_leaves_whatever_ckptd_did_not_write(store):
    with Client("run", store=store, keep_last=1) as client:
        first = client.save(state_at(1), step=1).wait().id
        names = ["notes.txt", "rank-00000/c.0", "rank-00000/float32/c.0.bak", "rank-00000/mine/zarr.json"]
        names = [f"run/{first}/{name}" for name in names] + ["run/logs/zarr.json", "run/.tags/README", "run/1", "other"]
        for name in names:
            Path(store, name).parent.mkdir(parents=True, exist_ok=True)
            Path(store, name).write_text("mine")
        client.save(state_at(2), step=2)
    repository = repository_of(store)
    assert whole_steps(store) == [2]
    removal.sweep(repository, "run")
    removal.remove(repository, "run", repository.resolve(Ref("run")).id)
    assert sorted(key for key in repository.store.walk("") if ".launches" not in key) == sorted(names)


def scored_run(length):
    ledger = new_launch(repository := Repository(MemoryStore()))
    for step in range(1, length + 1):
        repository.report("run", commit(ledger, step, step).id, {"loss": step})
    repository.store.requests.clear()
    repository.store.names_listed = 0
    return repository


@pytest.mark.parametrize("command", ["prune", "rm"])
def test_many_snapshots_go_in_batches_and_their_late_metrics_are_not_listed_for_each(command):
    repository = scored_run(129)
    if command == "rm":
        removal.remove(repository, "run", *repository.ids("run")[:-1])
    else:
        removal.prune(repository, "run", Policy(keep_last=1))
    assert repository.store.requests["DELETE"] == 3 * 4 and repository.store.names_listed < 6 * 129
    assert len(repository.ids("run")) == len(repository.reports("run")) == 1


def test_a_tag_that_races_with_a_batch_saves_only_its_own_snapshot():
    def prepare(repository):
        ledger = new_launch(repository)
        return [[repository.snapshot("run", commit(ledger, step, step).id) for step in (1, 2, 3, 4)][1]]

    def prune(repository, _):
        removal.prune(repository, "run", Policy(keep_last=1))

    def tag(repository, second):
        repository.tag(second, "keep")

    def tag_late(repository, second):
        """It has written the tag, and has yet to look for the commit."""
        repository.store.publish(f"run/.tags/keep@{second.id}", b"")

    for repository, _, tagged in interleavings(prepare, prune, tag):
        assert [each.step for each in repository.history("run").snapshots] == ([2, 4] if tagged else [4])
    for repository, *_ in interleavings(prepare, prune, tag_late):
        history = repository.history("run")
        assert [each.step for each in history.snapshots] in ([2, 4], [4]) and not history.uncommitted
        assert all(Parts(repository, each)[0] for each in history.snapshots)


def test_a_tag_that_races_with_a_batch_holds_though_another_commit_cannot_be_deleted():
    class Locked(MemoryStore):
        def delete(self, keys):
            if (locked := f"run/{ids[2]}/zarr.json") not in keys:
                return super().delete(keys)
            repository.tag(repository.snapshot("run", ids[0]), "keep")
            super().delete(set(keys) - {locked})
            raise StoreError("Access Denied")

    ledger = new_launch(repository := Repository(Locked()))
    ids = [commit(ledger, step, step).id for step in (1, 2, 3, 4)]
    with pytest.raises(StoreError, match="Access Denied"):
        removal.prune(repository, "run", Policy(keep_last=1))
    assert [each.step for each in repository.history("run").snapshots] == [1, 3, 4]
