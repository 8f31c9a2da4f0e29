"""`tag`, `untag`, `rm` and `prune`."""

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli.options import (
    argument,
    dry_run_option,
    find_history,
    find_snapshot,
    json_option,
    one_ref,
    open_repository,
    pick_id,
    quiet_option,
    ref_argument,
    store_option,
    subcommand,
)
from ckptd.cli.output import complain, counted, print_json, say, table
from ckptd.errors import CkptdError, NotFoundError, UsageError, printable, some
from ckptd.format import leases
from ckptd.format.keys import Ref, check_tag
from ckptd.system.units import format_size

if TYPE_CHECKING:
    from ckptd.repository import Repository
    from ckptd.repository.snapshot import Snapshot

Doomed = dict[str, Any]
"""A snapshot to delete, as JSON. One that is damaged or uncommitted has no step or size."""


@subcommand("tag")
@one_ref
@argument("name", "TAG", "A name for it, unique in its run.")
@store_option
@click.option("--force", "-f", is_flag=True, help="Move the tag from another snapshot.")
@dry_run_option
@json_option
@quiet_option
def tag(ref: str, name: str, store: str | None, force: bool, dry_run: bool, as_json: bool, quiet: bool) -> None:
    """Name a snapshot, and keep it from being pruned.

    \b
    Example:
      ckptd tag gpt2@best release
    """
    check_tag(name)
    repository = open_repository(store)
    snapshot = find_snapshot(repository, ref)
    holder = repository.other_holder(snapshot, name)
    if holder and not force:
        raise CkptdError(f"the tag {name!r} is on {snapshot.run}@{holder}; to move it, add --force")
    if not dry_run:
        repository.tag(snapshot, name)
    if as_json:
        print_json({"run": snapshot.run, "id": snapshot.id, "tag": name, "moved_from": holder, "dry_run": dry_run})
    elif not quiet:
        moved = f", instead of {holder}" if holder else ""
        say(f"{'would tag' if dry_run else 'tagged'} {snapshot} (step {snapshot.step}) as {name}{moved}")


@subcommand("untag")
@ref_argument("ref", "RUN@TAG", "Or RUN and TAG apart.")
@argument("name", "[TAG]", "If it is not given after the run.")
@store_option
@dry_run_option
@json_option
@quiet_option
def untag(ref: str, name: str | None, store: str | None, dry_run: bool, as_json: bool, quiet: bool) -> None:
    """Remove a tag. The snapshot stays, until it is pruned.

    \b
    Example:
      ckptd untag gpt2@release
    """
    run = Ref.parse(ref).run
    if name is None and "@" not in ref:
        raise UsageError(f"say which tag to remove, as in: ckptd untag {run}@TAG")
    wanted = check_tag(ref.partition("@")[2] if name is None else name)
    repository = open_repository(store)
    id = pick_id(repository, f"{run}@{wanted}")
    if name is not None and "@" in ref and pick_id(repository, ref) != id:
        raise NotFoundError(f"the tag {wanted!r} is not on {ref}, but on {run}@{id}")
    if not dry_run:
        repository.untag(run, wanted)
    if as_json:
        print_json({"run": run, "id": id, "tag": wanted, "dry_run": dry_run})
    elif not quiet:
        say(f"{'would remove' if dry_run else 'removed'} the tag {wanted} from {run}@{id}")


@subcommand("rm")
@ref_argument("refs", "REF...", "RUN@STEP, RUN@TAG and so on; RUN with --all.")
@store_option
@click.option("--all", "everything", is_flag=True, help="Delete every snapshot of each RUN, and end its jobs.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--force", "-f", is_flag=True, help="Also delete what is tagged, or may still be being written.")
@dry_run_option
@json_option
@quiet_option
def rm(
    refs: tuple[str, ...],
    store: str | None,
    everything: bool,
    yes: bool,
    force: bool,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Delete snapshots, after asking.

    \b
    Example:
      ckptd rm gpt2@100 gpt2@200
    """
    from ckptd.repository import removal

    if wrong := [ref for ref in refs if ("@" in ref) == everything]:
        run = Ref.parse(wrong[0]).run
        raise UsageError(f"name one snapshot, as in: ckptd rm {run}@latest; or the whole run: ckptd rm {run} --all")
    repository = open_repository(store)
    histories = {run: find_history(repository, run) for run in dict.fromkeys(Ref.parse(ref).run for ref in refs)}
    doomed: dict[tuple[str, str], Doomed] = {}
    for ref in refs:
        run = Ref.parse(ref).run
        history = histories[run]
        snapshots = {snapshot.id: snapshot for snapshot in history.snapshots}
        for id in repository.ids(run) if everything else [pick_id(repository, ref)]:
            state = "committed" if id in snapshots else "damaged" if id in history.damaged else "uncommitted"
            doomed[run, id] = _doomed(run, id, state, snapshots.get(id))

    def check() -> None:
        for run in () if force else histories:
            if tags := [f"{run}@{name}" for name, id in repository.tags(run) if (run, id) in doomed]:
                raise CkptdError(f"{some(tags)} would be lost; to delete a tagged snapshot, add --force")
            unsettled = [id for (of, id), one in doomed.items() if of == run and one["state"] == "uncommitted"]
            if busy := unsettled and set(unsettled).difference(removal.sweep(repository, run, dry_run=True)):
                raise CkptdError(f"{run}@{min(busy)} may still be being written; if it is not, add --force")

    check()
    if not dry_run:
        if not yes:
            _confirm(list(doomed.values()), repository.store.url)
            check()  # it may have been tagged while the question stood
        for run in histories if everything else ():
            removal.remove_launches(repository, run)  # first, so that no job finds the run empty and starts afresh
        for run in histories:
            removal.remove(repository, run, *(id for of, id in doomed if of == run))
    _report(list(doomed.values()), dry_run, as_json, quiet, listed=not (yes or dry_run))


@subcommand("prune")
@ref_argument("runs", "RUN...", "One run or several.")
@store_option
@click.option("--keep-last", type=int, metavar="N", help="Keep the newest N.")
@click.option("--keep-best", type=int, metavar="N", help="Keep the best N.")
@click.option("--keep-every", type=int, metavar="N", help="Keep the steps that are multiples of N.")
@click.option("--best", metavar="METRIC:min|max", help="What is best. Default: what the run has recorded.")
@click.option("--debris", is_flag=True, help="With no policy: only sweep up interrupted saves.")
@dry_run_option
@json_option
@quiet_option
def prune(
    runs: tuple[str, ...],
    store: str | None,
    keep_last: int | None,
    keep_best: int | None,
    keep_every: int | None,
    best: str | None,
    debris: bool,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Delete the snapshots that a policy does not keep.

    The latest, the best, the newest healthy and all tagged snapshots always stay. Each lineage, which is a fresh
    start with all that resumed from it, is pruned by itself. The debris of interrupted saves goes too.

    \b
    Example:
      ckptd prune gpt2 --keep-last 3 --keep-every 1000 --dry-run
    """
    from ckptd.repository import removal
    from ckptd.repository.retention import Policy, ranked, recorded_best

    policy = Policy(keep_last, keep_best, keep_every, best)
    if not policy.deletes and not debris:
        raise UsageError("say what to keep, with --keep-last, --keep-best or --keep-every; or sweep with --debris")
    repository = open_repository(store)
    for run in runs:
        snapshots = find_history(repository, run).snapshots
        rule = best or (keep_best and recorded_best(snapshots))
        if keep_best and not rule:
            raise UsageError(f"run {run!r} has not recorded what is best; add --best, like loss:min or acc:max")
        # Otherwise a slip in the metric's name would delete the very snapshots that were to be kept.
        if rule and not ranked(snapshots, rule):
            raise NotFoundError(f"run {run!r} has no healthy snapshot with a value for {rule!r}; try: ckptd ls {run}")
        if policy.deletes and not quiet and (lineages := len({snapshot.lineage for snapshot in snapshots})) > 1:
            complain(f"run {run!r} has {lineages} lineages, and the policy applies to each")
    doomed: list[Doomed] = []
    for run in dict.fromkeys(runs):
        if policy.deletes:
            _outwait_leases(repository, run)
        pruned = removal.prune(repository, run, policy, dry_run=dry_run, warn=complain, spared=_name_spared)
        doomed += [_doomed(run, snapshot.id, "committed", snapshot) for snapshot in pruned]
        doomed += [_doomed(run, id, "uncommitted", None) for id in removal.sweep(repository, run, dry_run=dry_run)]
    _report(doomed, dry_run, as_json, quiet)


def _outwait_leases(repository: "Repository", run: str) -> None:
    """A lease that looks old is a dead follower's, or comes from a slow clock. Only watching it can tell."""
    old = {lease for lease in repository.claims(run).leases if abs(time.time() - lease.time) > leases.TERM}
    if old:
        complain(f"waiting up to {leases.TERM:g} s to see whether a follower of run {run!r} is still alive")
    while old:
        time.sleep(leases.TERM / 60)
        old.intersection_update(repository.claims(run).leases)


def _name_spared(snapshots: list["Snapshot"]) -> None:
    if snapshots:
        complain(f"spared, since a follower holds a lease: {some(snapshots, 4)}")


def _doomed(run: str, id: str, state: str, snapshot: "Snapshot | None") -> Doomed:
    facts = {"step": snapshot and snapshot.step, "bytes": snapshot and snapshot.bytes}
    return {"run": run, "id": id, "state": state, **facts, "tags": snapshot.tags if snapshot else ()}


def _lines(doomed: list[Doomed]) -> list[str]:
    rows = [
        [
            f"{one['run']}@{one['id']}",
            f"step {one['step']}" if one["state"] == "committed" else one["state"],
            format_size(one["bytes"]) if one["state"] == "committed" else "",
            " ".join(one["tags"]),
        ]
        for one in doomed
    ]
    return table(rows, "<<><")


def _summary(doomed: list[Doomed]) -> str:
    unfinished = sum(one["state"] == "uncommitted" for one in doomed)
    size = format_size(sum(one["bytes"] or 0 for one in doomed))
    pieces = [f"{counted(len(doomed) - unfinished, 'snapshot')} ({size})"] * (len(doomed) > unfinished)
    return " and ".join(pieces + [counted(unfinished, "unfinished save")] * bool(unfinished)) or "nothing"


def _confirm(doomed: list[Doomed], url: str) -> None:
    print(
        *_lines(doomed), printable(f"Delete {_summary(doomed)} from {url}? [y/N] "), sep="\n", end="", file=sys.stderr
    )
    sys.stderr.flush()
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise UsageError("nobody answered, so nothing was deleted; to delete without asking, add --yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise CkptdError("nothing was deleted")


def _report(doomed: list[Doomed], dry_run: bool, as_json: bool, quiet: bool, listed: bool = False) -> None:
    if as_json:
        print_json({"removed": doomed, "dry_run": dry_run})
    elif not quiet:
        print(
            *([] if listed else _lines(doomed)),
            f"{'would delete' if dry_run else 'deleted'} {_summary(doomed)}",
            sep="\n",
        )
