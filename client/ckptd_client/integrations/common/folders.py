"""Numbered checkpoint folders, as the Trainer and accelerate keep them: pointers, or ordinary ones."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ckptd.errors import DamageError
from ckptd.format import keys
from ckptd.repository.snapshot import Snapshot
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.pointers import Checkpoint

POINTER = "ckptd.json"


@dataclass(frozen=True)
class Folders:
    """Those in `top` whose name is `prefix` and a number."""

    top: str
    prefix: str

    def of(self, number: int) -> Checkpoint:
        return Checkpoint(os.path.abspath(os.path.join(self.top, f"{self.prefix}{number}")), POINTER)

    def numbers(self) -> list[int]:
        """In rising order."""
        names = os.listdir(self.top) if os.path.isdir(self.top) else []
        numbers = [int(found[1]) for name in names if (found := re.fullmatch(rf"{self.prefix}([0-9]+)", name))]
        return [number for number in sorted(numbers) if os.path.isdir(self.of(number).path)]

    def adopt(self, checkpoints: Checkpoints, resumed: Snapshot, number_of: Callable[[Snapshot], int | None]) -> None:
        """Give a folder to each snapshot that has lost its own, so that the limit and the best model cover it."""
        snapshots = checkpoints.repository.history(resumed.run).snapshots
        line = [each for each in snapshots if each.lineage == resumed.lineage]
        for number, snapshot in {number_of(each): each for each in line if holding.MARK not in each.metrics}.items():
            if number is not None and not (checkpoint := self.of(number)).exists():
                checkpoints.adopt(checkpoint, snapshot)

    def rotate(self, checkpoints: Checkpoints, limit: int | None, spared: Iterable[str | None]) -> None:
        """Keep `limit` of them. The frameworks' own way deletes at once, before the new snapshot has committed."""
        if not limit or limit < 0:
            return
        kept, going = {os.path.abspath(path) for path in spared if path}, checkpoints.deleter.is_going
        others = [each for each in map(self.of, self.numbers()) if each.path not in kept and not going(each)]
        for checkpoint in sorted(others, key=_age)[: max(0, len(others) + len(kept) - max(limit, len(kept)))]:
            checkpoints.remove(checkpoint)


def _age(checkpoint: Checkpoint) -> tuple[int, str, int]:
    """The order of saving, which after a rollback is not that of the numbers. Ordinary checkpoints come first."""
    with contextlib.suppress(DamageError):
        if pointer := checkpoint.read():
            return keys.order(pointer.id)
    return 0, "", 0
