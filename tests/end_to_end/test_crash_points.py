"""A power cut or a failure at each operation of save, prune and delete loses no commit and lists nothing partial."""

import contextlib
import errno
import itertools
import random
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptd import CkptdError, SaveError, StoreError
from ckptd.format.keys import Ref
from ckptd.repository import Repository, removal
from ckptd.repository.parts import Parts
from ckptd.repository.retention import Policy
from ckptd.stores import files, local
from ckptd_client import Client, Replicated
from support.disk import Disk, Replay
from support.jobs import run_ranks
from support.memory import MemoryStore, commit, new_launch
from support.steps import assert_whole, debris_in, repository_of, resumed_step, state_at, steps_in, whole_steps

COMMIT = re.compile(r"run/[^/]+/zarr\.json")


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "disk")


@pytest.fixture
def journal(disk, store, monkeypatch):
    """The system calls of a short history, and between them the steps that the user has been promised."""
    with disk.daemon(store) as address, Client("run", address=address, keep_last=3) as client:
        monkeypatch.setattr(local, "os", disk)
        monkeypatch.setattr(files, "os", disk)
        repository = repository_of(store)
        for step in (1, 2, 3):
            client.save(state_at(step), step=step).wait()
            disk.note("promised", set(range(1, step + 1)))
        repository.tag(repository.resolve(Ref("run", 1)), "first")
        disk.note("tagged", None)
        client.save(state_at(4), step=4).wait()
        client.wait()
        disk.note("promised", {1, 3, 4})
        client.save(state_at(5), step=5).wait()
        disk.note("promised", {1, 3, 4, 5})
    disk.note("promised", {1, 5})
    assert [snapshot.step for snapshot in removal.prune(repository, "run", Policy(keep_last=1))] == [3, 4]
    disk.note("promised", {1})
    removal.remove(repository, "run", repository.resolve(Ref("run", 5)).id)
    return list(disk.journal())


def check_image(image, promised, tagged):
    repository = Repository(MemoryStore(image))
    history = repository.history("run")
    assert not history.damaged
    assert promised <= {snapshot.step for snapshot in history.snapshots}
    assert not tagged or history.snapshots[0].tags == ("first",)
    for snapshot in history.snapshots:
        assert_whole(repository, snapshot)
        # ckptd does not read these, but Zarr does.
        for part in Parts(repository, snapshot):
            assert all(image.get(f"run/{snapshot.id}/rank-{part.rank:05d}/{dtype}/zarr.json") for dtype in part.arrays)


def cut_power_everywhere(journal, store):
    """Returns the number of distinct disks that were checked, and what the disk holds in the end."""
    replay, chance, seen = Replay(store), random.Random(0), set()
    survivors = [
        lambda key, what: False,
        lambda key, what: True,
        lambda key, what: what == "entry",
        lambda key, what: what == "entry" and bool(COMMIT.fullmatch(key)),
        lambda key, what: not COMMIT.fullmatch(key),
        lambda key, what: what == "data" or "rank-" not in key,
        lambda key, what: chance.random() < 0.5,
    ]
    promised, tagged = set(), False
    for call, *arguments in journal:
        if call == "promised":
            (promised,) = arguments
        elif call == "tagged":
            tagged = True
        elif arguments[0].startswith(store):
            replay.apply(call, *arguments)
        for image in map(replay.image, survivors):
            if (case := hash((*image.items(), *promised, tagged))) not in seen:
                seen.add(case)
                check_image(image, promised, tagged)
    return len(seen), replay.image(lambda key, what: True)


def test_a_power_cut_after_any_system_call_keeps_every_promise(journal, store):
    assert {"link", "replace", "unlink", "rmdir"} <= {call for call, *_ in journal}
    checked, end = cut_power_everywhere(journal, store)
    assert checked > 100
    paths = [path for path in Path(store).rglob("*") if path.is_file()]
    assert end == {str(path.relative_to(store)): path.read_bytes() for path in paths}, "a call was not recorded"

    files_synced = r"/c\.0", "float32/zarr.json", r"\.tmp"
    assert_needed(journal, store, [*files_synced, "/float32", "/rank-00000", "-00000.", "/run", "/.tags", "/store"])


def assert_needed(journal, store, kinds):
    """The same check must fail without any one kind of fsync, or it proves nothing."""
    for kind in kinds:
        without = [entry for entry in journal if not (entry[0] == "fsync" and re.search(f"{kind}$", entry[1]))]
        with pytest.raises((AssertionError, CkptdError)):
            cut_power_everywhere(without, store)


def rank_state(step, rank):
    """Its table is a shared document that both ranks have, and each one's RNG is another."""
    torch.manual_seed(rank)
    common = {f"a tensor with a long name {'.' * 200} {index}": torch.full((2,), step) for index in range(8)}
    return {"own": state_at(step, rank)["own"], "common": Replicated(common)}


def save_on_own_node(rank, disk, addresses):
    with Client("run", address=addresses[rank]) as client:
        client.save(rank_state(1, rank), step=1).wait()
        disk.note("promised", {1})


def test_a_power_cut_keeps_what_either_of_two_nodes_has_reported(disk, store, monkeypatch):
    with disk.daemon(store, "first") as first, disk.daemon(store, "second") as second:
        run_ranks(save_on_own_node, 2, disk, [first, second])
    assert len(list(Path(store).glob("run/*/shared-*/zarr.json"))) == 5
    monkeypatch.setattr(local, "os", disk)
    monkeypatch.setattr(files, "os", disk)
    disk.note("promised", set())
    removal.remove(repository := repository_of(store), "run", *repository.ids("run"))
    checked, end = cut_power_everywhere(journal := list(disk.journal()), store)
    assert checked > 50 and all("/.launches/" in key for key in end)
    assert_needed(journal, store, [r"shared-\w+", r"shared-.*\.tmp", "/rank-00001"])


def fail_each_operation(client, store, failing_at):
    """Save with a fault at the first operation, then at the second, and so on through the retention that follows."""
    promised = client.save(state_at(0), step=0).wait().step
    client.wait()
    failures = 0
    for point in itertools.count():
        step = point + 1
        with failing_at(point) as struck:
            try:
                promised = client.save(state_at(step), step=step).wait().step
            except SaveError:
                failures += 1
            client.wait()
        assert promised in whole_steps(store), point
        if not struck():
            break
        if debris_in(store) or len(steps_in(store)) > 1:
            promised = client.save(state_at(0), step=0).wait().step
            client.wait()
    assert 5 < failures < point - 3, "the faults must have struck both saves and retention"
    assert (steps_in(store), debris_in(store), resumed_step(client)) == ([step], [], step)


def test_a_failure_of_any_system_call_keeps_the_last_commit(disk, store):
    with disk.daemon(store) as address, Client("run", address=address, keep_last=1) as client:
        fail_each_operation(client, store, lambda point: disk.failing(errno.EIO, at=point))


def fail_each_call_of_two_ranks(rank, disk, store, address):
    def save(step):
        dist.barrier()
        try:
            return client.save(rank_state(step, rank), step=step).wait().step
        except SaveError:
            return None
        finally:
            client.wait()
            dist.barrier()

    with Client("run", address=address, keep_last=1) as client:
        promised, failures = save(0), 0
        for step in itertools.count(1):
            with contextlib.nullcontext(bool) if rank else disk.failing(errno.EIO, at=step - 1) as struck:
                saved = save(step)
            promised, failures = saved or promised, failures + (not saved)
            assert promised in (steps_in(store) if rank else whole_steps(store)), step
            dist.broadcast_object_list(seen := [struck(), debris_in(store) or steps_in(store)[1:]])
            if not seen[0]:
                break
            if seen[1]:
                promised = save(0)
        assert 40 < failures < step - 10, "the faults must have struck both saves and retention"
        assert (steps_in(store), debris_in(store), client.restore(state := rank_state(0, rank)).step) == (
            [step],
            [],
            step,
        )
        assert all(tensor.tolist() == [step] * 2 for tensor in state["common"].value.values())


def test_a_failure_of_any_system_call_of_two_ranks_keeps_the_last_commit(disk, store):
    with disk.daemon(store) as address:
        run_ranks(fail_each_call_of_two_ranks, 2, disk, store, address)


def test_s3_going_down_at_any_request_keeps_the_last_commit(s3_url, s3_proxy):
    @contextlib.contextmanager
    def failing_at(point):
        fault = s3_proxy.inject("error", skip=point, times=None, status=507, code="InsufficientStorage")
        yield lambda: fault.hits
        s3_proxy.heal()

    with Client("run", store=s3_url, keep_last=1) as client:
        fail_each_operation(client, s3_url, failing_at)


def test_a_delete_that_fails_at_any_system_call_can_be_repeated(disk, store, monkeypatch):
    repository = repository_of(store)
    repository.store.prepare()
    ledger = new_launch(repository)
    monkeypatch.setattr(local, "os", disk)
    monkeypatch.setattr(files, "os", disk)
    for point in itertools.count():
        id = commit(ledger, point + 1, step=7).id
        repository.tag(repository.snapshot("run", id), "doomed")
        repository.report("run", id, {"loss": 1})
        whole = repository.store.walk("run")
        with disk.failing(errno.EIO, at=point) as struck, contextlib.suppress(StoreError):
            removal.remove(repository, "run", id)
        assert not steps_in(store) or repository.store.walk("run") == whole
        removal.remove(repository, "run", id)
        assert list(repository.store.walk("run")) == [f"run/.launches/{ledger.launch}"]
        assert repository.ids("run") == []
        if not struck():
            break
    assert point > 10


def test_a_full_disk_a_failed_fsync_and_a_read_only_store_reach_the_trainer_and_pass(disk, store):
    faults = {
        "No space left on device": (errno.ENOSPC, ["write"]),
        "Input/output error": (errno.EIO, ["fsync"]),
        "Read-only file system": (errno.EROFS, None),
    }
    with disk.daemon(store) as address, Client("run", address=address, keep_last=1) as client:
        client.save(state_at(0), step=0)
        client.wait()
        for good, (message, fault) in enumerate(faults.items()):
            with disk.failing(*fault):
                client.save(state_at(50), step=50)
                with pytest.raises(
                    SaveError, match=f"step 50 .* rank 0: cannot (write|link) {store}/run/.*: {message}"
                ):
                    client.wait()
                assert resumed_step(client) == good
                with pytest.raises(StoreError, match=message) if fault[1] != ["write"] else contextlib.nullcontext():
                    Client("other", address=address).close()
            client.save(state_at(good + 1), step=good + 1)
            client.wait()
            assert (whole_steps(store), debris_in(store)) == ([good + 1], [])
