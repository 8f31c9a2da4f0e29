"""The daemons of a run's jobs. Each leaves its card in the store, by which the others find it and trust it.

Only rank 0's daemon reads them one by one. It leaves them in one object, so that N nodes do not make N² requests.
"""

import contextlib
import threading
from collections import Counter
from typing import NamedTuple

import msgspec

from ckptd.daemon.peers.identity import Card, Identity
from ckptd.daemon.peers.network import own_address
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.peers.server import Server, Shelf
from ckptd.errors import CkptdError, DamageError
from ckptd.format import keys, limits
from ckptd.format.metadata import seal, unseal
from ckptd.repository import Repository


class _Entry(msgspec.Struct):
    card: Card
    ranks: list[int]


class Node(NamedTuple):
    key: str
    card: Card
    ranks: list[int]
    """Those whose parts it makes. It has none if it only restores."""


class Listener:
    """The daemon's one port for peers. It is open only while some run has a use for it."""

    def __init__(self, interface: str | None, port: int) -> None:
        self._interface, self._port = interface, port
        self._lock = threading.Lock()
        self._runs: set[Nodes] = set()
        self._server: Server | None = None

    def open(self, nodes: "Nodes", shelf: Shelf) -> tuple[Identity, Server]:
        with self._lock:
            if not self._server:
                self._identity = Identity()
                self._server = Server(self._identity, own_address(self._interface), self._port)
            if nodes not in self._runs:
                self._runs.add(nodes)
                self._server.serve(nodes.run, nodes.cards, shelf)
            return self._identity, self._server

    def close(self, nodes: "Nodes") -> None:
        with self._lock:
            if self._server and nodes in self._runs:
                self._runs.remove(nodes)
                if all(other.run != nodes.run for other in self._runs):
                    self._server.withdraw(nodes.run)
                if not self._runs:
                    self._server.close()
                    self._server = None


class Nodes:
    """Those of one run. The methods go to the store, and so are called without the daemon's lock."""

    def __init__(self, repository: Repository, run: str, listener: Listener, shelf: Shelf) -> None:
        self._repository, self.run, self._listener, self._shelf = repository, run, listener, shelf
        self._known: dict[str, dict[str, Node]] = {}
        """By launch and key."""
        self.own: dict[str, Node] = {}
        """By launch."""
        self._peers: dict[tuple[str, Card, float], Peer] = {}
        self._announcing = threading.Lock()

    def announce(self, launch: str, ranks: list[int]) -> Node:
        """Listen, and tell the others. A later card takes its ranks from an earlier one, such as a dead daemon's."""
        if (old := self.own.get(launch)) and set(ranks) <= set(old.ranks):
            return old
        with self._announcing:
            if (old := self.own.get(launch)) and set(ranks) <= set(old.ranks):
                return old
            self._identity, self._server = self._listener.open(self, self._shelf)
            card, store = self._server.card, self._repository.store
            number = 1 + max((int(match["number"]) for match in self._repository.cards(self.run, launch)), default=0)
            store.publish(key := keys.card_key(self.run, launch, number, card.id), seal(_Entry(card, ranks)))
            self.own[launch] = Node(key, card, ranks)
            store.delete([old.key] if old else [])
            return self.own[launch]

    def retire(self, launch: str) -> None:
        self._known = {
            each: known for each, known in self._known.copy().items() if keys.order(each) > keys.order(launch)
        }
        for key in [key for key in list(self._peers) if key[0] == launch]:
            self._peers.pop(key).close()
        if node := self.own.pop(launch, None):
            self.take_back(launch, node)

    def take_back(self, launch: str, node: Node) -> None:
        with contextlib.suppress(CkptdError):  # a sweep will take it
            self._repository.store.delete([node.key, self._all_key(launch)] if 0 in node.ranks else [node.key])
            self._repository.store.drop_empty(keys.under(self.run, keys.HOLDS, launch))

    def close(self) -> None:
        self._listener.close(self)

    def distrust_the_gone(self) -> None:
        if self.own:
            self._server.refresh(self.run)

    def cards(self, wanted: set[str]) -> list[Card]:
        """Of those that are in the store: the cards of the `wanted` daemons, and any that have been read before."""
        read = {node.card.id: node.card for known in self._known.copy().values() for node in known.copy().values()}
        listed = {
            match["daemon"]: (launch, keys.under(self.run, keys.HOLDS, launch, match[0]))
            for launch in self._repository.holding_launches(self.run)
            for match in self._repository.cards(self.run, launch)
        }
        unread = [listed[id] for id in listed.keys() & wanted - read.keys()]
        new = filter(None, self._repository.each(lambda where: self.node(*where), unread))
        return [*(read[id] for id in listed.keys() & read.keys()), *(node.card for node in new)]

    def publish_all(self, launch: str, job: list[Node]) -> None:
        entries = {node.key: _Entry(node.card, node.ranks) for node in job}
        self._repository.store.publish(self._all_key(launch), seal(entries))

    def read_all(self, launch: str) -> list[Node]:
        """The nodes whose cards rank 0's daemon has gathered, if it has, by their lowest rank."""
        if data := self._repository.store.read(key := self._all_key(launch), limits.DOCUMENT_BYTES):
            with contextlib.suppress(DamageError):
                found = [self._note(launch, *each) for each in unseal(data, dict[str, _Entry], key).items()]
                return sorted(found, key=lambda node: node.ranks)
        return []

    def of(self, launch: str) -> list[Node]:
        """The nodes that make a launch's parts now, by their lowest rank."""
        taken, found = set[int](), []
        for node in reversed(self._read(launch)):
            if node.ranks and taken.isdisjoint(node.ranks):
                taken.update(node.ranks)
                found.append(node)
        return sorted(found, key=lambda node: min(node.ranks))

    def node(self, launch: str, key: str) -> Node | None:
        if node := self._known.get(launch, {}).get(key):
            return node
        if data := self._repository.store.read(key, limits.COMMIT_BYTES):
            with contextlib.suppress(DamageError):
                return self._note(launch, key, unseal(data, _Entry, key))
        return None

    def peer(self, launch: str, node: Node, timeout: float) -> Peer:
        """For as long as this daemon's own card of `launch` lasts."""
        if (key := (launch, node.card, timeout)) not in self._peers:
            self._peers.setdefault(key, Peer(self._identity, node.card, self.run, timeout))
        return self._peers[key]

    def _read(self, launch: str) -> list[Node]:
        """Oldest first."""
        listed = sorted(self._repository.cards(self.run, launch), key=lambda match: (int(match["number"]), match[0]))
        wanted = [keys.under(self.run, keys.HOLDS, launch, match[0]) for match in listed]
        if len(set(wanted).difference(self._known.get(launch, ()))) > 2:
            self.read_all(launch)
        return list(filter(None, self._repository.each(lambda key: self.node(launch, key), wanted)))

    def _note(self, launch: str, key: str, entry: _Entry) -> Node:
        """A card never changes under its key."""
        return self._known.setdefault(launch, {}).setdefault(key, Node(key, entry.card, entry.ranks))

    def _all_key(self, launch: str) -> str:
        return keys.under(self.run, keys.HOLDS, launch, keys.CARDS)


def holders(job: list[Node], rank: int) -> list[Node]:
    """The node that makes a part, and the one that keeps its copy."""
    keepers = partners([node.card.host for node in job]) if len(job) > 1 else []
    return next(([job[at], job[keeper]] for at, keeper in enumerate(keepers) if rank in job[at].ranks), [])


def partners(hosts: list[str]) -> list[int]:
    """For each of several nodes, the one that keeps its copies: pairs, and one ring of three if the count is odd.

    With the nodes of a host side by side, those that lie half the list apart are on different hosts, if any can be.
    """
    crowd = Counter(hosts)
    order = sorted(range(len(hosts)), key=lambda node: (-crowd[hosts[node]], hosts[node], node))
    half = len(order) // 2
    rings = [[order[index], order[index - half]] for index in range(half)]
    if len(order) % 2:
        odd = order[half]
        min(rings, key=lambda ring: sum(hosts[node] == hosts[odd] for node in ring)).insert(1, odd)
    keeper = {node: ring[(at + 1) % len(ring)] for ring in rings for at, node in enumerate(ring)}
    return [keeper[node] for node in range(len(hosts))]
