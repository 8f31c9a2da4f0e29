"""Passing over snapshots costs a read for each, and no listing."""

import msgspec

from ckptd.format import keys
from ckptd.format.metadata import seal
from ckptd.repository import Repository
from ckptd_client.restore import choose
from support.memory import MemoryStore, commit, new_launch


def test_the_unhealthy_are_passed_over_without_listing_their_late_metrics():
    ledger = new_launch(repository := Repository(store := MemoryStore()))
    for step in range(1, 21):
        written = commit(ledger, step, step)
        repository.report("run", written.id, {"loss": step})
        if step > 1:
            unhealthy = msgspec.structs.replace(written, nan=["weight"])
            store.publish(keys.commit_key("run", written.id), seal(unhealthy, group=True))
    store.requests.clear()
    chosen = next(choose._candidates(choose.Search(repository, "run", ValueError), passed := {}))
    assert (chosen.step, chosen.metrics, len(passed)) == (1, {"loss": 1}, 19)
    assert store.requests == {"LIST": 4, "GET": 21}
