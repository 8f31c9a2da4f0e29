"""Copying a rank's tensors into slots, and sampling the replicated ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import xxhash

from ckptd.format.boxes import Box
from ckptd.memory import move, view_of
from ckptd.slots import Mapping
from ckptd_client.devices import Streams
from ckptd_client.plan import Move
from ckptd_client.tensors import as_bits, host_address

_SAMPLES = 1024
_STRIDED_BYTES = 4 << 20
"""A strided GPU tensor is packed on the GPU before it is sent, this much at a time."""


class Copier:
    def __init__(self, tensors: list[torch.Tensor], streams: Streams) -> None:
        self._tensors, self._streams = tensors, streams

    def copy(self, moves: Sequence[Move], slot: Mapping) -> None:
        tensors, base, others = self._tensors, slot.address, []
        for each in moves:
            leaf, source, nbytes, target = each
            if address := host_address(tensors[leaf]):
                move(base + target, address + source, nbytes)
            else:
                others.append(each)
        if others:
            with self._streams.copying():
                for leaf, source, nbytes, target in others:
                    _copy_elements(self._tensors[leaf], source, view_of(base + target, nbytes))

    def fingerprints(self, leaves: Iterable[int], phase: int) -> dict[int, bytes]:
        """A hash of evenly spread elements of each leaf. `phase` shifts them, so that saves see different ones."""
        found: dict[int, bytes] = {}
        samples: defaultdict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
        positions: dict[tuple[int, torch.device], torch.Tensor] = {}
        with self._streams.copying():
            for leaf in leaves:
                tensor = self._tensors[leaf]
                count, device = tensor.numel(), tensor.device
                if not count:
                    found[leaf] = bytes(8)
                elif count <= _SAMPLES and (address := host_address(tensor)):
                    found[leaf] = xxhash.xxh3_64_digest(view_of(address, tensor.nbytes))
                else:
                    if (count, device) not in positions:
                        positions[count, device] = _spread(count, phase, device)
                    samples[device][leaf] = as_bits(tensor).take(positions[count, device]).view(torch.uint8)
            for taken in samples.values():
                data, offset = torch.cat(list(taken.values())).cpu().numpy().data, 0
                for leaf, sample in taken.items():
                    found[leaf] = xxhash.xxh3_64_digest(data[offset : offset + sample.numel()])
                    offset += sample.numel()
        return found

    def release(self) -> None:
        self._tensors.clear()


def _spread(count: int, phase: int, device: torch.device) -> torch.Tensor:
    if count <= _SAMPLES:
        return torch.arange(count, device=device)
    stride = count // _SAMPLES
    return (torch.arange(_SAMPLES, device=device) * stride + phase * 2_654_435_761 % count) % count


def _copy_elements(tensor: torch.Tensor, start: int, target: memoryview) -> None:
    """Copy row-major elements from byte `start` on, whatever the tensor's device and strides."""
    source, size = as_bits(tensor), tensor.element_size()
    flat, begin = torch.frombuffer(target, dtype=source.dtype), start // size
    if source.is_contiguous():
        _send(source.view(-1)[begin : begin + len(flat)], flat)
        return
    whole, done = Box.whole(tuple(source.shape)), 0
    while done < len(flat):
        for box in whole.cut(begin + done, begin + min(done + _STRIDED_BYTES // size, len(flat))):
            _send(source[box.slices(whole)], flat[done : done + box.size].view(box.shape))
            done += box.size


def _send(source: torch.Tensor, target: torch.Tensor) -> None:
    # torch would flip the signs of such a view on the host, before a copy that does not block has arrived.
    target.copy_(source.resolve_conj().resolve_neg(), non_blocking=source.is_cuda)
