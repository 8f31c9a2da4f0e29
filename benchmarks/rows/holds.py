"""Holds on several nodes: what they cost at every step, and what a lost node costs with them and without.

GPT-2 and its AdamW state are sharded over the nodes. A step is a pause and then a real optimizer step. The pause stands
for the forward and backward passes on a GPU, and is half as long again as the link needs for a node's share.
"""

import contextlib
import math
import os
import shutil
import statistics
import threading
import time
from concurrent import futures
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import models, peers, tls
from benchmarks.cluster import LINK, LINKS, Cluster, open_cluster
from benchmarks.contender import Contender, Finish, barrier
from benchmarks.jobs import Job, local
from benchmarks.limits import Memory
from benchmarks.measure import WEIGHTS, Settings, daemon_cpu, describe, finishing, now, record, settle, slowest, timed
from benchmarks.ours import RUN, Daemon
from benchmarks.rows import s3
from benchmarks.table import Table
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd_client import Client
from tests.support.network import Host

_BETWEEN_FAILURES = 180e3
"""In milliseconds."""
_MOST_SLOW_ROUNDS = 3
"""For whatever moves the whole state over the store's link."""
_STEP, _LOST, _SAFE = "a step (ms)", "lost per save (ms)", "safe after (ms)"
_COPY, _FREE, _CPU = "copy, of the link (%)", "copy, no cap (MB/s)", "CPU (s per GB held)"
_RESTART, _FETCH, _READ = "restart (ms)", "restore, of the link (%)", "sent by the store, of the state (%)"
_CALL = "of that, restore (ms)"
_INTERVAL, _IN_ALL = "best interval (s)", "lost in all (%)"
_TLS = "TLS and a hash alone"


class Holds(Contender):
    name = "ckptd"

    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        self.client = Client(RUN, store=s3.STORE, keep_last=2)

    def save(self, step: int) -> Finish:
        return self.client.save(self.job.items(), step=step, commit=False).wait

    def load(self, step: int) -> None:
        restored = self.client.restore(self.job.items())
        if restored is None or restored.step != step:
            raise RuntimeError(f"ckptd was to resume step {step}, but returned {restored}")


class FlashToMemory(peers.FlashCheckpoint):
    """It keeps no copy on another node, so this is less than a hold."""

    name = "DLRover, to memory"

    def __init__(self, root: Path, job: Job) -> None:
        os.environ |= {"GROUP_WORLD_SIZE": str(dist.get_world_size()), "GROUP_RANK": str(dist.get_rank())}
        super().__init__(root, job)

    def save(self, step: int) -> Finish:
        from dlrover.trainer.torch.flash_checkpoint.checkpointer import StorageType

        shards = {name: local(tensor) for name, tensor in self.job.tensors().items()}
        self.checkpointer.save_checkpoint(step, shards, storage_type=StorageType.MEMORY)
        if self.checkpointer._engine._cached_step != step:
            raise RuntimeError(f"DLRover skipped step {step}")
        return lambda: None


class DcpOnS3(s3.Connector, peers.DcpStager):
    name = "DCP, reused stager, s3torchconnector"


def holds(settings: Settings) -> Table:
    """a hold at every step on 2 nodes, beside DLRover; the copy to the partner; a restart after losing a node"""
    if not shutil.which("minio"):
        return Table(f"Holds on 2 nodes: {s3.NO_MINIO}")
    with open_cluster(settings, 2) as cluster:
        table = _hold_and_lose_nodes(cluster, settings)
        if peers.OPTIONAL:
            table.merge(cluster.launch(_save_to_memory, settings))
            table.beats(_LOST, [FlashToMemory.name], 2)
    return table


def failures(settings: Settings) -> Table:
    """training time lost in all on 4 nodes that lose one every 3 minutes, beside DCP at its best interval"""
    if not shutil.which("minio"):
        return Table(f"Failures on 4 nodes: {s3.NO_MINIO}")
    with open_cluster(settings, 4) as cluster:
        table = _hold_and_lose_nodes(cluster, settings)
        saves, step = cluster.launch(_save_to_store, settings)
        table.merge(saves)
        for _ in range(min(settings.rounds, _MOST_SLOW_ROUNDS)):
            table.merge(cluster.launch(_restart, settings, DcpOnS3, step))
    return _add_up(table)


def _add_up(table: Table) -> Table:
    for who in Holds.name, DcpOnS3.name:
        step, lost, safe, restart = (table.median(who, metric) for metric in (_STEP, _LOST, _SAFE, _RESTART))
        interval = max(math.sqrt(2 * max(lost, 0) * _BETWEEN_FAILURES), safe, step)  # Young's, if it can keep up
        # On average, a failure comes half an interval after the newest save became safe.
        table.add(who, _INTERVAL, interval / 1000)
        table.add(who, _IN_ALL, 100 * (max(lost, 0) / interval + (interval / 2 + safe + restart) / _BETWEEN_FAILURES))
    table.beats(_IN_ALL, [DcpOnS3.name], 5)
    return table


def _hold_and_lose_nodes(cluster: Cluster, settings: Settings) -> Table:
    table, step = cluster.launch(_hold, settings, crash=True)
    for earlier in range(min(settings.rounds, _MOST_SLOW_ROUNDS)):
        table.merge(cluster.launch(_restart, settings, Holds, step + earlier, crash=True))
    cluster.kill_daemons()
    for metric in _COPY, _FETCH:
        table.at_least(metric.removesuffix(" (%)"), table.median(Holds.name, metric), 90, "%")
    table.at_most(_READ.removesuffix(" (%)"), table.median(Holds.name, _READ), 1, "%")
    return table


# In each rank


def _sharded_gpt2(settings: Settings, *, filled: bool = True) -> Job:
    with torch.device("meta"):
        model = models.GPT2(settings.quick)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return Job(model.to_empty(device="cpu"), filled=filled)


def _link_time(job: Job) -> float:
    """The milliseconds that a node's share takes at the link's full rate."""
    return job.bytes / dist.get_world_size() * 8 / LINK * 1000


def _train(table: Table, contender: Contender, steps: range, *, every_step: bool) -> None:
    """Save at every step, or else as soon as the last save is safe."""
    job, pause = contender.job, max(1.5 * _link_time(contender.job) / 1000, 0.1)
    for parameter in job.trainable.values():
        parameter.grad = torch.ones_like(parameter)
    usual = statistics.median(slowest(timed(job.optimizer.step)) for _ in range(7))
    beside = dist.new_group()  # DCP's thread uses the default one meanwhile
    with futures.ThreadPoolExecutor(len(steps)) as pool:
        saves = []
        for step in steps:
            barrier()
            start = now()
            safe = finishing(pool, contender.save(step))
            lost = now() - start
            while True:
                time.sleep(pause)
                lost += timed(job.optimizer.step) - usual
                if every_step or _all_say(safe.done(), beside):
                    break
            saves.append((start, safe, lost))
    for start, safe, lost in saves[1:]:
        record(table, contender.name, _STEP, pause * 1000 + usual)
        record(table, contender.name, _LOST, slowest(lost))
        record(table, contender.name, _SAFE, slowest(safe.result() - start))
    job.optimizer.zero_grad()


def _all_say(yes: bool, group: dist.ProcessGroup) -> bool:
    """So that all ranks take the same steps."""
    dist.all_reduce(answer := torch.tensor(int(yes)), dist.ReduceOp.MIN, group)
    return bool(answer)


def _hold(cluster: Cluster, settings: Settings) -> tuple[Table, int]:
    job, node = _sharded_gpt2(settings), cluster.nodes[dist.get_rank()]
    table = Table(describe(f"GPT-2 sharded over {len(cluster.nodes)} nodes with {LINKS}", job))
    contender, steps = Holds(settings.root, job), range(settings.rounds + 3)
    contender.process = Daemon(s3.STORE, settings.root / "node").find()
    for step in steps[:2]:  # Each of the sets of slots that holds take in turn is touched once.
        job.change()
        contender.save(step)()
    _train(table, contender, steps[2:], every_step=True)
    weights = Memory(sum(local(each).nbytes for each in job.trainable.values()))
    for _ in range(settings.rounds):
        barrier()
        record(table, WEIGHTS, _LOST, slowest(timed(weights.copy)))
    step, share = steps[-1], job.bytes / len(cluster.nodes)
    for cap in None, LINK:
        node.limit(cap)
        for _ in range(min(settings.rounds, _MOST_SLOW_ROUNDS)):
            cpu, copy = daemon_cpu(contender), slowest(_time_copy(contender, node, step := step + 1))
            cpu = slowest(daemon_cpu(contender) - cpu)
            bare, bare_cpu = map(slowest, tls.time_exchange(cluster, int(share)))
            for who, elapsed, used in (Holds.name, copy, cpu), (_TLS, bare, bare_cpu):
                if cap:
                    record(table, who, _COPY, 100 * _link_time(job) / elapsed)
                else:
                    record(table, who, _FREE, share / 1000 / elapsed)
                    record(table, who, _CPU, used / share * 1e6)
    _lose_last_node(settings, job)
    return table, step


def _time_copy(contender: Contender, node: Host, step: int) -> float:
    """From when the node begins to send a hold until that is whole."""
    contender.job.change()
    barrier()
    before = node.traffic()[1]
    with futures.ThreadPoolExecutor(1) as pool:
        held, start = finishing(pool, contender.save(step)), now()
        while node.traffic()[1] < before + (64 << 10) and not held.done():
            start = now()
            time.sleep(0.002)
        return held.result() - start


def _save_to_memory(cluster: Cluster, settings: Settings) -> Table:
    with contextlib.closing(FlashToMemory(settings.root, _sharded_gpt2(settings))) as contender:
        _train(table := Table(""), contender, settings.steps, every_step=True)
    return table


def _save_to_store(cluster: Cluster, settings: Settings) -> tuple[Table, int]:
    steps = settings.steps[:_MOST_SLOW_ROUNDS]
    with contextlib.closing(DcpOnS3(settings.root, job := _sharded_gpt2(settings))) as contender:
        _train(table := Table(""), contender, steps, every_step=False)
        contender.save(steps.stop)()
    _expected(settings).write_text(_digest(job))
    return table, steps.stop


def _restart(cluster: Cluster, settings: Settings, kind: type[Contender], step: int) -> Table:
    """From the opening of the checkpointer, with the start of the new node's daemon, to a state that is whole."""
    job, table = _sharded_gpt2(settings, filled=False), Table("")
    settle()
    with futures.ThreadPoolExecutor(1) as pool:
        # The new node's daemon may begin to fetch before the call, and that time counts too.
        flowing = pool.submit(_first_bytes, cluster.nodes[-1], called := threading.Event())
        sent, start = cluster.store.traffic()[1], now()
        try:
            contender = kind(settings.root, job)
        finally:
            called.set()
        began = flowing.result()
    call = slowest(timed(contender.load, step))
    restore = slowest(now() - began)
    job.bytes = sum(each.nbytes for each in job.tensors().values())  # now with the optimizer's state
    record(table, kind.name, _RESTART, slowest(now() - start))
    record(table, kind.name, _CALL, call)
    record(table, kind.name, _READ, 100 * (cluster.store.traffic()[1] - sent) / job.bytes)
    if _digest(job) != _expected(settings).read_text():
        raise RuntimeError(f"rank {dist.get_rank()} of {kind.name} did not resume with what it had saved")
    if kind is Holds:
        record(table, kind.name, _FETCH, 100 * _link_time(job) / restore)
        _await_commit(step)
        job.change()
        contender.save(step + 1)()
        _lose_last_node(settings, job)
    return table


def _first_bytes(node: Host, called: threading.Event) -> float:
    """The last moment before the call at which a node had received no more than metadata."""
    before, quiet = node.traffic()[0], now()
    while True:
        last, looked = called.wait(0.01), now()
        if node.traffic()[0] > before + (2 << 20):
            return quiet
        if last:
            return looked
        quiet = looked


def _await_commit(step: int) -> None:
    """The trainers' death began it. Failures are minutes apart, so it ends before the next."""
    repository, deadline = Repository(open_store(s3.STORE)), time.monotonic() + 120
    while step not in [snapshot.step for snapshot in repository.history(RUN).snapshots]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the hold of step {step} was never committed")
        time.sleep(0.5)


def _lose_last_node(settings: Settings, job: Job) -> None:
    """Its daemon, that is. All the ranks die as soon as they return."""
    _expected(settings).write_text(_digest(job))
    barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        Daemon(s3.STORE, settings.root / "node").find().kill()


def _expected(settings: Settings) -> Path:
    return settings.root / f"digest-{dist.get_rank()}"


def _digest(job: Job) -> str:
    """Of this rank's shards, since gathering them would take the links as long as a restart."""
    digest = xxhash.xxh3_128()
    for tensor in job.tensors().values():
        digest.update(local(tensor).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
