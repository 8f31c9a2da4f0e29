"""What the nodes' links and cores can do with TLS, a hash of what arrives, and no checkpointer."""

import socket
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import xxhash

from benchmarks.cluster import Cluster
from benchmarks.contender import barrier
from benchmarks.measure import now
from ckptd.daemon.peers.identity import Identity
from ckptd.format.shard import CHUNK
from ckptd.system.memory import aligned_buffer

_STREAMS = 4


def time_exchange(cluster: Cluster, nbytes: int) -> tuple[float, float]:
    """Collective: the milliseconds, and those of CPU, in which this node and its partner send each other that much."""
    rank, count, identity = dist.get_rank(), len(cluster.nodes), Identity()
    partner, length = (rank + count // 2) % count, nbytes // _STREAMS
    # Larger than the CPU's caches, as a hold is, and already touched, as its slots are.
    buffers = [aligned_buffer(min(length, 16 * CHUNK)) for _ in range(2 * _STREAMS)]
    for buffer in buffers:
        torch.frombuffer(buffer, dtype=torch.uint8).fill_(1)

    def chunks(buffer: memoryview) -> Iterator[memoryview]:
        return (buffer[start % len(buffer) :][: min(CHUNK, length - start)] for start in range(0, length, CHUNK))

    def send(connection: ssl.SSLSocket, buffer: memoryview) -> None:
        with connection:
            for chunk in chunks(buffer):
                connection.sendall(chunk)

    def receive(connection: ssl.SSLSocket, buffer: memoryview) -> None:
        with connection:
            for chunk in chunks(buffer):
                got = 0
                while got < len(chunk):
                    if not (more := connection.recv_into(chunk[got:])):
                        raise ConnectionResetError("the partner hung up")
                    got += more
                xxhash.xxh3_128_digest(chunk)

    with socket.create_server((cluster.nodes[rank].address(), 0)) as listener, ThreadPoolExecutor(2 * _STREAMS) as pool:
        cards = [(b"", ("", 0))] * count
        dist.all_gather_object(cards, (identity.certificate, listener.getsockname()))
        certificate, address = cards[partner]
        server, client = (identity.context(certificate, server=side) for side in (True, False))
        incoming = pool.map(lambda _: server.wrap_socket(listener.accept()[0], server_side=True), range(_STREAMS))
        outgoing = [client.wrap_socket(socket.create_connection(address)) for _ in range(_STREAMS)]
        transfers = [(receive, each) for each in incoming] + [(send, each) for each in outgoing]
        barrier()
        start, cpu = now(), time.process_time()
        list(pool.map(lambda transfer, buffer: transfer[0](transfer[1], buffer), transfers, buffers))
        return now() - start, (time.process_time() - cpu) * 1000
