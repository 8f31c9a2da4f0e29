"""`cp`, `import` and `export`. Only the last two load torch."""

import os
from typing import TYPE_CHECKING

import click

from ckptd.cli.options import (
    argument,
    complete_path,
    dry_run_option,
    find_history,
    find_snapshot,
    json_option,
    one_ref,
    open_repository,
    quiet_option,
    store_option,
    subcommand,
)
from ckptd.cli.output import complain, counted, print_json, progress_bar, say, snapshot_json
from ckptd.errors import DamageError, NotFoundError, UsageError, some
from ckptd.system.units import format_size, parse_size

if TYPE_CHECKING:
    from ckptd.tools.copy import Copied


@subcommand("cp")
@one_ref
@argument("run", "[RUN]", "The target run. Default: the same name.")
@store_option
@click.option("--to", metavar="STORE", shell_complete=complete_path, help="The target store. Default: the same store.")
@click.option("--all", "everything", is_flag=True, help="Copy every snapshot of the run.")
@click.option("--recheck", is_flag=True, help="Read every byte of copies that exist already, and mend them.")
@click.option("--force", "-f", is_flag=True, help="Take over the target run from any job that is training in it.")
@dry_run_option
@json_option
@quiet_option
def cp(
    ref: str,
    run: str | None,
    store: str | None,
    to: str | None,
    everything: bool,
    recheck: bool,
    force: bool,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Copy snapshots to another store or run.

    Every byte is verified, and the commit is written last. After an interruption, the same command goes on.

    \b
    Example:
      ckptd cp gpt2@best --to s3://bucket/archive
    """
    from ckptd.repository import Repository
    from ckptd.stores import open_store
    from ckptd.tools.copy import RunCopy

    if run is not None and "/" in run:
        raise UsageError(f"{run!r} is not a run name; for another store, try: ckptd cp {ref} --to {run}")
    if everything and "@" in ref:
        raise UsageError(f"--all takes a run, as in: ckptd cp {ref.partition('@')[0]} --all")
    source = open_repository(store)
    target = source if to is None else Repository(open_store(to))
    history = find_history(source, ref) if everything else None
    snapshots = history.snapshots if history and history.snapshots else [find_snapshot(source, ref)]
    run = snapshots[0].run if run is None else run
    copying = RunCopy(source, snapshots, target, run, force=force)
    damage = list(history.damaged.values()) if history else []
    for fault in damage:
        complain(fault)
    done = []
    with progress_bar("copying", quiet or dry_run, sum(snapshot.bytes for snapshot in snapshots)) as advance:
        for copied in copying.plan if dry_run else copying.run(recheck=recheck, progress=advance):
            if copied.error and not everything:
                raise copied.error
            if copied.error:
                complain(f"{copied.source} was not copied: {copied.error}")
                damage += [str(copied.error)] * isinstance(copied.error, DamageError)
                continue
            done.append(copied)
            if not as_json and not quiet:
                say(_describe_copy(copied, run, dry_run))
            for note in copied.notes:
                complain(note)
    if as_json:
        print_json({"store": target.store.url, "run": run, "copies": [*map(_copy_json, done)], "dry_run": dry_run})
    elif done and not dry_run and not quiet:
        written = format_size(sum(copied.written_bytes for copied in done))
        say(f"wrote {written} to {target.store.url}; the latest of {run} there is {find_snapshot(target, run).id}")
    if damage:
        raise DamageError(f"the source is damaged in {counted(len(damage), 'place')}; try: ckptd verify {ref}")
    if not done:
        raise NotFoundError("every snapshot was deleted before it could be copied; tag a snapshot to keep it")


def _describe_copy(copied: "Copied", run: str, dry_run: bool) -> str:
    if copied.existed:
        verb = "mended" if copied.written_bytes else "already there"
    else:
        verb = "would copy" if dry_run else "copied"
    source = copied.source
    renamed = f" -> {run}@{copied.id}" * ((run, copied.id) != (source.run, source.id))
    return f"{verb}: {source}{renamed} (step {source.step}, {format_size(source.bytes)})"


def _copy_json(copied: "Copied") -> dict[str, object]:
    facts = {"existed": copied.existed, "written_bytes": copied.written_bytes, "notes": copied.notes}
    return {"source": str(copied.source), "id": copied.id, "step": copied.source.step, **facts}


@subcommand("import")
@argument("path", "FILE", "A checkpoint's file, index or folder, as a path or a URL.", shell_complete=complete_path)
@argument("run", "RUN", "The run that gets the snapshot.")
@store_option
@click.option("--item", metavar="NAME", help="Store all of the file as one item.")
@click.option("--step", type=int, metavar="N", help="Default: the file's, else 0.")
@click.option("--epoch", type=int, metavar="N", help="Default: the file's.")
@click.option(
    "--keep-names", is_flag=True, help="Keep every entry as an item under its name, and prefixes like 'module.'."
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out this path of the file. Repeatable.")
@click.option("--force", "-f", is_flag=True, help="Take over a run that a job has opened, or that is further along.")
@json_option
@quiet_option
def import_(
    path: str,
    run: str,
    store: str | None,
    item: str | None,
    step: int | None,
    epoch: int | None,
    keep_names: bool,
    exclude: tuple[str, ...],
    force: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Make a snapshot of another tool's checkpoint.

    It reads torch.save, Lightning and safetensors files, and the folders of DCP, DeepSpeed and the Hugging Face
    Trainer. No code from them is run.

    \b
    Example:
      ckptd import old/epoch-9.pt gpt2
    """
    if os.path.isfile(run) and os.path.splitext(run)[1]:  # as when a glob has matched two files
        raise UsageError(f"{run!r} is a file, not a run; give one FILE, and then the RUN that gets it")
    from ckptd_client.importing import import_checkpoint

    with progress_bar("importing", quiet) as update:
        done = import_checkpoint(
            path,
            run,
            store=store,
            item=item,
            step=step,
            epoch=epoch,
            keep_names=keep_names,
            exclude=exclude,
            force=force,
            progress=update,
        )
    snapshot, notes = done.snapshot, done.notes
    for note in notes:
        complain(note)
    if as_json:
        print_json(snapshot_json(snapshot) | {"notes": notes})
    elif not quiet:
        say(f"imported {path} as {snapshot} (step {snapshot.step}, {format_size(snapshot.bytes)})")


@subcommand("export")
@one_ref
@argument(
    "target", "FILE", "NAME.pt, NAME.safetensors or NAME.zarr. For hf, a folder or a URL.", shell_complete=complete_path
)
@store_option
@click.option("--format", metavar="pt|safetensors|zarr|hf", help="Default: by the suffix.")
@click.option("--item", "items", multiple=True, metavar="NAME", help="Only this item. Repeatable.")
@click.option("--dtype", metavar="DTYPE", help="Cast floating-point tensors, as to bfloat16.")
@click.option("--rank", type=int, metavar="N", help="Whose values to take, where ranks differ.")
@click.option("--max-shard-size", metavar="SIZE", help="Split safetensors into files of this size, with an index.")
@click.option("--force", "-f", is_flag=True, help="Replace what is at FILE.")
@json_option
@quiet_option
def export(
    ref: str,
    target: str,
    store: str | None,
    format: str | None,
    items: tuple[str, ...],
    dtype: str | None,
    rank: int | None,
    max_shard_size: str | None,
    force: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Write a snapshot as .pt, safetensors, Zarr or a Hugging Face folder.

    \b
    Example:
      ckptd export gpt2@best release --format hf --dtype bfloat16
    """
    from ckptd.export import export as write

    snapshot = find_snapshot(open_repository(store), ref)
    with progress_bar("exporting", quiet) as update:
        done = write(
            str(snapshot),
            target,
            store=store,
            format=format,
            items=items,
            dtype=dtype,
            rank=rank,
            max_shard_bytes=None if max_shard_size is None else parse_size(max_shard_size),
            force=force,
            progress=update,
        )
    for note in done.notes:
        complain(note)
    if as_json:
        paths = [str(path) for path in done.paths]
        print_json({"paths": paths, "bytes": done.bytes, "left_out": done.left_out, "notes": done.notes})
        return
    for what in done.left_out:
        complain(f"left out: {what}")
    if not quiet:
        say(f"wrote {some(done.paths, 4)} ({format_size(done.bytes)})")
