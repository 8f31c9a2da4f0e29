"""One GPU."""

import torch

from benchmarks import models, peers
from benchmarks.jobs import Shape
from benchmarks.limits import Memory
from benchmarks.measure import BLOCKED, RESTORE, WARM, Settings, compare, timed
from benchmarks.ours import Ckptd
from benchmarks.table import Table

_COPY, _HASH = "a pinned copy_", "a copy and a hash on the host"


class _NoOverlap(Ckptd):
    """Its blocked time is that of all its copies."""

    name = 'ckptd, overlap="none"'
    overlap = "none"
    resumes = ()


def gpu(settings: Settings) -> Table:
    """GPT-2 on one GPU, beside DCP with a pinned, reused stager"""
    if not torch.cuda.is_available():
        return Table("GPT-2 on a GPU: skipped, since there is no CUDA device")

    shape = Shape(models.GPT2, (settings.quick,), device="cuda")
    kinds = [Ckptd, _NoOverlap, peers.Safetensors, peers.DcpStager]
    table = compare("GPT-2 on a GPU", settings, kinds, shape, cases=["warm"])
    source = torch.empty(shape().bytes, dtype=torch.uint8, device="cuda")
    target = torch.empty(len(source), dtype=torch.uint8, pin_memory=True)
    target.copy_(source)
    memory = Memory(len(source))
    for _ in range(settings.rounds):
        table.add(_COPY, BLOCKED, timed(target.copy_, source))
        table.add(_COPY, RESTORE, timed(source.copy_, target))
        table.add(_HASH, RESTORE, timed(memory.copy_and_hash))
    table.beats(BLOCKED, [peers.DcpStager.name], 3)
    table.within(BLOCKED, _COPY, 1.2, _NoOverlap.name)
    table.within(RESTORE, _COPY, 1.2)
    table.beats(WARM, [peers.Safetensors.name], 2)
    return table
