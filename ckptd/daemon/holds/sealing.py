"""Seeing one hold through to its outcome, without the store.

Each node copies its parts to its partner, and then offers their metadata to rank 0's daemon. That checks them as it
would for a commit, and gives the record to its own partner before anyone else, so the record too survives any one node.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from ckptd.daemon.holds.holding import Bundle, Hold, Holding, Record, decode
from ckptd.daemon.holds.nodes import Node, Nodes, holders, partners
from ckptd.daemon.members import Members
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.resources import explain
from ckptd.daemon.saving.committer import NodeSave
from ckptd.errors import CkptdError, DaemonError, SaveError, name_ranks, some
from ckptd.format import keys, limits
from ckptd.format.metadata import parse
from ckptd.repository.commit import Header, StoredSaves
from ckptd.repository.parts import Fetch, Parts, Read
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.system.threads import run_each

_ALIKE = "Every rank must call save, with the same value of commit"
MIXED = "the ranks disagree on whether to commit it. Every rank must call save with the same value of commit"
_STREAMS = 4
_LOOK = 0.25
"""Seconds between looks at the clock."""
_GATHERING = 30.0
"""Seconds for which a node waits for rank 0's daemon to gather the cards, before it looks who is missing."""


class Here(NamedTuple):
    """What the launch knows of this node."""

    changed: threading.Condition
    members: Members
    policy: Callable[[], Policy]


class Sealer:
    def __init__(self, holding: Holding, nodes: Nodes) -> None:
        self._holding, self._nodes = holding, nodes
        self.stored = StoredSaves(holding.resources.repository, holding.run, holding.launch)
        self._job: list[Node] = []
        """All its nodes, once they are known. Rank 0's is the first."""
        self._offered: dict[str, bytes] = {}
        """The shared documents of the last hold, which rank 0's daemon need not be sent again."""
        self._checked: dict[str, bytes] = {}
        """There, those of the last that it sealed. They outlast a failure, which another node may not have shared."""
        self._awaiting = ""

    def resolve(self, save: NodeSave, here: Here) -> Record:
        """Wait for a hold's record, and make it if rank 0's part is here."""
        holding, changed, members, policy = self._holding, here.changed, here.members, here.policy()
        patience = members.hold_patience
        seen, moved = -1, time.monotonic()

        def wait(on: threading.Condition, *, only_other_nodes: bool) -> bool:
            nonlocal seen, moved
            if seen != (seen := holding.progress + save.progress):
                moved = time.monotonic()
            on.wait(_LOOK)
            return time.monotonic() < moved + patience(only_other_nodes) or seen != holding.progress + save.progress

        try:
            with changed:
                # After a daemon's restart, some of its ranks may have yet to reconnect.
                while (awaited := save.unfinished() | members.expected(save.count, save.writers)) or (
                    len(save.writers) < members.parts_here
                ):
                    holding.hold(save.count)
                    if not wait(changed, only_other_nodes=False):
                        who = name_ranks(awaited) if awaited else "a rank of this node"
                        raise SaveError(
                            f"nothing happened for {patience(False):g} s: no part came from {who}. {_ALIKE}"
                        )
                hold = holding.hold(save.count)
            if len(save.writers) == holding.terms.parts:
                hold.offers = hold.bundle
                holding.accept(record := self._seal(hold, save, policy))
                return record
            # On another thread, since a call to a node that is cut off outlasts the patience of a restart.
            threading.Thread(target=self._share, args=(hold, save, policy), name="ckptd-copy", daemon=True).start()
            with changed:
                while not hold.record:
                    if reason := hold.failure or holding.fenced:
                        raise SaveError(reason)
                    if not (wait(holding.changed, only_other_nodes=True) or hold.record):
                        raise SaveError(f"nothing happened for {patience(True):g} s: {self._stalled(hold)}")
                return hold.record
        except Exception as error:
            self._give_up(save, explain(error), here)
            raise

    def ask_verdict(self, hold: Hold) -> None:
        """Learn from rank 0's daemon what became of a hold that was offered, if that is decided within a second."""
        try:
            if data := self._peer(self._job[0]).get(f"verdict/{self._holding.id(hold.count)}", limits.DOCUMENT_BYTES):
                self._holding.accept(decode(data, Record))
        except SaveError as error:
            with self._holding.changed:
                self._holding.fail(hold.count, str(error), certain=True)

    def check_partner(self, hold: Hold) -> None:
        """While a hold waits: nobody else may notice that this node's partner has died since it took its copies."""
        if hold.bundle.copies and self._awaiting != "copy":
            try:
                self._peer(self.partner()).get(f"inventory/{self._holding.id(hold.count)}", limits.DOCUMENT_BYTES)
            except DaemonError as error:
                with self._holding.changed:
                    self._holding.fail(hold.count, str(error))

    @property
    def has_met(self) -> bool:
        """Whether this daemon has a partner."""
        return self._nodes.own.get(self._holding.launch) in self._job

    def neighbours(self, rank: int) -> set[int]:
        """The ranks of the two nodes that have a part, or all if this daemon has not met the job."""
        ranks = {each for node in holders(self._job, rank) for each in node.ranks}
        return ranks or set(range(self._holding.terms.parts))

    @property
    def leads(self) -> bool:
        return bool(self._job) and self._job[0] == self._nodes.own.get(self._holding.launch)

    def _share(self, hold: Hold, save: NodeSave, policy: Policy) -> None:
        holding = self._holding
        try:
            self._with_retry(hold, lambda: self._copy(hold))
            if 0 in hold.own:
                self._lead(hold, save, policy)
            else:
                self._with_retry(hold, lambda: self._offer(hold))
                while not (hold.record or hold.failure):
                    self.ask_verdict(hold)
        except Exception as error:
            with holding.changed:
                holding.fail(hold.count, explain(error))

    def _with_retry(self, hold: Hold, work: Callable[[], None]) -> None:
        """A daemon that does not answer may have been started anew, with another card."""
        self._job = before = self._job or self._meet(hold)
        try:
            work()
        except DaemonError:
            if hold.failure or (job := self._meet(hold)) == before:
                raise
            self._job, self._offered = job, {}
            work()

    def _meet(self, hold: Hold) -> list[Node]:
        holding, began = self._holding, time.monotonic()
        own = self._nodes.announce(holding.launch, sorted(hold.own))
        leads, patience = 0 in own.ranks, min(holding.terms.timeout / 4, _GATHERING)
        if not (leads or self._job):
            self._awaiting = "rank 0's daemon has not gathered the cards of the job's nodes"
        while not hold.failure:
            if leads or time.monotonic() > began + patience or self._nodes.read_all(holding.launch):
                job = self._nodes.of(holding.launch)
                lacking = set(range(holding.terms.parts)).difference(*(node.ranks for node in job))
                if own in job and not lacking:
                    if leads:
                        self._nodes.publish_all(holding.launch, job)
                    return job
                self._awaiting = f"the daemon of {name_ranks(lacking or own.ranks)} has left no card in the store"
            time.sleep(min(max((time.monotonic() - began) / 10, holding.terms.parts * 0.002), 1))
        raise SaveError(hold.failure)

    def _copy(self, hold: Hold) -> None:
        holding, peer, id = self._holding, self._peer(self.partner()), self._holding.id(hold.count)
        self._awaiting = "copy"
        with holding.changed:
            bundle = _own(hold)
        peer.put(f"parts/{id}", msgspec.msgpack.encode(bundle))
        lacking = decode(peer.get(f"lacking/{id}", limits.DOCUMENT_BYTES), set[str])

        def send(name: str) -> None:
            with holding.changed:
                if not (shard := hold.shards.get(name)):
                    raise SaveError(hold.failure or "it was dropped")
                holding.room.use(shard)
            with holding.room.lend(shard, 0, len(shard.digests), verify=False) as data:  # the partner does that
                sent = peer.put(f"shard/{id}/{name}", data)
            with holding.changed:
                holding.resources.totals.sent_bytes += shard.nbytes * sent
                holding.progress += 1

        names = dict.fromkeys(name for rank in bundle.parts for name in hold.names[rank].values() if name in lacking)
        run_each(send, names, _STREAMS)
        hold.bundle.copies = {self._nodes.own[holding.launch].card.id: peer.card.id}
        self._awaiting = ""

    def _offer(self, hold: Hold) -> None:
        holding = self._holding
        with holding.changed:
            holding.hold(hold.count).offered = True
            bundle = _own(hold)
        known, self._offered = self._offered, bundle.shared
        bundle.shared = {name: data for name, data in bundle.shared.items() if name not in known}
        self._peer(self._job[0]).put(f"offer/{holding.id(hold.count)}", msgspec.msgpack.encode(bundle))

    def _lead(self, hold: Hold, save: NodeSave, policy: Policy) -> None:
        holding = self._holding
        with holding.changed:
            hold.offers.parts |= _own(hold).parts
            holding.changed.wait_for(lambda: hold.failure or len(hold.offers.parts) == holding.terms.parts)
            holding.hold(hold.count)
            hold.offers.shared |= hold.bundle.shared
            copies = hold.offers.copies | hold.bundle.copies
        if not copies.keys() >= set(copies.values()):
            raise SaveError("a daemon was restarted after it had taken its partner's copy")
        record = self._seal(hold, save, policy)
        with holding.changed:
            holding.hold(hold.count).offered = True
        self._awaiting = "copy"
        with contextlib.suppress(CkptdError):  # it may have the record all the same, and have dropped the hold before
            self._peer(self.partner()).put(f"record/{holding.id(hold.count)}", msgspec.msgpack.encode(record))
        holding.accept(record)

    def _seal(self, hold: Hold, save: NodeSave, policy: Policy) -> Record:
        holding, offers = self._holding, hold.offers
        header: Header = parse(save.writers[0].header, Header, "the save's header")
        documents = [offers.parts[rank] for rank in range(holding.terms.parts)]
        shared = self._checked | offers.shared
        commit, index, parts = self.stored.assemble(hold.count, header, documents, _fetch_from(shared))
        offers.shared = self._checked = {name: shared[name] for part in parts for name in part.shared if name in shared}
        known = {keys.part_key(holding.run, commit.id, rank): document for rank, document in enumerate(documents)}
        known |= {keys.shared_key(holding.run, commit.id, name): data for name, data in offers.shared.items()}
        self.stored.before = Parts(self.stored.repository, Snapshot(holding.run, commit))
        self.stored.before.documents.found |= known | self.stored.index_of(commit, index)
        return Record(commit, index, policy)

    def _give_up(self, save: NodeSave, reason: str, here: Here) -> None:
        holding, job = self._holding, self._job
        with holding.changed:
            spans_nodes = here.members.parts_here < holding.terms.parts
            holding.fail(save.count, reason)
        self._offered = {}

        def tell() -> None:
            with contextlib.suppress(CkptdError):
                if job and MIXED not in reason:  # the others hear of it from rank 0's daemon, unless they commit
                    if 0 not in save.writers:
                        self._peer(job[0]).put(f"failure/{holding.id(save.count)}", reason.encode(errors="replace"))
                    return
            with contextlib.suppress(CkptdError):
                if not holding.fenced:
                    self.stored.record_failure(save.count, min(save.writers), reason)

        if spans_nodes:
            threading.Thread(target=tell, name="ckptd-copy", daemon=True).start()

    def _stalled(self, hold: Hold) -> str:
        if self._awaiting == "copy":
            return f"the partner, the daemon on {self.partner().card}, did not take its copy"
        if self._awaiting or not self._job:
            return f"{self._awaiting or 'the store did not take the card of this daemon'}. {_ALIKE}"
        if not self.leads:
            return f"rank 0's daemon, on {self._job[0].card}, did not say that the hold is whole"
        late = [node for node in self._job if not hold.offers.parts.keys() >= set(node.ranks)]
        ranks = name_ranks(rank for node in late for rank in node.ranks)
        return f"no part came from {ranks}, on {some(node.card for node in late)}. {_ALIKE}"

    def partner(self) -> Node:
        job = self._job
        return job[partners([node.card.host for node in job])[job.index(self._nodes.own[self._holding.launch])]]

    def _peer(self, node: Node) -> Peer:
        return self._nodes.peer(self._holding.launch, node, self._holding.terms.timeout)


def _own(hold: Hold) -> Bundle:
    shared = {name: hold.bundle.shared[name] for rank in hold.own for name in hold.parts[rank].shared}
    return Bundle(
        {rank: hold.bundle.parts[rank] for rank in hold.own}, shared, hold.bundle.compress, hold.bundle.copies
    )


def _fetch_from(shared: dict[str, bytes]) -> Fetch:
    def fetch(wanted: Sequence[str], read: Read) -> list[bytes | None]:
        return [shared.get(key.split("/")[2].removeprefix("shared-")) for key in wanted]

    return fetch
