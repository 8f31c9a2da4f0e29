"""A rendezvous store in rank 0's process, as a job has without torchrun."""

import socket

import torch
import torch.distributed as dist


def tcp_store():
    """Collective. Rank 0 holds the port from the start, so no other test can take it."""
    rank = dist.get_rank()
    listener = socket.create_server(("127.0.0.1", 0)) if rank == 0 else None
    dist.broadcast(port := torch.tensor([listener.getsockname()[1] if listener else 0]), 0)
    return dist.TCPStore(
        "127.0.0.1",
        int(port),
        dist.get_world_size(),
        rank == 0,
        master_listen_fd=listener and listener.detach(),
        use_libuv=torch.__version__ >= "2.11",
    )
