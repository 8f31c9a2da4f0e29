"""One process and a local disk, with states of several shapes."""

import torch

from benchmarks import models, peers
from benchmarks.jobs import Shape
from benchmarks.measure import BLOCKED, COLD, DISK, DURABLE, LATE, WARM, Kinds, Settings, compare, names
from benchmarks.ours import Ckptd, CkptdOverlapAll
from benchmarks.table import Table

_BEST: Kinds = [Ckptd, peers.TorchSaveMapped, peers.Safetensors, peers.DcpStager]
"""The peers that come first in the `gpt2` row, for some figure, and need no launcher."""


def _like_gpt2(title: str, settings: Settings, kinds: Kinds, shape: Shape, cases: list[str], by: float = 2) -> Table:
    table = compare(title, settings, kinds, shape, cases=cases, race=True)
    table.beats(BLOCKED, set(names(kinds, "safe_unaided")) - set(table.unsafe), 4)
    table.within(DURABLE, DISK, 1.1)
    table.beats(WARM, names(kinds), by)
    table.beats(COLD, names(kinds), min(by, 1.5))
    return table


def gpt2(settings: Settings) -> Table:
    """GPT-2 small with AdamW, beside every peer"""
    others = [peers.TorchSave, peers.Dcp, peers.DcpAsync, peers.DcpProcess, peers.TorchSnapshot]
    kinds: Kinds = [*_BEST, *others, peers.TorchCheckpointing, *peers.OPTIONAL]
    shape = Shape(models.GPT2, (settings.quick,))
    table = _like_gpt2("GPT-2 small with AdamW", settings, kinds, shape, ["warm", "late", "cold"])
    table.beats(LATE, names(kinds), 2)
    return table


def best(settings: Settings) -> Table:
    """GPT-2 small with AdamW, beside the best peers"""
    kinds: Kinds = [Ckptd, peers.Safetensors, peers.DcpStager, *peers.OPTIONAL]
    shape = Shape(models.GPT2, (settings.quick,))
    return _like_gpt2("GPT-2 small with AdamW", settings, kinds, shape, ["warm", "cold"])


def overlap(settings: Settings) -> Table:
    """blocked time with overlap="all" """
    staged = [peers.DcpStager, peers.DcpProcess]
    kinds = [CkptdOverlapAll, *staged, peers.TorchCheckpointing]
    table = compare('GPT-2, overlap="all"', settings, kinds, Shape(models.GPT2, (settings.quick,)), cases=())
    table.beats(BLOCKED, names(staged), 20, CkptdOverlapAll.name)
    return table


def many(settings: Settings) -> Table:
    """10,000 tensors"""
    return _of_many("Many tensors", settings, _BEST, Shape(models.flat, (25 if settings.quick else 2500, 2048)))


def tiny(settings: Settings) -> Table:
    """100,000 tiny tensors"""
    kinds = [Ckptd, peers.TorchSave, peers.Safetensors]  # The others take many times as long over each tensor.
    return _of_many("Tiny tensors", settings, kinds, Shape(models.flat, (250 if settings.quick else 25_000, 16)))


def _of_many(title: str, settings: Settings, kinds: Kinds, shape: Shape) -> Table:
    table = compare(title, settings, kinds, shape, cases=["warm"], limits=False)
    table.beats(BLOCKED, names(kinds), 5)
    table.beats(DURABLE, names(kinds), 2)
    table.beats(WARM, names(kinds), 2)
    return table


def small(settings: Settings) -> Table:
    """64 tensors, 6 MB"""
    table = compare("A small model", settings, _BEST, Shape(models.flat, (16, 32768)), cases=["warm"], limits=False)
    table.beats(BLOCKED, names(_BEST, "asynchronous"), 1)
    table.beats(DURABLE, names(_BEST, "asynchronous"), 1)
    return table


def resnet(settings: Settings) -> Table:
    """ResNet-50 with AdamW"""
    shape = Shape(models.resnet50, (settings.quick,))
    return _like_gpt2("ResNet-50 with AdamW", settings, _BEST, shape, ["warm", "cold"])


def bfloat16(settings: Settings) -> Table:
    """GPT-2 and its AdamW state in bfloat16"""
    shape = Shape(models.GPT2, (settings.quick,), dtype=torch.bfloat16)
    return _like_gpt2("GPT-2 in bfloat16", settings, _BEST, shape, ["warm", "cold"])


def experts(settings: Settings) -> Table:
    """a mixture of experts with AdamW, in 9,500 tensors"""
    shape = Shape(models.experts, (settings.quick,))
    return _like_gpt2("A mixture of experts", settings, _BEST, shape, ["warm", "cold"])


def embedding(settings: Settings) -> Table:
    """a model that is mostly one embedding, with AdamW"""
    shape = Shape(models.embedding, (settings.quick,))
    return _like_gpt2("One large embedding", settings, _BEST, shape, ["warm", "cold"])


def huge(settings: Settings) -> Table:
    """one tensor of 4 GB"""
    kinds = [Ckptd, peers.TorchSaveMapped, peers.Safetensors]
    shape = Shape(models.flat, (1, 10**6 if settings.quick else 10**9), adam=False)
    return _like_gpt2("One tensor", settings, kinds, shape, ["warm", "cold"], by=1)


class _Bounded(Ckptd):
    budget = 2048 << 20


class _BoundedQuick(Ckptd):
    budget = 256 << 20


def budget(settings: Settings) -> Table:
    """8 GB of state under a budget of 2 GiB"""
    ours, parameters = (_BoundedQuick, 4) if settings.quick else (_Bounded, 80)
    title = f"A state larger than the budget of {ours.budget >> 20} MiB"
    kinds = [ours, peers.Safetensors]  # It needs no second copy of the state, as ckptd does not here.
    table = compare(title, settings, kinds, Shape(models.flat, (parameters, 8 << 20)), cases=["cold"])
    synced = table.median(peers.Safetensors.name, DURABLE)
    table.at_most(f"{BLOCKED}: ckptd / safetensors with its fsync", table.median(ours.name, BLOCKED) / synced, 1, "x")
    table.within(DURABLE, DISK, 1.1)
    table.beats(COLD, names(kinds), 1.5)
    return table
