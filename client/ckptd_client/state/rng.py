"""The global random streams of Python, NumPy, torch and a rank's GPUs."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ckptd.format.decoder import check_numpy_state, copy_bit_generator
from ckptd.format.values import pack_random, unpack_random


def rank_gpus(in_use: Iterable[torch.device], *, alone: bool) -> list[int]:
    """The GPUs whose streams are this rank's. They are matched by position, never by number."""
    used = sorted({device.index for device in in_use if device.type == "cuda"})
    if not torch.cuda.is_initialized():
        return []
    others = range(torch.cuda.device_count()) if alone else () if used else (torch.cuda.current_device(),)
    return used + [index for index in others if index not in used]


def get_streams(gpus: Iterable[int]) -> dict[str, Any]:
    return {
        "python": pack_random(random.getstate()),
        "numpy": np.random.get_state(legacy=False),
        "torch": state_bytes(torch.default_generator),
        "cuda": [state_bytes(torch.cuda.default_generators[index]) for index in gpus],
    }


def set_streams(streams: dict[str, Any], gpus: Iterable[int]) -> None:
    random.setstate(unpack_random(streams["python"]))
    np.random.set_state(streams["numpy"])
    set_state_bytes(torch.default_generator, streams["torch"])
    for index, state in zip(gpus, streams["cuda"], strict=False):
        set_state_bytes(torch.cuda.default_generators[index], state)


def check_streams(streams: dict[str, Any]) -> None:
    """Raise now if `set_streams` would, or if NumPy would be given a position outside its buffer."""
    random.Random().setstate(unpack_random(streams["python"]))
    check_numpy_state(streams["numpy"])
    set_state_bytes(torch.Generator("cpu"), streams["torch"])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Undo whatever the users' own `state_dict` and `load_state_dict` methods draw."""
    gpus = rank_gpus((), alone=True)
    streams = get_streams(gpus)
    try:
        yield
    finally:
        set_streams(streams, ())
        for index, state in zip(gpus, streams["cuda"], strict=True):
            # Setting a GPU's state or offset, even to what it is, makes cuDNN seed its RNN dropout anew.
            if state_bytes(generator := torch.cuda.default_generators[index]) != state:
                set_state_bytes(generator, state)


def state_bytes(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_state_bytes(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def derive_seed(saved: bytes, rank: int, world_size: int) -> int:
    """For a rank that has no saved stream: the same on every resume, and different on every rank."""
    return xxhash.xxh3_64_intdigest(b"%d/%d/%s" % (rank, world_size, saved))


def seed_streams(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])  # without the 1, this would be Python's stream
    torch.manual_seed(seed)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        copy_bit_generator(generator.bit_generator, type(generator.bit_generator)(seed))
    elif isinstance(generator, np.random.RandomState):
        bits = getattr(np.random, dict(generator.get_state(legacy=False))["bit_generator"])
        generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)
