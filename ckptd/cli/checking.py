"""`verify` and `diff`."""

import shlex
from typing import TYPE_CHECKING

import click

from ckptd.cli.options import (
    complete_path,
    find_history,
    find_snapshot,
    json_option,
    one_ref,
    open_repository,
    paths_option,
    pick_id,
    quiet_option,
    ref_argument,
    store_option,
    subcommand,
)
from ckptd.cli.output import (
    Code,
    complain,
    counted,
    print_json,
    progress_bar,
    say,
    snapshot_json,
    styled,
)
from ckptd.errors import DamageError, NotFoundError, some
from ckptd.system.units import format_size

if TYPE_CHECKING:
    from ckptd.repository import Repository
    from ckptd.repository.snapshot import Snapshot
    from ckptd.tools.verify import Damage


@subcommand("verify")
@ref_argument("refs", "[REF...]", "RUN for all its snapshots, or RUN@... for one. Default: the whole store.")
@store_option
@click.option("--structure", is_flag=True, help="Check only metadata and object lengths, not the tensors' bytes.")
@json_option
@quiet_option
def verify(refs: tuple[str, ...], store: str | None, structure: bool, as_json: bool, quiet: bool) -> None:
    """Check every byte of a snapshot, a run or the store.

    Exits with 4 if anything is damaged.

    \b
    Example:
      ckptd verify gpt2@latest
    """
    from ckptd.tools import verify as checks

    repository = open_repository(store)
    snapshots, unreadable = _gather(repository, list(refs) or repository.runs())
    if not snapshots and not unreadable:
        raise NotFoundError(f"there is no committed snapshot to verify in {repository.store.url}; try: ckptd ls")
    results, total = [], sum(snapshot.bytes for snapshot in snapshots)

    def report(run: str, id: str, snapshot: "Snapshot | None", found: "list[Damage]") -> None:
        found = found + [checks.Damage(fault) for fault in filter(None, [unreadable.pop((run, id), None)])]
        facts = {"step": snapshot.step if snapshot else None, "bytes": snapshot.bytes if snapshot else None}
        results.append({"run": run, "id": id, **facts, "ok": not found, "damage": [one._asdict() for one in found]})
        if as_json or (quiet and not found):
            return
        about = f"  step {snapshot.step}" + "  (unhealthy: it holds NaN)" * (not snapshot.healthy) if snapshot else ""
        say(styled("damaged", fg="red") if found else styled("ok     ", fg="green"), f"  {run}@{id}{about}")
        for damage in found:
            say(f"  {damage.fault}")
            if damage.tensors:
                say(f"    tensors: {some(damage.tensors, 6)}")

    with progress_bar("verifying", quiet, total) as advance:
        for verdict in checks.verify(repository, snapshots, structure=structure, progress=advance):
            if verdict.deleted:
                complain(f"{verdict.snapshot} was deleted while it was being checked")
                continue
            snapshot = verdict.snapshot
            report(snapshot.run, snapshot.id, snapshot, verdict.damage)
            if bool(verdict.damage) != snapshot.damaged and (verdict.damage or not structure):
                repository.record_damage(snapshot.run, snapshot.id, mended=not verdict.damage)
    for run, id in list(unreadable):
        report(run, id, None, [])
    if as_json:
        print_json(results)
    if damaged := [f"{result['run']}@{result['id']}" for result in results if not result["ok"]]:
        # With the store, since a sound copy in the default one has the same id.
        remove = shlex.join(["ckptd", "rm", damaged[0], "--store", repository.store.url])
        raise DamageError(
            f"{len(damaged)} of {counted(len(results), 'snapshot')} damaged; "
            f"mend with cp --recheck from a copy, or try: {remove}"
        )
    if not results:
        raise NotFoundError("nothing was left to verify; tag a snapshot to keep it")
    if not as_json and not quiet:
        checked = "the structure of " * structure + counted(len(results), "snapshot")
        say(f"checked {checked}{f', {format_size(total)}' * (not structure)}: no damage")


def _gather(repository: "Repository", refs: list[str]) -> "tuple[list[Snapshot], dict[tuple[str, str], str]]":
    """The snapshots that were named, and by run and id what is wrong with their commits and late metrics."""
    snapshots, unreadable = {}, {}
    for ref in refs:
        history = find_history(repository, run := ref.partition("@")[0])
        ids = [pick_id(repository, ref)] if "@" in ref else [*(s.id for s in history.snapshots), *history.damaged]
        by_id = {snapshot.id: snapshot for snapshot in history.snapshots}
        for id in ids:
            if id in history.damaged:
                unreadable[run, id] = history.damaged[id]
            if id in by_id or id not in history.damaged:
                snapshots[run, id] = by_id.get(id) or find_snapshot(repository, f"{run}@{id}")
    return list(snapshots.values()), unreadable


@subcommand("diff")
@one_ref
@ref_argument("other", "OTHER", "Another REF. For the same run, @STEP or @TAG will do.")
@store_option
@click.option(
    "--other-store", metavar="STORE", shell_complete=complete_path, help="Where OTHER is. Default: the same store."
)
@paths_option
@click.option("--exit-code", is_flag=True, help="Exit with 6 if the items differ.")
@json_option
@quiet_option
def diff(
    ref: str,
    other: str,
    store: str | None,
    other_store: str | None,
    paths: tuple[str, ...],
    exit_code: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Show what differs between two snapshots, and by how much.

    \b
    Example:
      ckptd diff gpt2@800 @900 --path model
    """
    from ckptd.cli.entries import change_json, change_row, print_long_json, print_long_table
    from ckptd.reading.catalog import Catalog
    from ckptd.tools.diff import compare

    here = open_repository(store)
    there = here if other_store is None else open_repository(other_store)
    old = find_snapshot(here, ref)
    if other.isdecimal() and not there.ids(other):
        raise NotFoundError(f"there is no run {other!r}; for that step of {old.run}, write @{other}")
    new = find_snapshot(there, old.run * other.startswith("@") + other)
    with progress_bar("comparing", quiet) as update:
        result = compare(Catalog(here, old), Catalog(there, new), paths, update)
    if as_json:
        same = {"same_tensors": result.same_tensors, "same_values": result.same_values}
        sides = {"old": snapshot_json(old), "new": snapshot_json(new)}
        changes = map(change_json, result.changes)
        print_long_json({**sides, "changes": changes, **same, "rng_differs": result.rng_differs})
    elif not quiet:
        say(styled(f"{old} (step {old.step}) -> {new} (step {new.step})", bold=True))
        print_long_table(map(change_row, result.changes), "<<<<")
        same_text = f"{counted(result.same_tensors, 'tensor')} and {counted(result.same_values, 'value')} are the same"
        summary = counted(len(result.changes), "difference") if result.changes else "no differences"
        say(f"{summary}; {same_text}" + "; the RNG streams differ" * result.rng_differs)
    if exit_code and result.changes:
        raise click.exceptions.Exit(Code.DIFFERENT)
