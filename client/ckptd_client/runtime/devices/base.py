"""All that saving and restoring ask of a device: a queue of work beside training's, and pinned memory."""

import functools
from collections.abc import Callable, Sequence

import torch

from ckptd.system.memory import move

Wait = Callable[[], None]
"""Returns once some work has finished, and all that was queued before it."""
Copy = tuple[torch.Tensor, torch.Tensor]
"""A target and a source."""
Transfer = tuple[int, int, int]
"""The same as addresses, and a count of bytes. It costs a tenth as much Python, and never lets go of the GIL."""


class Device:
    """This one does its work at once. A GPU's is only queued, and may be done at any time until it is awaited."""

    queues = False
    transfers = True
    """Whether it takes any `Transfer`."""
    numa_node: int | None = None

    def follow(self) -> None:
        """Have work that is queued from now on come after what training has queued on this thread's stream."""

    def synchronize(self) -> None:
        """Wait for the work of all streams."""

    def run(self, work: Callable[[], object]) -> Wait:
        work()
        return lambda: None

    def copy(self, copies: Sequence[Copy], transfers: Sequence[Transfer] = ()) -> Wait:
        """Between the device and pinned memory, in either direction."""
        return self.run(functools.partial(self._copy, copies, transfers))

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        """Returns how to unpin the memory, which must come before it is unmapped."""
        return lambda: None

    def _transfer(self, transfers: Sequence[Transfer]) -> None:
        for each in transfers:
            move(*each)

    def _copy(self, copies: Sequence[Copy], transfers: Sequence[Transfer]) -> None:
        if transfers:
            self._transfer(transfers)
        for target, source in copies:
            with torch.inference_mode(target.is_inference()):
                # torch would flip the signs of such a view on the host, before a copy that does not block has arrived.
                target.copy_(source.resolve_conj().resolve_neg(), non_blocking=self.queues)
