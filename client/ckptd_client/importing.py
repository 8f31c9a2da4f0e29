"""Turning other tools' checkpoints into snapshots. No code from a file is ever run."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ckptd.errors import DamageError, UsageError, printable, some
from ckptd.format import keys
from ckptd.repository import Repository, removal
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store, store_url
from ckptd_client.convert import saving
from ckptd_client.convert.files.detect import DCP_FILES
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.files.remote import Mirror
from ckptd_client.convert.sources import read_source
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
    """Save another tool's checkpoint as the latest snapshot of `run`.

    Args:
        path: A path or an fsspec URL: of a `torch.save`, Lightning or safetensors file, or of a folder of DCP's,
            DeepSpeed's or the Hugging Face Trainer's.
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
    if "\0" in (text := os.fspath(path)):
        raise UsageError(f"{text!r:.200} is not a path")
    text = unquote(urlsplit(text).path) if text.startswith("file://") else os.path.expanduser(text)
    with Mirror(text, DCP_FILES) if "://" in text else contextlib.nullcontext() as mirror:
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        inputs = Inputs(mirror.path if mirror else Path(text), patterns, mirror=mirror)
        state, step, epoch, metrics, extras = read_source(inputs, item, step, epoch, keep_names)
    # What was fetched has lost its names by now, and stays mapped. So a kill leaves nothing behind.
    notes = list(map(mirror.reworded, inputs.notes)) if mirror else inputs.notes
    if not force:
        saving.check_order(repository, run, step, epoch)
    with OpenRun(run, url, overlap="none") as opened:
        repository.mark_import(run, opened.link.launch)
        if not force:  # a job may have started while the file was being read
            saving.check_no_job(repository, run)
        with saving.reporting(repository, run, inputs.bytes, progress) if progress else contextlib.nullcontext():
            pending = opened.save(state, step, epoch, metrics, amend=extras.amend)
            rewritten = inputs.rewritten()  # the tensors have only now been read from the files
            snapshot = pending.wait()
    if rewritten:
        removal.remove(repository, run, snapshot.id)
        raise DamageError(f"{some(rewritten)} changed while it was being imported; import a copy that no job writes to")
    return Imported(snapshot, [printable(note) for note in dict.fromkeys(notes + snapshot.notes)])
