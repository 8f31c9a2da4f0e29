"""One process and a local disk, with states of several shapes."""

from collections.abc import Callable

import torch

from benchmarks import models, peers
from benchmarks.jobs import Job
from benchmarks.measure import BLOCKED, COLD, DISK, DURABLE, WARM, Kinds, Settings, compare, names
from benchmarks.ours import Ckptd, CkptdOverlapAll
from benchmarks.table import Table

_PLAIN = [peers.TorchSave, peers.TorchSaveMapped, peers.Safetensors]
_THREADED = [peers.Dcp, peers.DcpAsync, peers.DcpStager, peers.TorchSnapshot]
_USUAL: Kinds = [Ckptd, *_PLAIN, *_THREADED]


def _like_gpt2(title: str, settings: Settings, kinds: Kinds, make: Callable[[], Job], share: bool = False) -> Table:
    table = compare(title, settings, kinds, make, share=share, race=True)
    table.beats(BLOCKED, set(names(kinds, "safe_unaided")) - set(table.unsafe), 3)
    table.beats(DURABLE, names(kinds, "asynchronous"), 2)
    table.within(DURABLE, DISK, 1.2)
    table.beats(WARM, names(kinds), 2)
    table.beats(COLD, [peers.TorchSave.name, peers.TorchSaveMapped.name], 2)
    table.within(COLD, DISK, 1.25)
    return table


def gpt2(settings: Settings) -> Table:
    """GPT-2 small with AdamW, beside every peer"""
    kinds: Kinds = [*_USUAL, peers.DcpProcess, peers.TorchCheckpointing, *peers.OPTIONAL]
    return _like_gpt2("GPT-2 small with AdamW", settings, kinds, lambda: Job(models.GPT2(settings.quick)))


def dcp(settings: Settings) -> Table:
    """the gpu row's contenders on the CPU; it needs no other package"""
    kinds: Kinds = [Ckptd, peers.Dcp, peers.DcpStager]
    return compare("GPT-2 beside DCP", settings, kinds, lambda: Job(models.GPT2(settings.quick)))


def overlap(settings: Settings) -> Table:
    """blocked time with overlap="all" """
    staged = [peers.DcpStager, peers.DcpProcess]
    kinds = [CkptdOverlapAll, *staged, peers.TorchCheckpointing]
    table = compare('GPT-2, overlap="all"', settings, kinds, lambda: Job(models.GPT2(settings.quick)), caches=())
    table.beats(BLOCKED, names(staged), 20, CkptdOverlapAll.name)
    return table


def many(settings: Settings) -> Table:
    """10,000 tensors"""
    parameters = 25 if settings.quick else 2500
    table = compare("Many tensors", settings, _USUAL, lambda: Job(models.flat(parameters, 2048)), caches=["warm"])
    return _hold_to_many_targets(table, _USUAL)


def tiny(settings: Settings) -> Table:
    """100,000 tiny tensors"""
    kinds = [Ckptd, peers.TorchSave, peers.Safetensors]  # The others take many times as long over each tensor.
    parameters = 250 if settings.quick else 25_000
    table = compare("Tiny tensors", settings, kinds, lambda: Job(models.flat(parameters, 16)), caches=["warm"])
    return _hold_to_many_targets(table, kinds)


def _hold_to_many_targets(table: Table, kinds: Kinds) -> Table:
    table.beats(BLOCKED, names(kinds), 5)
    table.beats(DURABLE, names(kinds), 2)
    table.beats(WARM, names(kinds), 2)
    return table


def small(settings: Settings) -> Table:
    """64 tensors, 6 MB"""
    table = compare("A small model", settings, _USUAL, lambda: Job(models.flat(16, 32768)), caches=["warm"])
    table.beats(BLOCKED, names(_USUAL, "asynchronous"), 1)
    table.beats(DURABLE, names(_USUAL, "asynchronous"), 1)
    return table


def resnet(settings: Settings) -> Table:
    """ResNet-50 with AdamW"""
    return _like_gpt2("ResNet-50 with AdamW", settings, _USUAL, lambda: Job(models.resnet50(settings.quick)))


def bfloat16(settings: Settings) -> Table:
    """GPT-2 and its AdamW state in bfloat16"""
    return _like_gpt2(
        "GPT-2 in bfloat16", settings, _USUAL, lambda: Job(models.GPT2(settings.quick).to(torch.bfloat16))
    )


def huge(settings: Settings) -> Table:
    """one tensor of 4 GB"""
    kinds = [Ckptd, *_PLAIN, peers.DcpAsync, peers.TorchSnapshot]  # A reused stager would hold 4 GB more.
    elements = 10**6 if settings.quick else 10**9
    return _like_gpt2("One tensor", settings, kinds, lambda: Job(models.flat(1, elements), adam=False), share=True)


def budget(settings: Settings) -> Table:
    """8 GB of state under a budget of 2 GiB"""

    class Bounded(Ckptd):
        budget = (256 if settings.quick else 2048) << 20

    # The peers that need no second copy of the state, as ckptd does not here.
    kinds = [Bounded, peers.TorchSaveMapped, peers.Safetensors, peers.Dcp]
    parameters = 4 if settings.quick else 80
    title = f"A state larger than the budget of {Bounded.budget >> 20} MiB"
    table = compare(title, settings, kinds, lambda: Job(models.flat(parameters, 8 << 20)), caches=["cold"], share=True)
    table.beats(BLOCKED, names(kinds), 1)
    table.within(DURABLE, DISK, 1.2)
    table.within(COLD, DISK, 1.25)
    return table
