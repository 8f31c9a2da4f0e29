"""Shards are hashed ahead of their writes, by other threads."""

import os
import threading
from unittest import mock

import msgspec
import pytest

from ckptd.daemon.resources import Resources
from ckptd.daemon.saving import writer as module
from ckptd.format.metadata import Part
from ckptd.format.shard import PAGE, Array
from ckptd.ipc import daemon_pb2 as pb
from support.jobs import eventually
from support.memory import MemoryStore

SHARDS = MemoryStore.writers + 3


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def filled(store):
    resources, array = Resources(store, 64 << 20), Array(SHARDS * PAGE, PAGE, 1)
    arena = resources.pool.attach(0, ("run", 0), lambda _: None)
    writer = module.PartWriter(resources, "run", "0001-00000000-000001", 0, None, lambda: None)
    assert len(writer.reserve(arena, 0, [array.slot_bytes(0)] * SHARDS)) == SHARDS
    part = Part(0, 1, {"uint8": array}, msgspec.Raw(b"{}"), {}, msgspec.Raw(b"null"), [])
    shards = [pb.Shard(dtype="uint8", index=index) for index in range(SHARDS)]
    with resources.lock:
        contents = pb.Contents(part=msgspec.json.encode(part), shards=shards)
        writer.stage(pb.StageRequest(contents=contents, filled=range(SHARDS)))
    return resources, arena, writer


def test_hashing_goes_on_while_the_store_stalls_and_does_not_hide_that(gate):
    with mock.patch.object(store := MemoryStore(), "write", lambda *_: str(gate.wait())):
        resources, _, writer = filled(store)
        eventually(lambda: all(writer.part.arrays["uint8"].digests))
        assert (writer.jobs, resources.jobs_finished) == (SHARDS, 0)
        gate.set()
        eventually(lambda: len(writer.written) == SHARDS)


def test_a_failed_save_keeps_the_slots_that_are_being_hashed_and_hashes_no_more(gate):
    with (
        mock.patch.object(module, "digest", side_effect=lambda _: str(gate.wait())) as digest,
        mock.patch("os.sched_getaffinity", return_value={0}),
    ):
        resources, arena, writer = filled(MemoryStore())
        eventually(lambda: digest.called)
        with resources.lock:
            busy = arena.busy
            writer.fail("given up")
        resources.writers.submit(int).result()
        assert arena.busy == busy > 0
        gate.set()
        eventually(lambda: not (arena.busy or writer.jobs))
    assert not writer.written and digest.call_count == 1


def test_a_writer_that_a_hasher_starts_has_the_same_priority():
    resources = Resources(MemoryStore(), 64 << 20)
    both = resources.hashers.submit(lambda: (os.nice(0), resources.writers.submit(os.nice, 0).result()))
    assert both.result() == (min(os.nice(0) + 10, 19),) * 2


def test_an_error_in_hashing_fails_the_save():
    with mock.patch.object(module, "digest", side_effect=MemoryError):
        _, arena, writer = filled(MemoryStore())
        eventually(lambda: not (arena.busy or writer.jobs))
    assert "MemoryError" in writer.failure and not writer.written
