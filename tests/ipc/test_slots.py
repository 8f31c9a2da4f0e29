"""Where an arena's memory comes from."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from ckptd.ipc.slots import Mapping, new_arena, place_arena
from ckptd.system.memory import HUGE_PAGE


def test_the_daemon_allocates_slots_on_the_node_that_the_client_asks_for():
    def policy():
        with contextlib.closing(Mapping(arena, 1 << 40, HUGE_PAGE, allocate=True)) as mapping:
            return re.search(rf"^{mapping.address:x} (\S+)", Path("/proc/self/numa_maps").read_text(), re.M)[1]

    if not os.path.exists("/proc/self/numa_maps") or "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("needs a kernel with NUMA, and leave to choose a node")
    arena = new_arena()
    assert policy() == "default"
    place_arena(arena, 0)
    assert policy() == "prefer:0"
    os.close(arena)
