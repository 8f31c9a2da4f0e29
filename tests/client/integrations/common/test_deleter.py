"""Deleting what a framework has let go of."""

from ckptd.repository import Repository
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
