"""Copying a rank's tensors into slots, and taking the fingerprints of the replicated ones."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash

from ckptd.format.boxes import Box
from ckptd.ipc.slots import Mapping
from ckptd.system.memory import move, view_of
from ckptd_client.runtime import devices
from ckptd_client.runtime.devices.base import Copy, Device, Transfer, Wait
from ckptd_client.runtime.tensors import as_bits, flat_address, host_address
from ckptd_client.save.plan import Move

_STRIDED_BYTES = 4 << 20
"""A strided tensor is packed on its device, this much at a time."""


class Copier:
    """Made in the save call. It sees all that training had queued on a GPU by then, and holds up nothing later."""

    def __init__(self, tensors: list[torch.Tensor], among: Iterable[torch.device]) -> None:
        self._tensors, self._gpus = tensors, devices.gpus(among)
        self.fingerprints: dict[int, bytes] = {}
        for gpu in self._gpus.values():
            gpu.follow()

    def copy(self, moves: Sequence[Move], slot: Mapping) -> list[Wait]:
        tensors, gpus, base = self._tensors, self._gpus, slot.address
        copies, transfers = defaultdict[Device, list[Copy]](list), defaultdict[Device, list[Transfer]](list)
        for leaf, source, nbytes, target in moves:
            tensor = tensors[leaf]
            if gpu := gpus and gpus.get(tensor.device):
                if gpu.transfers and (address := flat_address(tensor)):
                    transfers[gpu].append((base + target, address + source, nbytes))
                    continue
            elif address := host_address(tensor):
                move(base + target, address + source, nbytes)
                continue
            bits, done = as_bits(tensor), 0
            flat = torch.frombuffer(view_of(base + target, nbytes), dtype=bits.dtype)
            for piece in _pieces(bits, source // bits.element_size(), len(flat)):
                place = flat[done : (done := done + piece.numel())]
                copies[devices.of(tensor.device)].append((place.view(piece.shape), piece))
        waits = {device: device.copy(copies[device], transfers[device]) for device in {*copies, *transfers}}
        return [wait for device, wait in waits.items() if device.queues]

    def fingerprint(self, leaves: Iterable[int]) -> list[Wait]:
        """Of every element, since replicas may differ in one."""
        elsewhere = defaultdict[torch.device, list[int]](list)
        for leaf in leaves:
            tensor = self._tensors[leaf]
            if tensor.is_cpu and tensor.device not in self._gpus:
                self.fingerprints[leaf] = _hash(tensor)
            else:
                elsewhere[tensor.device].append(leaf)
        return [devices.of(device).run(functools.partial(self._sum_up, each)) for device, each in elsewhere.items()]

    def finish(self) -> None:
        """Wait for all that has been queued, even by a call that then failed."""
        for gpu in self._gpus.values():
            gpu.run(tuple)()

    def _sum_up(self, leaves: list[int]) -> None:
        """A device cannot hash, and sending it all to the host would undo the sharing out. So its sums are hashed."""
        sums = [[each for flat in _flat(self._tensors[leaf]) for each in _sums(flat)] for leaf in leaves]
        everything = [each for group in sums for each in group]
        data, offset = torch.cat(everything).cpu().numpy().tobytes() if everything else b"", 0
        for leaf, group in zip(leaves, sums, strict=True):
            self.fingerprints[leaf] = xxhash.xxh3_64_digest(data[offset : (offset := offset + sum(map(len, group)))])


def _hash(tensor: torch.Tensor) -> bytes:
    hashed = xxhash.xxh3_64()
    for flat in (tensor,) if host_address(tensor) else _flat(tensor):
        hashed.update(view_of(flat.data_ptr(), flat.nbytes))
    return hashed.digest()


def _sums(flat: torch.Tensor) -> list[torch.Tensor]:
    """The bits laid out in a square, as the bytes of its rows' sums, its columns' sums and what is left over.

    Differences escape only if they cancel in every row and in every column. The sums wrap, and need no wider copy.
    """
    width = math.isqrt(len(flat)) | 1
    square = flat[: len(flat) - len(flat) % width].view(-1, width)
    sums = square.sum(0, dtype=flat.dtype), square.sum(1, dtype=flat.dtype), flat[square.numel() :]
    return [each.view(torch.uint8) for each in sums if len(each)]


def _flat(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's bits in row-major order, in runs of integers."""
    for piece in _pieces(as_bits(tensor), 0, tensor.numel()):
        flat = as_bits(piece.resolve_conj().resolve_neg().contiguous().view(-1))
        flat = flat.as_strided(flat.shape, (1,))  # a single element may have any stride
        yield flat.view(torch.int64) if flat.is_complex() else flat


def _pieces(tensor: torch.Tensor, begin: int, count: int) -> Iterator[torch.Tensor]:
    """Views of `count` row-major elements from `begin` on, whatever the strides. None needs much memory to pack."""
    if count and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor.view(-1)[begin : begin + count]
        return
    whole, step = Box.whole(tuple(tensor.shape)), _STRIDED_BYTES // tensor.element_size()
    for start in range(begin, begin + count, step):
        yield from (tensor[box.slices(whole)] for box in whole.cut(start, min(start + step, begin + count)))
