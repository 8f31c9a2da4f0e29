"""Where an arena's memory comes from."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from ckptd.ipc.slots import Mapping, Window, new_arena, place_arena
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


def test_a_window_reads_a_slot_but_never_fills_in_one_that_was_freed_or_is_newer():
    arena, buffer = new_arena(), memoryview(bytearray(5))
    slots = [Mapping(arena, index * HUGE_PAGE, HUGE_PAGE, allocate=True) for index in (0, 1)]
    slots[1].view[7:12] = b"bytes"
    window = Window(arena)
    slots.append(Mapping(arena, 2 * HUGE_PAGE, HUGE_PAGE, allocate=True))
    slots.pop(0).close(free=True)
    blocks = os.fstat(arena).st_blocks
    assert [window.read(index * HUGE_PAGE + 7, buffer) for index in range(3)] == [False, True, False]
    assert (bytes(buffer), os.fstat(arena).st_blocks) == (b"bytes", blocks)
    for slot in slots:
        slot.close()
    os.close(arena)
