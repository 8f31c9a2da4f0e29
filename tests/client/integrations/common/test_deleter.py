"""Deleting what a framework has let go of."""

from unittest import mock

from ckptd.repository import Repository
from ckptd.repository.leasing import Holder
from ckptd_client.integrations.common.deleter import Deleter
from support.memory import MemoryStore, commit, new_launch


def test_a_frameworks_deletions_read_as_much_in_a_long_run_and_heed_a_loss():
    ledger, reads = new_launch(Repository(MemoryStore())), {}
    deleter = Deleter(ledger.repository, "run", lambda: "line")
    for count in range(2, 42, 2):
        old, _ = commit(ledger, count - 1, count), commit(ledger, count, count)
        ledger.store.requests.clear()
        deleter.remove(None, [old.id], None)
        deleter.wait()
        reads[count] = ledger.store.requests["GET"]
    assert reads[40] == reads[10]
    for count in range(4, 42, 2):
        ledger.store.delete([f"run/{ledger.id(count)}/zarr.json"])
    deleter.remove(None, [ledger.id(2)], None)
    deleter.close()
    assert ledger.repository.is_committed("run", ledger.id(2))


def test_what_a_follower_holds_costs_no_more_with_each_save_and_goes_once_it_has_let_go():
    ledger, lists = new_launch(Repository(MemoryStore())), {}
    deleter, old = Deleter(ledger.repository, "run", lambda: "line"), commit(ledger, 1, 1)
    with Holder(ledger.store, "run") as holder:
        holder.cover("from", [old.id])
        for count in range(2, 12):
            new = commit(ledger, count, count)
            ledger.store.requests.clear()
            deleter.remove(None, [old.id], None)
            deleter.wait()
            old, lists[count] = new, ledger.store.requests["LIST"]
        assert lists[11] == lists[4] and len(ledger.repository.ids("run")) == 11
    deleter.remove(None, [], None)
    deleter.close()
    assert ledger.repository.ids("run") == [old.id]


def test_a_lease_that_comes_in_mid_deletion_leaves_nothing_behind_for_good():
    ledger = new_launch(Repository(MemoryStore()))
    deleter, old, new = Deleter(ledger.repository, "run", lambda: "line"), commit(ledger, 1, 1), commit(ledger, 2, 2)
    with Holder(ledger.store, "run") as holder:
        pointer = mock.Mock(delete=lambda: holder.is_open and holder.cover("at", [old.id]))
        deleter.remove(pointer, [old.id], None)
        deleter.wait()
        assert ledger.repository.is_committed("run", old.id)
    deleter.remove(None, [], None)
    deleter.close()
    assert ledger.repository.ids("run") == [new.id]
