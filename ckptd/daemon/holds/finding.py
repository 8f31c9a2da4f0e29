"""Holds for a restore: which can be had, and their bytes from this node or another."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import msgspec

from ckptd.daemon.holds.holding import Holding, Inventory, decode
from ckptd.daemon.holds.nodes import Node
from ckptd.daemon.holds.tending import Tender
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.resources import Resources
from ckptd.errors import CkptdError, DaemonError, name_ranks, some
from ckptd.format import keys, limits
from ckptd.format.metadata import Commit, parse
from ckptd.format.shard import HEADER
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.snapshot import Snapshot
from ckptd.system.threads import run_each

Read = Callable[[str, int, memoryview], int]
"""As `Store.read_into`."""
_ANSWER, SILENCE = 10.0, 30.0
"""Seconds for which a node may be silent: when it is asked what it has, and in the middle of a read."""
_GRACE = 0.25
"""Seconds to wait for the last node, once the others have all that is needed."""
_ASKERS = 32


def offer_of(run: str, launch: str, answers: dict[str, Inventory], silent: list[Node]) -> pb.Offer:
    """A launch's newest hold, if all its parts can be reached, and why any that is newer cannot be had."""
    offer, newest = pb.Offer(), _newest([each.newest for each in answers.values()])
    last = _newest([each.last for each in answers.values()])
    nobody = f"{some(node.card for node in silent)} did not answer"
    if last and last.nan:
        offer.passed[last.id] = Snapshot(run, last).notes[0]
    if not newest:
        if silent and not last:
            offer.passed[keys.snapshot_id(launch, 0)] = f"{nobody}, so what they held is lost or out of reach"
    elif lacking := _lacking(newest, answers):
        why = f": {nobody}" if silent else ""
        offer.passed[newest.id] = f"it was held at step {newest.step}, but no node has {name_ranks(lacking)}{why}"
    else:
        count = keys.order(newest.id)[2]
        offer.commit = msgspec.json.encode(newest)
        offer.committed = any(each.committed == count for each in answers.values())
        offer.holders.extend(
            pb.Holder(card=key, ranks=each.ranks[count]) for key, each in answers.items() if key and count in each.ranks
        )
    return offer


def id_of(offer: pb.Offer) -> str:
    return parse(offer.commit, Commit, "the hold").id


def ask(launch: str, here: Inventory, nodes: list[Node], asker: Tender) -> tuple[dict[str, Inventory], list[Node]]:
    """What the nodes have, by the keys of their cards and with "" for this one, and those that did not say."""
    peers = {node.key: asker.dial(node, _ANSWER) for node in nodes}  # here, so that a fault of this node is raised
    replies: queue.SimpleQueue[tuple[Node, Inventory | None]] = queue.SimpleQueue()

    def ask_one(node: Node) -> None:
        answer: Inventory | None = None
        try:
            answer = inventory_of(peers[node.key], launch)
        except CkptdError as error:
            answer = None if isinstance(error, DaemonError) else Inventory()
        finally:
            replies.put((node, answer))

    threading.Thread(target=run_each, args=(ask_one, nodes, _ASKERS), name="ckptd-survey", daemon=True).start()
    answers = {"": here}
    for left in range(len(nodes), 0, -1):
        # Two nodes know of a hold before any other does, so one silent node cannot hide it.
        newest = _newest([each.newest for each in answers.values()]) if len(answers) == len(nodes) else None
        try:
            node, answer = replies.get(
                timeout=_GRACE if left == 1 and newest and not _lacking(newest, answers) else None
            )
        except queue.Empty:
            break
        if answer:
            answers[node.key] = answer
    return answers, [node for node in nodes if node.key not in answers]


def inventory_of(peer: Peer, launch: str) -> Inventory:
    return decode(peer.get(f"inventory/{keys.snapshot_id(launch, 0)}", limits.DOCUMENT_BYTES), Inventory)


def read_chunks(resources: Resources, peer: Peer, key: str, offset: int, buffer: memoryview) -> int:
    _, id, path = key.split("/", 2)
    peer.get_into(f"chunks/{id}/{offset - HEADER}/{len(buffer)}/{path}", buffer)
    with resources.lock:
        resources.totals.received_bytes += len(buffer)
    return len(buffer)


def _newest(commits: list[Commit | None]) -> Commit | None:
    return max(filter(None, commits), key=lambda commit: keys.order(commit.id), default=None)


def _lacking(commit: Commit, answers: dict[str, Inventory]) -> set[int]:
    count = keys.order(commit.id)[2]
    return set(range(commit.part_count)).difference(*(each.ranks.get(count, ()) for each in answers.values()))


class Sources:
    """Where one client's chosen hold is read from, in order: this node, and then those that have the part.

    A holder checks what it gives against the digests, so that the other copy can stand in for one that has rotted.
    """

    def __init__(self, offer: pb.Offer, find: Callable[[str], Holding | None], asker: Tender) -> None:
        self._resources, self._find, self._nodes, self._dial = asker.holding.resources, find, asker.nodes, asker.dial
        self.id = id_of(offer)
        self._launch, self._count = keys.launch_of(self.id), keys.order(self.id)[2]
        self._holders = {holder.card: set(holder.ranks) for holder in offer.holders}
        self._answered = ""

    def document(self, key: str) -> bytes | None:
        with contextlib.suppress(CkptdError), self._resources.lock:
            if holding := self._find(self._launch):
                return holding.document(self._count, key)
        for attempt in self._attempts(key):
            with attempt as peer:
                return bytes(peer.get(f"object/{key.partition('/')[2]}", limits.DOCUMENT_BYTES))
        return None

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        """As from a store, whose shards begin with an index."""
        with contextlib.suppress(CkptdError):
            with self._resources.lock:
                holding = self._find(self._launch)
                lent = holding.lend(self._count, key, offset - HEADER, len(buffer)) if holding else None
            if lent:
                with lent as data:
                    buffer[:] = data
                return len(buffer)
        for attempt in self._attempts(key):
            with attempt as peer:
                return read_chunks(self._resources, peer, key, offset, buffer)
        return 0

    def _attempts(self, key: str) -> Iterator[contextlib.AbstractContextManager[Peer]]:
        """A shared document is likeliest to be where the last part came from."""
        kind, _, which = key.split("/")[2].partition("-")
        cards = [card for card, ranks in self._holders.copy().items() if kind != "rank" or int(which) in ranks]
        own = self._nodes.own.get(self._launch)
        for card in sorted(cards, key=lambda card: (card != self._answered, hash(card))):
            if not (own and card == own.key) and (node := self._nodes.node(self._launch, card)):
                yield self._attempt(node, self._dial(node, SILENCE))

    @contextlib.contextmanager
    def _attempt(self, node: Node, peer: Peer) -> Iterator[Peer]:
        try:
            yield peer
            self._answered = node.key
        except CkptdError as error:
            if isinstance(error, DaemonError):  # or each chunk would wait for it anew
                self._holders.pop(node.key, None)
