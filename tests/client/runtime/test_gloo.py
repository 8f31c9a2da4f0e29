"""What a connection between two ranks does with the job's rendezvous store."""

import threading

import pytest
import torch.distributed as dist

from ckptd_client.runtime import _torch, gloo
from support.jobs import run_alone


class Frozen(dist.Store):
    def set(self, key, value):
        threading.Event().wait()


def with_a_frozen_store(_):
    store = Frozen()
    _torch.rendezvous_store = lambda: store
    with pytest.raises(RuntimeError, match="the rendezvous store does not answer"):
        gloo.Pair("pair", 0, 0.1)
    return True


def test_a_frozen_rendezvous_store_holds_up_neither_connecting_nor_the_exit():
    assert run_alone(with_a_frozen_store)
