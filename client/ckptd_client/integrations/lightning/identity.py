"""Which of a run's snapshots are this job's, for a fit that asks for "last" and finds no file.

A `dirpath` that the user has set says so. The default one does not: its version is new at each start, and the same
for unrelated fits on new nodes. Then it is the same job if it logs to the same place but for that version, and trains
the same model with the same seed and hyperparameters on the same data.
"""

import argparse
import contextlib
import dataclasses
import enum
import numbers
import os
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from ckptd_client.convert.lightning_items import OWN
from ckptd_client.integrations.lightning import strategies
from ckptd_client.integrations.lightning.data import flattened, own_sampler
from ckptd_client.runtime._torch import RECOMPUTED
from ckptd_client.state import rng

RELIED_ON = ("fit_loop._data_source.dataloader",)
"""Of a Trainer."""

_DATA = "the training data"
_SAMPLES = 1024


class Identity:
    """One Trainer's."""

    def __init__(self) -> None:
        self._unplaced: list[ModelCheckpoint] = []
        self._folders: list[Any] = []
        self.marks: dict[str, str] = {}
        """A digest of each thing that identifies the job. Empty if a `dirpath` does that."""
        self.differences: list[str] = []
        """From the newest snapshot that turned out to be another job's."""

    def note_defaults(self, trainer: Trainer) -> None:
        """Before each `ModelCheckpoint` has been set up, which gives it a `dirpath`."""
        self._unplaced += [
            each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint) and each.dirpath is None
        ]

    def identify(self, trainer: Trainer) -> None:
        """Before anything has been restored or tuned."""
        placed = [each for each in trainer.checkpoint_callbacks if each not in self._unplaced]
        self._folders = [folder for each in placed if (folder := getattr(each, "dirpath", None))]
        self.marks, self.differences = {}, []
        if self._folders:
            return
        module, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
        with strategies.whole_module(trainer) as whole:
            shapes = [(n, None if torch.nn.parameter.is_lazy(p) else p.shape) for n, p in whole.named_parameters()]
        if strategies.is_sharded(trainer):  # which may have added these wrappers itself
            shapes = [(name.replace(f"{RECOMPUTED}.", ""), shape) for name, shape in shapes]
        facts: dict[str, Any] = {"the folder for logs": _place(trainer), "the model": [type(module), shapes]}
        facts["the seed"] = os.environ.get("PL_GLOBAL_SEED")  # which `seed_everything` sets
        for owner, whose in [(module, "the"), (datamodule, "the data's")]:
            facts |= {f"{whose} hyperparameter {name}": value for name, value in getattr(owner, "hparams", {}).items()}
        self.marks = {name: _digest(_plain(value)) for name, value in facts.items()}

    def identify_data(self, trainer: Trainer) -> None:
        """Before training has started, this has to ask for the loaders one more time than Lightning does."""
        if not self.marks or _DATA in self.marks:
            return
        data = trainer.train_dataloader
        try:
            with rng.undisturbed():
                data = trainer.fit_loop._data_source.dataloader() if data is None else data
        except Exception as error:
            error.add_note('ckptd asks for the training data early, to find this job\'s "last". A dirpath avoids that.')
            raise
        self.marks[_DATA] = _digest([_loader(each) for each in flattened(data)])

    def job(self, trainer: Trainer) -> str:
        """All that identifies it, in one text."""
        self.identify_data(trainer)
        return repr([sorted(map(str, self._folders)), sorted(self.marks.items())])

    def has_saved(self, trainer: Trainer, read: Callable[[str], Any], *, by_a_job: bool) -> bool:
        """`read` gives an entry of a checkpoint, or None. Weights alone have neither marks nor callbacks."""
        # Whoever imports a file into a run means the run's jobs to go on from it, wherever it was trained.
        if not by_a_job and _is_from_a_file(read):
            return True
        if self.marks and (theirs := (read(OWN) or {}).get("job")):
            names = [name for name in self.marks | theirs if self.marks.get(name) != theirs.get(name)]
            self.differences = self.differences or names
            return not names
        folders = self._folders or [each.dirpath for each in trainer.checkpoint_callbacks if each in self._unplaced]
        states = (read("callbacks") or {}).values()
        return any(isinstance(state, dict) and state.get("dirpath", 0) in folders for state in states)

    def move_in(self, checkpoint: Mapping[str, Any]) -> None:
        """Go on in the checkpoint's folder. In a new one, `ModelCheckpoint` would forget which are the best."""
        for each in self._unplaced if self.marks and not _is_from_a_file(checkpoint.get) else ():
            each.dirpath = checkpoint["callbacks"].get(each.state_key, {}).get("dirpath") or each.dirpath


def _is_from_a_file(read: Callable[[str], Any]) -> bool:
    """The snapshots of ckptd 0.2 look the same, and so only their launch tells them from imports."""
    return "files" not in (read(OWN) or {}) and read("optimizer_states") is not None


def _place(trainer: Trainer) -> list[Any]:
    logger = trainer.logger
    folder = str((logger and logger.save_dir) or trainer.default_root_dir)
    # These two count their versions, so a name is the user's. Other loggers make names up.
    named = isinstance(logger, CSVLogger | TensorBoardLogger) and isinstance(logger.version, str)
    version = logger.version if logger and named else None
    return [folder if "://" in folder else os.path.realpath(folder), logger and logger.name, version]


def _plain(value: Any, depth: int = 0) -> Any:
    """What stays the same of a value from one process to the next."""
    if value is None or isinstance(value, numbers.Number | str | bytes | enum.Enum | os.PathLike):
        return str(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return _table(value)
    if hasattr(value, "__qualname__") or depth > 8:
        return getattr(value, "__qualname__", None)
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_plain(each, depth + 1))) for key, each in value.items())
    if isinstance(value, Sequence | Set):
        entries = [repr(_plain(each, depth + 1)) for each in value]
        return sorted(entries) if isinstance(value, Set) else entries
    return type(value).__qualname__


def _loader(loader: Any) -> Any:
    indices = getattr(own_sampler(loader), "indices", None) if isinstance(loader, DataLoader) else None
    return [_dataset(getattr(loader, "dataset", loader)), _table(indices, whole=True)]


def _dataset(data: Any, depth: int = 0) -> Any:
    """What tells one fold from another. No sample is fetched: that may open files, or take long."""
    if isinstance(data, IterableDataset) or sized_len(data) is None or depth > 8:
        return type(data).__qualname__
    if isinstance(data, Subset):
        return [_dataset(data.dataset, depth + 1), _table(data.indices, whole=True)]
    if isinstance(data, ConcatDataset):
        return [_dataset(each, depth + 1) for each in data.datasets]
    found = [type(data).__qualname__, len(data), _table(data), getattr(data, "_fingerprint", None)]
    for name, value in sorted(getattr(data, "__dict__", {}).items()):
        for each in value if isinstance(value, tuple) and len(value) != len(data) else [value]:
            if isinstance(each, Dataset):
                found.append((name, _dataset(each, depth + 1)))
                continue
            table = _table(getattr(each, "index", None) if hasattr(each, "iloc") else each)
            if table and len(each) == len(data):
                found.append((name, table))
    return found


def _table(rows: Any, *, whole: bool = False) -> str | None:
    """A digest of something with a row for each sample: of some rows, unless `whole`."""
    rows = rows.to_numpy() if hasattr(rows, "get_loc") else rows  # the index of a DataFrame
    if not isinstance(rows, list | tuple | range | torch.Tensor | np.ndarray) or getattr(rows, "ndim", 1) == 0:
        return None
    if whole:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # such as keys, or a list for each bucket
            numbered = torch.as_tensor(np.array(rows) if isinstance(rows, np.ndarray) else rows)
            return xxhash.xxh3_64_hexdigest(numbered.cpu().long().numpy().tobytes())
    return _digest([_row(rows[index]) for index in range(0, len(rows), -(-len(rows) // _SAMPLES) or 1)])


def _row(row: Any, depth: int = 0) -> Any:
    if isinstance(row, torch.Tensor | np.ndarray | np.generic):
        if isinstance(row, torch.Tensor) and (row.layout is not torch.strided or row.is_meta):
            return None
        flat = row.reshape(-1)
        return [_row(each, depth + 1) for each in flat[:: len(flat) // 8 + 1].tolist()]
    if isinstance(row, list | tuple | dict) and depth < 3:
        return [_row(each, depth + 1) for each in list(row.values() if isinstance(row, dict) else row[:8])[:8]]
    if isinstance(row, str | os.PathLike):
        return os.path.basename(row)  # files are copied to another folder for each job
    return row if isinstance(row, int | float) else None


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
