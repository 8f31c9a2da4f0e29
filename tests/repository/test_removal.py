"""Pruning after each commit costs the same however long the run is, and still heeds what other processes have done."""

from collections import Counter
from pathlib import Path

import pytest

from ckptd.daemon.launch import Launch
from ckptd.daemon.resources import Resources
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.repository.retention import Policy
from ckptd_client import Client
from ckptd_client.integrations.common.deleter import Janitor
from support.jobs import eventually
from support.memory import MemoryStore, commit, new_launch
from support.steps import repository_of, state_at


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


def test_a_long_prune_counts_as_progress_for_the_saves_behind_it():
    class Watched(MemoryStore):
        def delete(self, doomed):
            seen.extend(launch.progress for key in doomed if key in commits)
            super().delete(doomed)

    resources, seen = Resources(Watched(), 1 << 20), []
    ledger = new_launch(resources.repository)
    commits = [keys.commit_key("run", commit(ledger, step, step).id) for step in range(1, 6)]
    with resources.lock:
        launch = Launch(resources, "run", ledger.launch, 1, 60, lambda: None)
        launch.policy, launch._lineage = Policy(keep_last=1), "line"
        launch._tidy_soon()
    eventually(lambda: launch.finished)
    assert len(set(seen)) == 4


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
    "removed": lambda folder: repository_of(str(folder.parents[1])).remove("run", folder.name),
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
    ledger.repository.prune("run", Policy(keep_last=1))
    assert calls[:2] == [("secure", new), ("delete", old)]


def test_a_frameworks_deletions_read_as_much_in_a_long_run_and_heed_a_loss():
    ledger, reads = new_launch(Repository(MemoryStore())), {}
    janitor = Janitor(ledger.repository, "run", lambda: "line")
    for count in range(2, 42, 2):
        old, _ = commit(ledger, count - 1, count), commit(ledger, count, count)
        ledger.store.requests.clear()
        janitor.remove(None, [old.id], None)
        janitor.wait()
        reads[count] = ledger.store.requests["GET"]
    assert reads[40] == reads[10]
    for count in range(4, 42, 2):
        ledger.store.delete([f"run/{ledger.id(count)}/zarr.json"])
    janitor.remove(None, [ledger.id(2)], None)
    janitor.close()
    assert ledger.repository.is_committed("run", ledger.id(2))
