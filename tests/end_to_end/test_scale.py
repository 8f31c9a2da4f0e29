"""Jobs of many ranks, simulated. Time is simulated too, so the counts are exact.

The first test is a small form of `python -m benchmarks scale`. The others run the commit logic of all nodes at once.
"""

import heapq
import itertools
import json
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from ckptd import SaveError
from ckptd.daemon.saving import committer
from ckptd.daemon.saving.committer import Committer, NodeSave
from ckptd.format.keys import Ref
from ckptd.repository import Repository
from ckptd.repository.commit import Header, StoredSaves
from support.memory import MemoryStore, write_part

RANKS_PER_NODE = 8
SPREAD = 10.0
"""Seconds from the first node's parts to the last node's."""

# In a process of its own, since it forks. It fails unless every rank of the sample gets its state back.
SIMULATION = """
import json, torch._dynamo
from benchmarks.simulation import restoring, saving, state

found = {}
for name, job in ("FSDP2", state.Job(256, False, 4)), ("HSDP", state.Job(256, True, 4)):
    saved = saving.save(job, memory=False)
    found[name] = saved.costs | {"objects": len(saved.store.sizes)}
    found[name]["parts"] = sum(len(data) for key, data in saved.store.objects.items() if "/rank-" in key)
    for ranks in 256, 192:
        found[name][ranks] = list(restoring.restore(saved, job._replace(ranks=ranks), memory=False).values())
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def simulated():
    """256 ranks save the embeddings and four layers of a 70B-parameter transformer, with AdamW."""
    command = [sys.executable, "-c", SIMULATION]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout)


def test_a_large_job_reads_what_its_ranks_share_once_and_a_rank_only_what_it_needs(simulated):
    for job, shards in (simulated["FSDP2"], 1), (simulated["HSDP"], 64):
        leader, follower = job["leader"], job["follower"]
        assert job["rank"]["tensors"] == 4 * (4 * 9 + 3)
        assert job["parts"] < 256 * 6000, "a part has no table, value or RNG stream in it"
        assert leader["read"] < job["parts"] + 30_000 + 2000 * shards, "one table, and each shard's fingerprints"
        assert leader["requests"] < 2 * 256 + shards
        assert leader["listed"] < 2 * 340 * job["objects"]
        assert follower["read"] < 500 and follower["listed"] < 30_000 and follower["requests"] < 100

        for rank in job["256"][1:]:
            assert rank["requests"] == 2, "its part and its RNG streams"
            assert rank["posted"] < 4000, "no other rank wants those streams"
            assert rank["received"] < 25_000 + 100 * 256, "what the ranks share, and a few words from each"
            assert rank["needed"] <= rank["chunk_bytes"] < 1.01 * rank["needed"]
        for rank in job["192"][1:]:
            assert rank["requests"] <= 4 and rank["received"] < 35_000 + 100 * 256
            assert rank["needed"] <= rank["chunk_bytes"] < 2.25 * rank["needed"], "three old shards at most"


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
        return Committer(ledger, ranks, clock, lambda *_: set(), lambda _: timeout, lambda: timeout).resolve(save)

    return repository, clock.run([lambda n=n: node(n) for n in range(nodes) if n != dead_node])


def test_the_requests_of_all_nodes_for_a_commit_grow_with_the_ranks_and_not_their_square(monkeypatch):
    totals = {}
    for ranks in (128, 1024):
        repository, commits = save_on_all_nodes(monkeypatch, ranks)
        assert repository.store.requests["PUT"] == 2, "the index and the commit"
        totals[ranks] = repository.store.requests.total()
        assert commits == [repository.commit("run", commits[0].id)] * (ranks // RANKS_PER_NODE)
    assert totals[1024] <= 8 * totals[128]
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
