"""A commit that any rank has been told of is durable, is whole, and is never taken back."""

import errno
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckptd import SaveError, StoreError
from ckptd.daemon.saving.committer import Committer, NodeSave
from ckptd.repository import Repository, health, removal
from ckptd.repository.commit import StoredSaves
from ckptd.repository.parts import Parts
from ckptd_client import Client
from support.daemons import kept_running
from support.disk import Disk
from support.jobs import PATIENCE, SHORT, Job, eventually, run_ranks
from support.memory import MemoryStore, commit, new_launch, write_part
from support.proxy import Proxy
from support.steps import debris_in, repository_of, state_at, whole_steps


def save_once(rank, addresses, told):
    with Client("run", address=addresses[rank]) as client:
        try:
            client.save(state_at(1, rank), step=1).wait()
        except SaveError as error:
            return str(error)
        Path(told).touch()
    return "committed"


@pytest.mark.parametrize(("refusals", "outcome"), [(1, "committed"), (100, "InsufficientStorage")])
def test_a_store_error_on_rank_0s_node_does_not_take_back_what_another_was_told(
    s3_url, s3_server, serve, monkeypatch, tmp_path, refusals, outcome
):
    with Proxy(s3_server.url) as proxy:
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy.url)
            first = serve(s3_url)
        # It lists the launches to open, before the commit, and after it. The last is held up, and then refused.
        fault = proxy.inject("error", "LIST", r"\.launches", skip=2, times=None)
        with Job(save_once, 2, [first.address, serve(s3_url).address], tmp_path / "told") as job:
            eventually((tmp_path / "told").exists)
            proxy.inject("error", "LIST", r"\.launches", times=refusals, status=507, code="InsufficientStorage")
            fault.operation = "no more"
            results = job.results()
    assert whole_steps(s3_url) == [1]
    assert outcome in results[0] and results[1] == "committed"


def test_a_commit_that_could_be_seen_is_made_durable_whichever_system_call_fails(store, tmp_path):
    disk, committed = Disk(tmp_path / "disk"), []
    with disk.daemon(store) as address, Client("run", address=address) as client:
        for step in itertools.count():
            with disk.failing(errno.EIO, at=step) as struck:
                try:
                    committed.append(client.save(state_at(step), step=step).wait())
                except SaveError:
                    client.wait()
            if not struck():
                break
    journal = [(call, paths[-1]) for call, *paths in disk.journal()]
    seen = {path for call, path in journal if call == "replace" and Path(path).parents[1].name == "run"}
    assert {path for path in seen if path.endswith(".json")} == {f"{store}/run/{s.id}/zarr.json" for s in committed}
    assert whole_steps(store) == [snapshot.step for snapshot in committed]


def test_another_node_syncs_the_commit_before_it_tells_its_ranks(store, serve, tmp_path):
    disk = Disk(tmp_path / "disk")
    with disk.daemon(store) as address:
        assert run_ranks(save_once, 2, [serve(store).address, address], tmp_path / "told") == ["committed"] * 2
    (id,) = repository_of(store).ids("run")
    assert list(disk.journal())[-1] == ("fsync", f"{store}/run/{id}")


def test_the_parts_outlast_a_commit_that_failed_but_may_still_arrive(s3_url, s3_proxy):
    with Client("run", store=s3_url) as client:
        s3_proxy.inject("error", "PUT", "-000001/zarr.json", status=507, code="InsufficientStorage")
        with pytest.raises(SaveError, match="InsufficientStorage"):
            client.save(state_at(1), step=1).wait()
        client.wait()
        assert len(debris_in(s3_url)) == 1
        client.save(state_at(2), step=2)
    assert (whole_steps(s3_url), debris_in(s3_url)) == ([2], [])


class Watched(MemoryStore):
    """Runs `before` and `after`, as other processes might, around the next commit."""

    hooks = ()

    def publish(self, key, data):
        before = after = list
        if self.hooks and key.count("/") == 2 and key.endswith("zarr.json"):
            (before, after), self.hooks = self.hooks, ()
        before()
        super().publish(key, data)
        after()


@pytest.mark.parametrize("swept_first", [False, True])
def test_a_later_launch_takes_only_a_commit_that_no_node_has_told_of(swept_first):
    repository, told = Repository(Watched()), []
    old = new_launch(repository)
    document = write_part(old, 1, step=1)

    def watch():
        save = NodeSave(1, writers={1: SimpleNamespace(document=b"part", failure=None, progress=0, part=None)})
        node = Committer(
            StoredSaves(repository, "run", old.launch),
            2,
            threading.Condition(),
            lambda *_: set(),
            lambda _: 9,
            lambda: 9,
        )
        try:
            told.append(node.resolve(save).step)
        except SaveError as error:
            assert "a later launch has committed" in str(error)

    def replace():
        commit(new_launch(repository), 1, step=2)
        removal.sweep(repository, "run")

    repository.store.hooks = (replace, watch) if swept_first else (list, lambda: (watch(), replace()))
    with pytest.raises(SaveError, match="a later launch has committed"):
        commit(old, 1, 1, document)
    snapshots = repository.history("run").snapshots
    assert (told, [each.step for each in snapshots]) == (([], [2]) if swept_first else ([1], [1, 2]))
    assert all(Parts(repository, each)[0] for each in snapshots)


def test_a_sweep_that_fails_among_the_parts_leaves_no_commit_without_them(monkeypatch):
    repository = Repository(Watched())
    old = new_launch(repository)
    document, clearing, published = write_part(old, 1, step=1), threading.Event(), threading.Event()

    def clear_and_fail(store, folder, clear=removal.clear):
        clearing.set()
        assert published.wait(PATIENCE)
        clear(store, folder)
        raise StoreError("the sweep ends here")

    def replace():
        commit(new_launch(repository), 1, step=2)
        sweeps.append(pool.submit(removal.sweep, repository, "run"))
        assert clearing.wait(PATIENCE)

    monkeypatch.setattr(removal, "clear", clear_and_fail)
    repository.store.hooks, sweeps = (replace, list), []
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(SaveError, match="a later launch has committed"):
            commit(old, 1, 1, document)
        published.set()
    assert isinstance(sweeps[0].exception(), StoreError)
    assert [each.step for each in repository.history("run").snapshots] == [2]


def test_a_commit_that_cannot_be_made_durable_is_a_failure_and_stays():
    class Unsynced(MemoryStore):
        def publish(self, key, data):
            super().publish(key, data)
            if key.endswith("-000001/zarr.json"):
                raise StoreError("cannot sync")

    repository = Repository(Unsynced())
    with pytest.raises(StoreError, match="cannot sync"):
        commit(new_launch(repository), 1, step=1)
    assert Parts(repository, repository.history("run").snapshots[0])[0]


def test_a_store_that_is_down_is_named_and_not_the_daemon(s3_url, s3_proxy):
    s3_proxy.inject("error", times=None)
    with kept_running(s3_url), pytest.raises(StoreError, match=f"the store {s3_url} did not answer"):
        Client("run", store=s3_url, timeout=SHORT)
    s3_proxy.heal()
    with Client("warm-up", store=s3_url), Client("run", store=s3_url, timeout=SHORT) as client:
        s3_proxy.inject("stall", "LIST", times=None)
        with pytest.raises(SaveError, match=f"the store {s3_url}/run has kept the daemon waiting"):
            client.save(state_at(1), step=1).wait()
        s3_proxy.heal()


def test_no_node_lists_the_history_to_commit_though_a_later_client_has_opened():
    def listed(length):
        ledger = new_launch(repository := Repository(MemoryStore()))
        for count in range(1, length + 1):
            commit(ledger, count, count)
        new_launch(repository)
        repository.store.names_listed = 0
        last = commit(ledger, length + 1, step=0)
        watcher = StoredSaves(repository, "run", ledger.launch)
        assert watcher.find(length + 1) == last and watcher.superseded(length, step=7).step == 7
        masked = SimpleNamespace(rank=0, nan=[], watched_nan=["mask"])
        assert health.judge(repository, "run", ledger.id(length + 2), None, [masked]) == ([], ["mask"])
        repository.report("run", last.id, {"loss": 1})
        assert repository.snapshot("run", last.id).metrics == {"loss": 1}
        return repository.store.names_listed

    assert listed(3) == listed(30)


def test_a_later_launch_is_seen_though_its_number_has_another_digit():
    repository = Repository(MemoryStore({"run/.launches/9998-00000000": b""}))
    old, new = new_launch(repository), new_launch(repository)
    assert commit(new, 1, step=1).id < old.launch
    with pytest.raises(SaveError, match="a later launch has committed"):
        commit(old, 1, step=1)
