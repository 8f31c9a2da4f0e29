import contextlib
import os
import random
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from ckptd.daemon.peers import server as serving
from ckptd.daemon.peers import trust, wire
from ckptd.daemon.peers.identity import Card, Identity
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.peers.server import Server
from ckptd.errors import DaemonError, NotFoundError, SaveError, StoreError, UsageError
from support.jobs import PATIENCE, eventually

BUDGET = 4 << 20


class Shelf(dict):
    taken = 0

    @contextlib.contextmanager
    def put(self, name, nbytes):
        if name in self:
            yield None
            return
        if nbytes > BUDGET:
            raise SaveError(f"no room for {nbytes} bytes")
        self.taken += 1
        try:
            yield memoryview(room := bytearray(nbytes))
        finally:
            self.taken -= 1
        self[name] = room

    @contextlib.contextmanager
    def get(self, name):
        if name not in self:
            raise NotFoundError(f"no {name}")
        yield memoryview(self[name])


class Site:
    """A daemon that serves two runs, each to one other daemon."""

    def __init__(self, stack, patience=PATIENCE):
        self.stack, self.reads = stack, []
        self.server = Server(Identity(), "127.0.0.1", patience=patience)
        stack.callback(self.server.close)
        self.ours, self.theirs = Identity(), Identity()
        self.cards, self.shelf, self.other_shelf = [card_of(self.ours)], Shelf(kept=b"secret"), Shelf()
        self.server.serve("run", self.read_cards, self.shelf)
        self.server.serve("other", lambda _: [card_of(self.theirs)], self.other_shelf)

    def read_cards(self, wanted):
        self.reads.append(time.monotonic())
        if self.cards is None:
            raise StoreError("the store is down")
        return [card for card in self.cards if card.id in wanted]

    def peer(self, identity=None, run="run", card=None, timeout=PATIENCE):
        peer = Peer(identity or self.ours, card or self.server.card, run, timeout)
        return self.stack.enter_context(contextlib.closing(peer))

    def plain(self):
        return self.stack.enter_context(socket.create_connection(("127.0.0.1", self.server.card.port), PATIENCE))

    def raw(self, context=None, claim=None):
        context = context or self.ours.context(self.server.card.certificate, server=False)
        name = wire.server_name("run", (claim or self.ours).certificate)
        return self.stack.enter_context(context.wrap_socket(self.plain(), server_hostname=name))


def card_of(identity, port=1):
    return Card("node-1", "127.0.0.1", port, identity.certificate)


def request(operation, name, nbytes=0):
    return wire.REQUEST.pack(operation, len(name), nbytes) + name


def answer(connection, message):
    """The first bytes that come back, which are none if it hangs up."""
    try:
        connection.sendall(message)
        return connection.recv(4096)
    except (ssl.SSLError, ConnectionError):
        return b""


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def site(stack):
    return Site(stack)


def test_put_and_get(site):
    peer, data = site.peer(), os.urandom(1_000_003)
    assert peer.put("a/é", memoryview(data))
    assert not peer.put("a/é", data)
    assert peer.put("empty", b"")
    assert (peer.get("a/é", len(data)), peer.get("empty", 0)) == (data, b"")
    peer.get_into("a/é", into := bytearray(len(data)))
    assert into == data
    del site.shelf["a/é"]
    with pytest.raises(NotFoundError, match=r"127.0.0.1:\d+\) says: no a/é"):
        peer.get("a/é", 10)
    assert len(site.server._callers) == len(site.reads) == 1
    with pytest.raises(DaemonError, match="offered 6 bytes, and the limit is 5"):
        peer.get("kept", 5)
    with pytest.raises(DaemonError, match="offered 6 bytes in place of 7"):
        peer.get_into("kept", bytearray(7))


def test_many_transfers_at_once(site):
    peer, data = site.peer(), {str(n): os.urandom(100_000 + n) for n in range(40)}
    with ThreadPoolExecutor(20) as pool:
        assert all(pool.map(peer.put, data, data.values()))
        assert list(pool.map(lambda name: peer.get(name, BUDGET), data)) == list(data.values())
    assert len(site.server._callers) <= wire.STREAMS


def test_a_put_is_refused_before_its_bytes_and_a_cut_one_leaves_nothing(site):
    with pytest.raises(SaveError, match="no room"):
        site.peer().put("big", bytes(BUDGET + 1))
    connection = site.raw()
    assert b"no room" in answer(connection, request(wire.Operation.PUT, b"huge", 2**63))
    assert answer(connection, request(wire.Operation.PUT, b"cut", 100)) == wire.REPLY.pack(wire.Status.SEND, 0)
    connection.sendall(bytes(99))
    connection.close()
    eventually(lambda: not site.shelf.taken)
    assert list(site.shelf) == ["kept"]


@pytest.mark.parametrize("who", ["no certificate", "another job's", "a stranger's", "no TLS"])
@pytest.mark.parametrize("operation", wire.Operation)
def test_whoever_lacks_the_key_of_a_trusted_card_gets_nothing_and_changes_nothing(site, who, operation):
    bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bare.check_hostname, bare.verify_mode = False, ssl.CERT_NONE
    identity = {"another job's": site.theirs, "a stranger's": Identity()}.get(who)
    context = identity.context(site.server.card.certificate, server=False) if identity else bare
    connection = site.plain() if who == "no TLS" else site.raw(context, claim=site.ours)
    name = b"new" if operation == wire.Operation.PUT else b"kept"
    forged = request(operation, name, 6) + b"forged" * 400  # enough for the record that TLS would take it to begin
    assert answer(connection, forged)[:1] in (b"", b"\x15")  # or TLS's alert
    assert site.shelf == {"kept": b"secret"}


def test_a_certificate_opens_only_its_own_run(site):
    for identity, run in (site.theirs, "run"), (site.ours, "other"), (site.ours, "unknown"):
        with pytest.raises(DaemonError, match="does not serve this run"):
            site.peer(identity, run).get("kept", 6)
    site.peer(site.theirs, "other").put("kept", b"theirs")
    assert (site.shelf, site.other_shelf) == ({"kept": b"secret"}, {"kept": b"theirs"})


def test_only_the_owner_of_the_card_is_given_bytes(site):
    card = msgspec.structs.replace(site.server.card, certificate=Identity().certificate)
    with pytest.raises(DaemonError, match="another has its address"):
        site.peer(card=card).put("new", b"x")
    assert "new" not in site.shelf


def test_trust_follows_the_cards_and_outlasts_the_store(site):
    first, later = site.peer(), Identity()
    assert first.get("kept", 6) == b"secret"
    site.cards = None
    site.server.refresh("run")
    assert site.peer().get("kept", 6) == b"secret"
    site.cards = [card_of(later), Card("bad", "127.0.0.1", 1, b"no certificate")]
    second = site.peer(later)
    assert second.get("kept", 6) == b"secret"
    with pytest.raises(DaemonError, match="does not serve"):
        first.get("kept", 6)
    site.server.withdraw("run")
    with pytest.raises(DaemonError, match="does not serve"):
        second.get("kept", 6)


def test_strangers_cause_few_reads_and_threads_and_keep_no_one_out(site):
    def knock(_):
        with pytest.raises(DaemonError, match="does not serve"):
            site.peer(Identity()).get("kept", 6)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(knock, range(20)))
    assert all(b - a >= trust.BETWEEN_READS for a, b in zip(site.reads, site.reads[1:], strict=False))
    before = threading.active_count()
    for _ in range(3 * serving.HANDSHAKES):
        site.plain()
    assert site.peer().get("kept", 6) == b"secret"
    eventually(lambda: threading.active_count() <= before + serving.HANDSHAKES + 1)


def test_a_trusted_daemon_has_a_bounded_number_of_connections(site):
    for _ in range(2 * serving._CONNECTIONS):
        assert answer(site.raw(), request(wire.Operation.GET, b"x"))
    eventually(lambda: len(site.server._callers) == serving._CONNECTIONS)


def test_malformed_messages_end_only_their_connection(site):
    long = request(wire.Operation.GET, bytes(wire.LONGEST_NAME + 1))
    for message in request(9, b"kept"), long, request(wire.Operation.PUT, b"\xff"):
        assert answer(site.raw(), message) == b""
    for seed in range(20):
        with site.raw() as connection:
            connection.sendall(random.Random(seed).randbytes(200))
    assert site.peer().get("kept", 6) == b"secret"
    assert site.shelf == {"kept": b"secret"}


def test_an_idle_connection_that_was_dropped_is_replaced(site):
    peer = site.peer()
    peer.put("a", b"1")
    site.server._hang_up(lambda caller: True)
    assert peer.get("a", 1) == b"1"


def test_a_silent_caller_is_dropped(stack):
    assert Site(stack, patience=0.2).plain().recv(1) == b""


def test_a_silent_or_dead_peer_fails_every_call_by_name(site, stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    peer = site.peer(card=card_of(site.theirs, silent.getsockname()[1]), timeout=0.2)
    with ThreadPoolExecutor(3 * wire.STREAMS) as pool:
        for call in [pool.submit(peer.put, "a", b"1") for _ in range(3 * wire.STREAMS)]:
            with pytest.raises(DaemonError, match=r"node-1 .* did not answer"):
                call.result()
    peer = site.peer()
    site.server.close()
    with pytest.raises(DaemonError, match="cannot be reached"):
        peer.get("a", 1)


def test_closing_ends_a_call_that_waits(site, stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    peer = site.peer(card=card_of(site.theirs, silent.getsockname()[1]), timeout=10 * PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(peer.get, "a", 1)
        stack.enter_context(silent.accept()[0])
        peer.close()
        assert "cannot be reached" in str(call.exception(PATIENCE))


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_it_never_listens_everywhere(address):
    with pytest.raises(UsageError, match="one address"):
        Server(Identity(), address)
