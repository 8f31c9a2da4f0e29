"""Turning other tools' checkpoints into snapshots. No code from a file is ever run."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ckptd.errors import DamageError, printable, some
from ckptd.format import keys
from ckptd.repository import Repository, removal
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store, store_url
from ckptd_client.convert import saving
from ckptd_client.convert.counters import counters, take_records
from ckptd_client.convert.files.detect import read_checkpoint
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.items import into_items
from ckptd_client.convert.named_optimizers import tie_optimizers
from ckptd_client.open_run import OpenRun

__all__ = ["Imported", "import_checkpoint"]


@dataclass(frozen=True)
class Imported:
    snapshot: Snapshot
    notes: list[str]
    """Whatever was renamed, assumed or left out."""


def import_checkpoint(
    path: str | os.PathLike[str],
    run: str,
    *,
    store: Location = None,
    item: str | None = None,
    step: int | None = None,
    epoch: int | None = None,
    keep_names: bool = False,
    exclude: str | Iterable[str] = (),
    force: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Imported:
    """Save a `torch.save` file, safetensors or a DCP folder as the latest snapshot of `run`.

    Args:
        item: Store the whole file as one item of this name. By default a bare state_dict becomes `model`, and any
            other dict gives an item for each of its entries.
        step: How many steps are complete, in place of what the file says.
        epoch: The same for epochs.
        keep_names: Rename no items, drop no wrapper names, and keep the step, epoch and loss as items too.
        exclude: Globs for paths in the file that are left out, such as `"hyper_parameters"`.
        force: Import even if a job has opened the run, or if its latest snapshot is further along. A job that is
            still training in the run can then save no more.
        progress: Told of the bytes stored so far, and of their total.
    """
    keys.check_run(run)
    url = store_url(store)
    repository = Repository(open_store(url))
    if not force:
        saving.check_no_job(repository, run)
    inputs = Inputs(Path(os.path.expanduser(path)), [exclude] if isinstance(exclude, str) else list(exclude))
    saved = read_checkpoint(inputs, str(path))
    inputs.note_exclusions()
    step, epoch = counters(inputs.trainer_state or saved, inputs.notes, step, epoch)
    state = into_items(saved, inputs, item, keep_names)
    metrics = {} if keep_names or item is not None else take_records(state, step, epoch, inputs.notes)
    tie_optimizers(state, inputs.notes, keep_names)
    if not force:
        saving.check_order(repository, run, step, epoch)
    with OpenRun(run, url, overlap="none") as opened:
        repository.mark_import(run, opened.link.launch)
        if not force:  # a job may have started while the file was being read
            saving.check_no_job(repository, run)
        with saving.reporting(repository, run, inputs.bytes, progress) if progress else contextlib.nullcontext():
            pending = opened.save(state, step, epoch, metrics, rng=False)  # this process's are not the training's
            rewritten = inputs.rewritten()  # the tensors have only now been read from the files
            snapshot = pending.wait()
    if rewritten:
        removal.remove(repository, run, snapshot.id)
        raise DamageError(f"{some(rewritten)} changed while it was being imported; import a copy that no job writes to")
    return Imported(snapshot, [printable(note) for note in dict.fromkeys(inputs.notes + snapshot.notes)])
