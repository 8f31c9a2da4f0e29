"""A client's saves, and what carries over from one to the next: names, the plan, and warm slots."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch

from ckptd.errors import CkptdError, UnsupportedError
from ckptd.format import limits
from ckptd.format.metadata import Part
from ckptd.format.shard import Array
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.commit import Header
from ckptd.system.units import format_size
from ckptd_client.job.link import Link
from ckptd_client.job.saves import Save
from ckptd_client.runtime import _torch, devices, loans
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.runtime.tensors import Footprint
from ckptd_client.save.capture import AlreadyFailed, Capture, DaemonStopping
from ckptd_client.save.deferral import Notes, cannot_wait
from ckptd_client.save.gate import StepHooks
from ckptd_client.save.health import health_of
from ckptd_client.save.plan import Plan
from ckptd_client.save.pretrained import Publishing
from ckptd_client.save.schedule import Schedule
from ckptd_client.save.walk.leaves import FROZEN, OPTIMIZER, TRAINABLE, VALUE, Leaf
from ckptd_client.save.walk.walker import Walked, Walker

Amend = Callable[[Walked], None]
"""Gives an import what this process cannot: the training's RNG streams, and its model's files."""


class Saver:
    def __init__(self, link: Link, world_size: int, overlap: str, *, solo: bool, compress: bool) -> None:
        self._link, self._overlap, self._compress = link, overlap, compress
        self._walker = Walker(range(world_size), solo=solo and world_size > 1, defer=overlap != "none")
        self._publishing = Publishing(defer=overlap != "none")
        self._plan: Plan | None = None
        self._schedule: Schedule | None = None
        self._capture: Capture | None = None
        self._warming = threading.Event()
        self._holds = False
        self._restore_bytes = 0
        self._hooks = StepHooks(self._hold_up, before_closure=overlap == "all")
        self._notes = Notes()

    @collection_paused()
    def save(self, state: Mapping[str, Any], save: Save, header: Header, amend: Amend | None) -> None:
        self._warming.clear()
        self.finish_copy()
        walked = self._walk(state)
        if amend:
            amend(walked)
        while True:
            attachment = self._link.connected(beginning=save)
            plan = self._plan_for(walked)
            contents = pb.Contents(
                part=self._describe(walked, plan, save.step),
                shards=plan.shards,
                header=msgspec.json.encode(header),
                restore_bytes=self._restore_bytes,
            )
            capture = Capture(self._link, save, walked, self._schedule_for(plan, walked), contents)
            try:
                capture.run()
            except AlreadyFailed:
                attachment.call("Abort", save=save.count, reason="the save had already failed")
                self._link.wait_for(save, save.done)
                return
            except DaemonStopping:
                self._link.withdraw(save)
                continue
            self._capture = capture
            capture.start()
            if save.hold and not self._holds:  # the next one cannot have this one's slots
                self._holds = True
                self._warm(plan.sizes * 2, walked.devices)
            elif capture.streamed:  # so that the next save finds a slot for every shard
                self._warm(plan.sizes, walked.devices)
            if self._link.rank == 0:
                self._notes.tell(walked.deferrable.kept, capture.undeferred_bytes)
            return

    def finish_copy(self) -> None:
        while capture := self._capture:
            capture.finish_copy()
            if self._capture is capture:  # a signal handler may have saved meanwhile
                self._capture = None
        loans.settle_own()

    def warm(self, state: Mapping[str, Any], footprint: Footprint | None) -> None:
        """Have slots ready for the first save: fresh pages cost many times more to copy into than warm ones."""
        try:
            array_bytes, among = footprint or self._expect(state)
        except CkptdError:  # lazy modules, say, which will have values by the first save
            return
        arrays = [Array.holding(nbytes, self._link.attachment.largest_shard) for nbytes in array_bytes]
        self._warm([array.slot_bytes(shard) for array in arrays for shard in range(array.shards)], among)

    def _warm(self, sizes: list[int], among: set[torch.device]) -> None:
        self._warming.clear()
        self._warming = warming = threading.Event()
        warming.set()
        attachment, gpu = self._link.attachment, devices.first_gpu(among)
        attachment.place_near(gpu)

        def work() -> None:
            with contextlib.suppress(CkptdError):
                while warming.is_set():
                    response = attachment.call("Warm", sizes=sizes)
                    for slot in response.slots:
                        if warming.is_set():
                            attachment.map(slot, gpu)
                    if not response.more:
                        return

        self._link.courier.submit(work)

    def close(self) -> None:
        self._warming.clear()
        self.finish_copy()
        self._hooks.remove()

    def _walk(self, state: Mapping[str, Any]) -> Walked:
        return self._walker.walk(state, None if self._link.rank else functools.partial(self._publishing.add, state))

    def _expect(self, state: Mapping[str, Any]) -> Footprint:
        walked = self._walk(state)
        walked.leaves += _expected_state(walked)
        plan = self._plan_for(walked)
        return Footprint([array.nbytes for array in plan.arrays.values()], walked.devices)

    def _plan_for(self, walked: Walked) -> Plan:
        leaves = walked.leaves
        plan, largest, drifted = self._plan, self._link.attachment.largest_shard, self._link.saves.drifted
        if not plan or (plan.leaves, plan.largest_shard, plan.drifted) != (leaves, largest, drifted):
            health = health_of(leaves, walked.tensors, walked.state_dicts)
            plan = self._plan = Plan(leaves, health, self._link.rank, largest, drifted, compress=self._compress)
            anew = (each for leaf, each in zip(leaves, walked.tensors, strict=False) if leaf.purpose >= VALUE)
            self._restore_bytes = sum(each.nbytes for each in anew if each.is_cpu)
        return plan

    def _schedule_for(self, plan: Plan, walked: Walked) -> Schedule:
        deferred = self._defer(walked)
        if not self._schedule or self._schedule.plan is not plan or self._schedule.deferred != deferred:
            self._schedule = Schedule(plan, deferred)
        return self._schedule

    def _describe(self, walked: Walked, plan: Plan, step: int) -> bytes:
        table, rng = msgspec.Raw(plan.table), msgspec.Raw(walked.rng)
        part = msgspec.json.encode(Part(self._link.rank, step, plan.arrays, table, walked.items, rng, plan.groups))
        if len(part) > limits.METADATA_BYTES:
            largest = max(walked.items, key=lambda name: len(walked.items[name].value))
            raise UnsupportedError(
                f"the state's values and names take {format_size(len(part))}, most of it in {largest}, and the limit "
                f"is {format_size(limits.METADATA_BYTES)}; keep large data in tensors or NumPy arrays"
            )
        return part

    def _defer(self, walked: Walked) -> set[int]:
        deferred = walked.deferrable.leaves
        for optimizer in walked.deferrable.gated:
            # Another library's step may write to addresses that it has kept, and a compiled one must not meet a loan.
            if not _torch.is_stock(optimizer) or walked.deferrable.borrowed:
                self._hooks.add(optimizer)
        if self._overlap == "all" and walked.optimizers and not any(map(cannot_wait, walked.optimizers)):
            frozen = {index for index, leaf in enumerate(walked.leaves) if leaf.purpose == FROZEN}
            still = (index for index in frozen | walked.stepped if not walked.leaves[index].drifts)
            deferred = deferred | {i for i in still if _torch.version(walked.tensors[i]) is not None}
            for optimizer in walked.optimizers:
                self._hooks.add(optimizer)
        return deferred

    def _hold_up(self) -> None:
        if capture := self._capture:
            capture.hold_up()
        self.finish_copy()


def _expected_state(walked: Walked) -> list[Leaf]:
    """Stand-ins for the state that optimizers will have once they have taken a step."""
    moments = [2 if "betas" in each.defaults else bool(each.defaults.get("momentum")) for each in walked.optimizers]
    if any(leaf.purpose == OPTIMIZER for leaf in walked.leaves):
        return []
    return [
        msgspec.structs.replace(leaf, name=f"#{moment}/{leaf.name}", purpose=OPTIMIZER)
        for moment in range(max(moments, default=0))
        for leaf in (walked.leaves[index] for index in sorted(walked.stepped))
        if leaf.purpose == TRAINABLE
    ]
