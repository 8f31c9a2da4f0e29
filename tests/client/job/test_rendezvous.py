"""The ranks need nothing but their rendezvous store to agree."""

import os
import random
import socket

import torch
import torch.distributed as dist

from ckptd_client import Client
from support.jobs import run_ranks


def without_a_gloo_network(rank, store, port):
    """As where only NCCL is set up: the job has its store, here in rank 0's process, and gloo cannot connect."""
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.destroy_process_group()
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    meeting = dist.TCPStore(
        "127.0.0.1", port, 3, rank == 0, master_listen_fd=listener, use_libuv=torch.__version__ >= "2.11"
    )
    dist.Backend.register_backend(
        "none", lambda store, *place, **_: dist.ProcessGroup(store, *place[:2]), devices="cuda"
    )
    dist.init_process_group("none", store=meeting, rank=rank, world_size=3)
    large = random.Random(rank).randbytes(5 << 20)  # together, more than the store takes in one value
    with Client("run", store=store) as client:
        client.save({"large": large}, step=1)
        assert not client.should_stop()
        client.restore(state := {"large": None})
    assert state["large"] == large


def test_agreement_needs_only_the_rendezvous_store_which_may_end_with_rank_0(store):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_ranks(without_a_gloo_network, 3, store, port)
