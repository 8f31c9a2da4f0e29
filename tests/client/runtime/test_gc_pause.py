"""The cycle collector is held off only during a call."""

import gc
import os

from ckptd_client import Client, load
from support.jobs import run_alone


class Forking:
    def state_dict(self):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return {"collects": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def save_forking(rank, store):
    with Client("run", store=store) as client:
        client.save({"loader": Forking()}, step=1)
        after = gc.isenabled()
        gc.disable()
        client.save({}, step=2)
    return after, gc.isenabled()


def test_the_garbage_collector_is_left_as_it_was_also_for_a_child(store):
    assert run_alone(save_forking, store) == (True, False)
    assert load("run@1", store=store) == {"loader": {"collects": 1}}
