"""All of a daemon's holds, by run and launch."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptd.daemon.holds import finding
from ckptd.daemon.holds.budget import Budget
from ckptd.daemon.holds.holding import Holding, Inventory, Stored, Terms
from ckptd.daemon.holds.nodes import Listener, Nodes
from ckptd.daemon.holds.room import Room
from ckptd.daemon.holds.shelf import LEAD, Shelf
from ckptd.daemon.holds.tending import Tender
from ckptd.daemon.resources import Resources, log_event
from ckptd.errors import CkptdError, UsageError
from ckptd.format import keys, limits
from ckptd.format.metadata import Commit, Metrics, unseal
from ckptd.ipc import daemon_pb2 as pb
from ckptd.system.threads import Errand


class Options(NamedTuple):
    scratch: str | None = None
    interface: str | None = None
    port: int = 0

    @classmethod
    def of(cls, scratch: str | None, interface: str | None, port: str | None) -> "Options":
        if port and not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
            raise UsageError(f"{port!r:.100} is not a port: give a number up to 65535")
        return cls(scratch and os.path.expanduser(scratch), interface, int(port or 0))


class Keeper:
    """The methods are called with the lock held, except those that say otherwise."""

    def __init__(self, resources: Resources, options: Options, moved_on: Callable[[str], None]) -> None:
        self._resources, self._moved_on = resources, moved_on
        self._room = Room(resources, options.scratch)
        self._listener = Listener(options.interface, options.port)
        self._tenders: dict[tuple[str, str], Tender] = {}
        self._runs: dict[str, tuple[Nodes, Shelf]] = {}
        self.budget = Budget(resources, self._room, lambda: [tender.holding for tender in self._tenders.values()])

    @property
    def at_work(self) -> bool:
        return any(tender.at_work for tender in self._tenders.values())

    @property
    def failed(self) -> bool:
        """Whether some launch's last hold could not be committed."""
        return any(tender.owes for tender in self._tenders.values())

    def progress(self, run: str | None = None) -> int:
        return sum(tender.holding.progress for (of, _), tender in self._tenders.items() if run in (None, of))

    def find(self, run: str, launch: str) -> Holding | None:
        return tender.holding if (tender := self.tender_of(run, launch)) else None

    def tender_of(self, run: str, launch: str) -> Tender | None:
        return self._tenders.get((run, launch))

    def tender(self, run: str, launch: str, terms: Terms) -> Tender:
        """For a launch that has clients here."""
        if (run, launch) not in self._tenders:
            if run not in self._runs:
                shelf = Shelf(self._resources, self.budget, functools.partial(self.find, run))
                self._runs[run] = Nodes(self._resources.repository, run, self._listener, shelf), shelf
            holding = Holding(self._resources, self._room, run, launch, terms)
            holding.open, holding.on_sealed = True, lambda sealed: self._outdo(run, sealed.launch)
            moved_on, over = functools.partial(self._moved_on, run), functools.partial(self._forget, run, launch)
            self._tenders[run, launch] = Tender(holding, self._runs[run][0], moved_on, over)
            self._tenders[run, launch].start()
        return self._tenders[run, launch]

    def committed(self, run: str, commit: Commit) -> None:
        if holding := self.find(run, keys.launch_of(commit.id)):
            holding.note_commit(commit)
        if not commit.nan:
            self._outdo(run, keys.launch_of(commit.id))

    def make_way(self, run: str, *, opened: bool = True) -> None:
        """A job of several nodes has `opened` the run, or some job is about to, and may fetch a hold from here."""
        for (of, launch), tender in self._tenders.items():
            if of == run and not tender.holding.open and (opened or launch in tender.nodes.own):
                tender.holding.yield_for(LEAD if opened else 2 * LEAD)

    def report(self, run: str, id: str, metrics: Metrics) -> bool:
        """Keep late metrics with a hold, for if it is committed. False if there is no such hold."""
        holding, count = self.find(run, keys.launch_of(id)), keys.order(id)[2]
        if hold := holding.holds.get(count) if holding and count != holding.committed else None:
            hold.reported |= metrics
        return bool(hold)

    def end_all(self) -> None:
        for tender in self._tenders.values():
            if not tender.holding.ending:
                tender.holding.ending = True
                tender.holding.moved()

    @property
    def scratch_bytes(self) -> int:
        return self._room.scratch_bytes

    def status(self) -> list[pb.HoldStatus]:
        return [
            pb.HoldStatus(
                run=holding.run,
                id=hold.record.commit.id,
                step=hold.record.commit.step,
                age_seconds=time.monotonic() - hold.began,
                ranks=sorted(hold.own),
                copies=sorted(hold.parts.keys() - hold.own),
                memory_bytes=sum(shard.slot.size for shard in hold.shards.values() if shard.slot),
                scratch_bytes=sum(shard.nbytes for shard in hold.shards.values() if not shard.slot),
                committed=hold.count == holding.committed and not tender.at_work,
            )
            for tender in self._tenders.values()
            if (hold := (holding := tender.holding).newest) and hold.record and not holding.fenced
        ]

    # Without the lock

    def open_to_others(self, run: str) -> None:
        """A job of several nodes is about to restore, and a job of one may have left a hold here."""
        for (of, launch), tender in self._tenders.copy().items():
            if of == run and (hold := tender.holding.newest) and not tender.holding.fenced:
                tender.nodes.announce(launch, sorted(hold.own))

    def survey(self, run: str, asker: Tender | None, launches: Iterable[str]) -> list[pb.Offer]:
        """What is held here, and by the nodes that have left cards for `launches`. Those take an `asker`."""
        remote, offers, repository = set(launches), [], self._resources.repository
        with self._resources.lock:
            here = {launch: each.holding.inventory() for (of, launch), each in self._tenders.items() if of == run}
        for launch in sorted(remote | here.keys(), key=keys.order, reverse=True):
            mine, inventory = asker and asker.nodes.own.get(launch), here.get(launch, Inventory())
            others = [node for node in asker.nodes.of(launch) if node != mine] if asker and launch in remote else []
            answers, silent = finding.ask(launch, inventory, others, asker) if asker else ({"": inventory}, [])
            offer = finding.offer_of(run, launch, answers, silent)
            if keys.snapshot_id(launch, 0) in offer.passed:
                ends = repository.ends(run, launch)
                if ends and repository.is_committed(run, keys.snapshot_id(launch, max(ends))):
                    continue
            if offer.commit and mine:
                ranks = inventory.ranks.get(keys.order(finding.id_of(offer))[2])
                offer.holders.extend([pb.Holder(card=mine.key, ranks=ranks)] if ranks else [])
            offers.append(offer)
            if offer.commit and launch in remote:
                remote.clear()  # the nodes of earlier launches may be long gone, and each would be waited for
        return offers

    def adopt(self) -> None:
        """Take over what an earlier daemon has left in scratch. Its end is a launch's end too."""
        if not (scratch := self._room.scratch):
            return
        found, used = scratch.walk(""), set[str]()
        for file in (file for file in found if file.endswith(".json")):
            try:
                stored = unseal(scratch.read(file, 2 * limits.DOCUMENT_BYTES) or b"", Stored, f"{scratch.url}/{file}")
                with self._resources.lock:
                    self._restore(keys.check_run(file.partition("/")[0]), file, stored)
                used |= {file, *stored.files.values()}
            except CkptdError as error:
                log_event("scratch_unread", logging.WARNING, reason=str(error))
        scratch.delete(found.keys() - used)
        for run in scratch.children(""):
            scratch.drop_empty(run)

    def close(self) -> None:
        """Take back the cards, so that no restart waits for this daemon, and the files that are of no more use."""

        def clear_up() -> None:
            for (_, launch), tender in self._tenders.copy().items():
                with self._resources.lock:
                    holding = tender.holding
                    holding.drop(hold for hold in holding.holds.values() if hold.count == holding.committed)
                if not holding.newest:
                    tender.nodes.retire(launch)
            with contextlib.suppress(RuntimeError):
                self._room.workers.shutdown()

        if self._tenders or self._room.scratch:
            with contextlib.suppress(Exception):  # nothing may keep the daemon from ending
                Errand(clear_up).result(5)

    def _restore(self, run: str, file: str, stored: Stored) -> None:
        holding = self.tender(run, keys.launch_of(stored.record.commit.id), stored.terms).holding
        holding.open, holding.ending = False, True
        hold = holding.hold(stored.record.count)
        holding.add_parts(hold, stored.bundle, own=False)
        hold.own, hold.record, hold.file = set(stored.own), stored.record, file
        for name in (hold.expected.keys() - hold.shards.keys()) & stored.files.keys():
            hold.expected[name].file = stored.files[name]
            holding.add_shard(hold, name, hold.expected[name])

    def _outdo(self, run: str, launch: str) -> None:
        for (of, other), tender in self._tenders.items():
            if of == run and keys.order(other) < keys.order(launch) and not (holding := tender.holding).outdone:
                holding.outdone = True
                needed = holding.in_flight | {holding.wanted}
                holding.drop(
                    hold for hold in holding.holds.values() if not (hold.record or holding.open or hold.count in needed)
                )

    def _forget(self, run: str, launch: str) -> None:
        del self._tenders[run, launch]
        if all(of != run for of, _ in self._tenders):
            nodes, shelf = self._runs.pop(run)
            shelf.close()
            self._room.workers.submit(nodes.close)
        self._moved_on(run)
