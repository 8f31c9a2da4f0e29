"""1,024 ranks on 128 nodes, simulated: the daemons' own commit logic and the ranks' reading, on a store that counts.

Time is simulated too, so the counts are exact. docs/cluster.md quotes them; `pytest -s` prints them.
"""

import heapq
import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from ckptd import SaveError
from ckptd.daemon.saving import committer
from ckptd.daemon.saving.committer import Committer, NodeSave
from ckptd.format.boxes import Box
from ckptd.format.keys import Ref
from ckptd.reading.catalog import Catalog
from ckptd.reading.reader import Reading
from ckptd.repository import Repository
from ckptd.repository.commit import Header, StoredSaves
from support.memory import MemoryStore, write_part

RANKS_PER_NODE = 8
SPREAD = 10.0
"""Seconds from the first node's parts to the last node's."""


class Clock:
    """Runs threads one at a time, in the order of the times that they wait for. It also passes for a Condition."""

    def __init__(self):
        self.now, self._waiting, self._done = 0.0, [], threading.Event()
        self._tickets = itertools.count()

    def monotonic(self):
        return self.now

    def run(self, works):
        results = [None] * len(works)

        def main(index, turn):
            turn.wait()
            try:
                results[index] = works[index]()
            except Exception as error:
                results[index] = error
            self._hand_on()

        for index in range(len(works)):
            threading.Thread(target=main, args=(index, self._queue(0)), daemon=True).start()
        self._hand_on()
        self._done.wait()
        return results

    def wait(self, seconds):
        turn = self._queue(seconds + 1e-9)
        self._hand_on()
        turn.wait()

    def _queue(self, seconds):
        heapq.heappush(self._waiting, (self.now + seconds, next(self._tickets), turn := threading.Event()))
        return turn

    def _hand_on(self):
        self.now, _, turn = heapq.heappop(self._waiting) if self._waiting else (self.now, 0, self._done)
        turn.set()

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


def save_on_all_nodes(monkeypatch, ranks, *, dead_node=None, timeout=2 * SPREAD):
    """Each node's commit or error, and the repository, whose counts leave out the writing of the parts."""
    repository, clock, nodes = Repository(MemoryStore()), Clock(), ranks // RANKS_PER_NODE
    monkeypatch.setattr(committer, "time", clock)
    launch = repository.begin_launch("run")
    header = msgspec.json.encode(Header(lineage=launch, world_size=ranks))
    repository.store.requests = Counter(PUT=-3 * ranks)

    def node(number):
        clock.wait(SPREAD * (number * 37 % nodes) / (nodes - 1))
        ledger, save = StoredSaves(repository, "run", launch), NodeSave(1, began=clock.now)
        for rank in range(number * RANKS_PER_NODE, (number + 1) * RANKS_PER_NODE):
            document = write_part(ledger, 1, 5, rank, ranks)
            save.writers[rank] = SimpleNamespace(document=document, header=header, failure=None, progress=0, part=None)
        return Committer(ledger, ranks, clock, lambda count: set(), lambda remote: timeout).resolve(save)

    return repository, clock.run([lambda n=n: node(n) for n in range(nodes) if n != dead_node])


def restore_on_all_ranks(repository, ranks):
    snapshot = repository.resolve(Ref("run"))
    # In a job, each part is read by one rank and passed to the others, so one catalog stands for all.
    catalog = Catalog(repository, snapshot)
    for rank in range(ranks):
        reading = Reading(catalog)
        row = reading.add_array(catalog.source_in("rows", rank), Box((rank, 0), (1, 2)))
        reading.run()
        assert row.tolist() == [[5, rank]]


def test_requests_and_metadata_reads_grow_with_the_ranks_and_not_their_square(monkeypatch):
    totals, restored = {}, {}
    for ranks in (128, 1024):
        repository, commits = save_on_all_nodes(monkeypatch, ranks)
        store = repository.store
        assert all(commit == repository.commit("run", commits[0].id) for commit in commits[:: len(commits) // 4])
        store.requests["GET"] -= 4
        parts = sum(len(data) for key, data in store.objects.items() if key.count("/") == 3)
        commit = len(store.objects[f"run/{commits[0].id}/zarr.json"])
        print(f"\n{ranks} ranks: parts {parts} B, commit {commit} B; committing {store.requests}, {store.bytes_read} B")
        assert store.requests["PUT"] == 1
        assert store.bytes_read < 1.5 * parts + (len(commits) + 4) * commit
        totals[ranks] = store.requests.total()

        store.requests, store.bytes_read = Counter(), 0
        restore_on_all_ranks(repository, ranks)
        print(f"{ranks} ranks: restoring {store.requests}, {store.bytes_read} B of metadata")
        assert store.requests == {"GET": 1 + 2 * ranks, "LIST": 4}
        assert store.bytes_read == parts + commit
        restored[ranks] = store.bytes_read
    assert totals[1024] <= 8 * totals[128]
    assert restored[1024] <= 8.1 * restored[128]
    assert totals[1024] / SPREAD < 1000, "well within what S3 allows one prefix"


def test_slow_nodes_are_awaited_past_the_timeout_while_their_objects_keep_arriving(monkeypatch):
    repository, commits = save_on_all_nodes(monkeypatch, 64, timeout=SPREAD / 4)
    assert commits == [repository.resolve(Ref("run")).commit] * 8


def test_a_dead_node_is_named_without_every_node_reading_every_part(monkeypatch):
    repository, errors = save_on_all_nodes(monkeypatch, 256, dead_node=9)
    for error in errors:
        with pytest.raises(SaveError, match="no part came from ranks 72, 73, 74, 75, 76, 77, 78, 79, or its node"):
            raise error
    assert repository.history("run").snapshots == []
    parts = sum(len(data) for key, data in repository.store.objects.items() if key.count("/") == 3)
    assert repository.store.bytes_read < 2 * parts
