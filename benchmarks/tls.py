"""What the nodes' links and cores can do with TLS and no checkpointer."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from benchmarks.cluster import Cluster
from benchmarks.contender import barrier
from benchmarks.measure import now
from ckptd.daemon.peers.identity import Identity

_STREAMS = 4
_PIECE = 256 << 10


def time_exchange(cluster: Cluster, nbytes: int) -> float:
    """Collective: the milliseconds in which this node and its partner send each other that many bytes."""
    rank, count, identity = dist.get_rank(), len(cluster.nodes), Identity()
    partner, pieces = (rank + count // 2) % count, -(-nbytes // (_STREAMS * _PIECE))

    def send(connection: ssl.SSLSocket) -> None:
        data = bytes(_PIECE)
        with connection:
            for _ in range(pieces):
                connection.sendall(data)

    def receive(connection: ssl.SSLSocket) -> None:
        buffer = bytearray(_PIECE)
        with connection:
            while connection.recv_into(buffer):
                pass

    with socket.create_server((cluster.nodes[rank].address(), 0)) as listener, ThreadPoolExecutor(2 * _STREAMS) as pool:
        cards = [(b"", ("", 0))] * count
        dist.all_gather_object(cards, (identity.certificate, listener.getsockname()))
        certificate, address = cards[partner]
        server, client = (identity.context(certificate, server=side) for side in (True, False))
        incoming = pool.map(lambda _: server.wrap_socket(listener.accept()[0], server_side=True), range(_STREAMS))
        outgoing = [client.wrap_socket(socket.create_connection(address)) for _ in range(_STREAMS)]
        transfers = [(receive, each) for each in incoming] + [(send, each) for each in outgoing]
        barrier()
        start = now()
        list(pool.map(lambda transfer: transfer[0](transfer[1]), transfers))
        return now() - start
