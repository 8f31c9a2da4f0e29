"""accelerate's checkpoint folders: those that it numbers, and those that a script names."""

import os
from pathlib import Path
from typing import Any

from ckptd_client.integrations.common.folders import POINTER, Folders
from ckptd_client.integrations.common.pointers import Checkpoint


class Folder(Checkpoint):
    """It may hold anything, so only the pointer in it is ckptd's to delete."""

    def exists(self) -> bool:
        return any(os.path.exists(os.path.join(self.path, name)) for name in (POINTER, "random_states_0.pkl"))

    def delete(self) -> None:
        Path(self.path, POINTER).unlink(missing_ok=True)


def numbered_in(project: Any) -> Folders | None:
    if not project.automatic_checkpoint_naming:
        return None
    return Folders(os.path.join(project.project_dir, "checkpoints"), "checkpoint_")
