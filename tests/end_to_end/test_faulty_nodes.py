"""Holds among nodes that live, while links, memory, weights or the store go wrong, or other jobs share the daemons."""

import contextlib
import re
import shutil
from pathlib import Path

import msgspec
import psutil
import pytest

from ckptd import DaemonError, SaveError
from ckptd.daemon.holds.nodes import _Entry
from ckptd.daemon.peers.identity import Card, Identity
from ckptd.daemon.peers.peer import Peer
from ckptd.errors import CkptdError
from ckptd.format import keys
from ckptd.format.metadata import seal, unseal
from ckptd_client import load
from support.daemons import frozen
from support.jobs import PATIENCE, SHORT, eventually
from support.nodes import PEERS, Cluster, needs_links
from support.training import Training, commits, instrument, stalled_commits
from tests.soak.trainee import DEFERRED, Trainee, is_whole


@contextlib.contextmanager
def cut(node):
    node.host.cut(PEERS)
    yield
    node.host.mend(PEERS)


@pytest.mark.nodes
@needs_links
def test_a_cut_link_fails_holds_by_name_while_commits_go_on(cluster):
    job = Training(cluster, cluster.add(2), timeout=SHORT)
    job.do("save", 1)
    with cut(job.nodes[1]):
        for error in job.ask("save", 2):
            assert isinstance(error, SaveError) and re.search(r"node\d \(10\.78", str(error)), error
        assert job.do("save", 3, commit=True)
    job.do("save", 4)
    cluster.lose(job.nodes[0])
    job.kill()
    assert Training(cluster, job.nodes[1:]).do("restore").step == 4


@pytest.mark.nodes
def test_a_frozen_partner_fails_the_hold_by_name_and_the_last_one_stays(cluster):
    job = Training(cluster, cluster.add(2), timeout=SHORT)
    job.do("save", 1)
    with frozen(job.nodes[1].pid):
        (error,) = job.ask("save", 2, ranks=[0])
        assert isinstance(error, SaveError) and "the daemon on " in str(error)
        cluster.lose(job.nodes[1])
    job.kill()
    assert Training(cluster, job.nodes[:1]).do("restore").step == 1


@pytest.mark.nodes
@needs_links
def test_a_slow_link_fails_nothing_while_it_moves_and_unchanged_shards_stay_off_it(cluster):
    nodes = cluster.add(2, budget="4MiB", scratch=True)  # for many shards, since progress is counted in those
    job = Training(cluster, nodes, width=2 * DEFERRED, timeout=SHORT)
    job.do("save", 1)
    host, share = job.nodes[1].host, (2 * DEFERRED) ** 2 * 4 * 3 / 2
    host.limit(share * 8 / (1.5 * SHORT), PEERS)
    before = host.traffic(PEERS)[1]
    assert job.do("save", 2) is False
    sent = host.traffic(PEERS)[1]
    assert sent - before > share
    job.do("save", 2)
    assert host.traffic(PEERS)[1] - sent < share / 10


def flip(node, stamp, rank):
    """Change a bit in each copy that a daemon's slots have of a rank's own value. Returns how many there were."""
    wanted, flipped = Trainee.own_value(rank, stamp).numpy().tobytes(), 0
    for link in Path(f"/proc/{node.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(link.readlink()).startswith("/memfd:"):
                with link.open("r+b", buffering=0) as arena:
                    for match in re.finditer(re.escape(wanted), arena.read(64 << 20)):
                        arena.seek(match.start())
                        flipped += arena.write(bytes([wanted[0] ^ 1]))
    return flipped


@pytest.mark.nodes
@pytest.mark.parametrize("rotten", ["the copy", "the original", "the only copy"])
def test_flipped_bytes_are_never_restored_or_committed(cluster, rotten):
    job = Training(cluster, cluster.add(2, prepare=instrument), own=True, timeout=2 * SHORT)
    job.do("save", 1, commit=True)
    job.do("save", 2)
    assert flip(job.nodes[rotten == "the original"], (job.launch, 2), rank=1)
    with stalled_commits(cluster):
        if rotten == "the only copy":
            cluster.lose(job.nodes[1])
        job.kill()
        # Rank 1 is on a new node, so that it has to fetch its part.
        resumed = Training(cluster, [job.nodes[0], *cluster.add()], own=True).do("restore")
    if rotten == "the only copy":
        assert (resumed.step, resumed.committed) == (1, True) and "passed over" in resumed.notes
        eventually(lambda: job.nodes[0].events("failed"))
        assert commits(cluster.store) == [1]
    else:
        assert (resumed.step, resumed.committed) == (2, False)
        eventually(lambda: commits(cluster.store) == [1, 2])
        stored = load("run", store=cluster.store, rank=1)["own"]
        assert stored.equal(Trainee.own_value(1, (job.launch, 2)))


@pytest.mark.nodes
def test_holds_with_nan_never_take_the_place_of_a_healthy_one(cluster):
    job = Training(cluster, cluster.add(2, prepare=instrument))
    for step in 1, 2, 3, 4:
        job.do("save", step, nan=step > 1)
    with stalled_commits(cluster):
        cluster.lose(job.nodes[1])
        job.kill()
        resumed = Training(cluster, [job.nodes[0], *cluster.add()]).do("restore")
    assert resumed.step == 1 and "NaN" in resumed.notes
    eventually(lambda: commits(cluster.store) == [1])


@pytest.mark.nodes
@pytest.mark.parametrize("ended", [False, True], ids=["under the job", "after its death"])
def test_a_run_that_was_deleted_does_not_come_back(cluster, ended):
    job = Training(cluster, cluster.add(2))
    job.do("save", 1, commit=True)
    job.do("save", 2)
    if ended:
        job.kill()
        eventually(lambda: commits(cluster.store) == [1, 2])
    shutil.rmtree(Path(cluster.store, "run"))
    if not ended:
        steps = iter(range(3, 10**6))
        eventually(lambda: all(isinstance(answer, CkptdError) for answer in job.ask("save", next(steps))))
        job.kill()
    again = Training(cluster, job.nodes)
    assert again.do("restore") is None
    again.do("save", 1)
    again.do("close")
    assert commits(cluster.store) == [1]
    assert is_whole(load("run", store=cluster.store, rank=0), (again.launch, 1))


def test_two_jobs_on_the_same_daemons_keep_their_own_holds(cluster):
    nodes = cluster.add(2)
    jobs = {"one": Training(cluster, nodes, "one"), "two": Training(cluster, nodes[::-1], "two")}
    for step in 1, 2:
        for job in jobs.values():
            job.tell("save", step)
        assert [job.answers() for job in jobs.values()] == [[False, False]] * 2
    jobs["two"].do("save", 3)
    cluster.lose(nodes[0])
    for job in jobs.values():
        job.kill()
    for (run, job), step in zip(jobs.items(), (2, 3), strict=True):
        resumed = Training(cluster, nodes[1:], run).do("restore")
        assert (resumed.step, resumed.launch) == (step, job.launch)


def listening(node):
    return [tuple(each.laddr) for each in psutil.Process(node.pid).net_connections("tcp") if each.status == "LISTEN"]


def test_a_daemon_listens_only_for_a_job_that_holds_and_answers_only_its_daemons_within_the_budget(store):
    with Cluster(store, namespaces=False) as cluster, contextlib.ExitStack() as stack:
        job = Training(cluster, nodes := cluster.add(2, budget="32MiB"))
        job.do("save", 1, commit=True)
        assert not listening(nodes[0])
        job.do("save", 2)
        (where,), (held,) = listening(nodes[0]), nodes[0].status().holds
        paths = Path(store, "run", keys.HOLDS).glob("*/node-*")
        cards = [unseal(path.read_bytes(), _Entry, "").card for path in paths]
        (card,) = (card for card in cards if (card.address, card.port) == where)

        def caller(trusted_by):
            identity, launch = Identity(), keys.launch_of(held.id)
            if trusted_by:
                own = Card("test", "127.0.0.1", 1, identity.certificate)
                (path := Path(store, keys.card_key(trusted_by, launch, 9, own.id))).parent.mkdir(0o755, True, True)
                path.write_bytes(seal(_Entry(own, [])))
            return stack.enter_context(contextlib.closing(Peer(identity, card, "run", PATIENCE)))

        for stranger in caller(None), caller("another-run"):
            with pytest.raises(DaemonError, match="does not serve this run"):
                stranger.get(f"inventory/{held.id}", 1 << 20)
        trusted, later = caller("run"), keys.snapshot_id(keys.launch_of(held.id), 1000)
        assert trusted.get(f"inventory/{held.id}", 1 << 20)
        for name, data in [
            *((f"{kind}/{id}", b"\xc1 nonsense") for kind in ("parts", "offer", "record") for id in (held.id, later)),
            *((f"{kind}/{later}", bytes(33 << 20)) for kind in ("parts", "offer", "failure")),
            (f"parts/{later}", msgspec.msgpack.encode({"parts": {1: b"{}"}, "shared": {}})),
            (f"shard/{held.id}/{'0' * 32}", bytes(33 << 20)),
            ("../../etc", b""),
        ]:
            with pytest.raises(CkptdError, match=r"says: (?!the daemon met an unexpected)"):
                trusted.put(name, data)
        status = nodes[0].status()
        assert status.slot_bytes <= 32 << 20 and [hold.id for hold in status.holds] == [held.id]
        job.do("save", 3)
        job.kill()
        assert Training(cluster, nodes[::-1]).do("restore").step == 3
