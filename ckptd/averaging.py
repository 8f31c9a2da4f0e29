"""Saving the mean of several snapshots' weights as a snapshot. This is a way in: it joins the reader to a daemon."""

import contextlib
import importlib
import logging
import math
import numbers
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ckptd.connection.stream import Stream
from ckptd.errors import NotFoundError, UsageError, some
from ckptd.format import keys
from ckptd.format.meshes import as_runs
from ckptd.format.metadata import Part
from ckptd.repository import Repository
from ckptd.repository.commit import Header
from ckptd.repository.leasing import Holder
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store

__all__ = ["average"]

log = logging.getLogger("ckptd")


def average(
    refs: str | Iterable[str | Snapshot],
    *,
    into: str | None = None,
    last: int | None = None,
    weights: Iterable[float] | None = None,
    items: str | Iterable[str] = (),
    store: Location = None,
    progress: Callable[[int], object] = int,
) -> Snapshot:
    """Save the mean of the weights of `refs`, or of the `last` snapshots of one run, as the latest of the run `into`.

    Args:
        into: A run that no job has used. By default the newest input's, with "-average" added.
        weights: One number above 0 for each input, with `last` from the oldest on. They need not add up to 1.
        items: By default the modules, and whatever else is a dict of tensors.
        progress: Told of the bytes as they are made.
    """
    repository = Repository(open_store(store))
    wanted = [refs] if isinstance(refs, str | Snapshot) else list(refs)
    found = [repository.resolve(keys.Ref.parse(r)) for r in wanted] if last is None else _last(repository, wanted, last)
    shares = _checked(found, weights)
    one_run = len({snapshot.run for snapshot in found}) == 1
    inputs = sorted(shares, key=lambda each: keys.order(each[0].id) if one_run else (each[0].created,))
    newest = inputs[-1][0]
    run = keys.check_run(f"{newest.run}-average" if into is None else into)
    _check_no_job(repository, run)
    with contextlib.ExitStack() as stack:
        for source in {snapshot.run for snapshot in found}:
            holder = stack.enter_context(Holder(repository.store, source))
            holder.cover("at", [snapshot.id for snapshot in found if snapshot.run == source])
        stream = stack.enter_context(Stream(run, repository.store.url, meanwhile=_import_arithmetic))
        from ckptd.tools.average.packing import Average

        names = [*dict.fromkeys([items] if isinstance(items, str) else items)]
        made, launch = Average(repository, inputs, names, progress), stream.open()
        repository.mark_import(run, launch)
        _check_no_job(repository, run)  # one may have started meanwhile
        table, no_rng = msgspec.Raw(msgspec.json.encode(made.table)), msgspec.Raw(b"null")
        part = Part(0, newest.step, stream.arrays(made.nbytes), table, made.items, no_rng, [as_runs([0])])
        header = Header(lineage=launch, epoch=newest.epoch, world_size=1)
        result = Snapshot(run, stream.save(part, msgspec.json.encode(header), made.fill))
    for note in dict.fromkeys([*(note for catalog in made.catalogs for note in catalog.notes()), *result.notes]):
        log.warning("ckptd: %s", note)
    return result


def _import_arithmetic() -> None:
    """With NumPy, that takes about half as long as a daemon does to start."""
    importlib.import_module("ckptd.tools.average.packing")


def _last(repository: Repository, refs: Sequence[str | Snapshot], count: int) -> list[Snapshot]:
    """Those that led up to a snapshot: not what a rollback abandoned, nor an earlier start under the same name."""
    if len(refs) != 1 or type(count) is not int or count < 1:
        raise UsageError("--last takes one run, and a whole number above 0")
    line = [end := repository.resolve(keys.Ref.parse(refs[0]))]
    history, jobs = repository.history(end.run), repository.job_launches(end.run)

    def leads_to(snapshot: Snapshot, later: Snapshot) -> bool:
        launch, parent = keys.launch_of(later.id), later.commit.parent
        if launch not in jobs or (keys.launch_of(snapshot.id), snapshot.commit.parent) == (launch, parent):
            return True  # each import is a lineage of its own
        return bool(parent and snapshot.lineage == later.lineage and keys.order(snapshot.id) <= keys.order(parent))

    for snapshot in reversed(history.snapshots):
        if len(line) < count and keys.order(snapshot.id) < keys.order(end.id) and leads_to(snapshot, line[-1]):
            line.append(snapshot)
    for id in history.damaged:
        if keys.order(line[-1].id) < keys.order(id) < keys.order(end.id):
            raise UsageError(f"{end.run}@{id} is damaged; name the snapshots to average")
    if len(line) < count:
        raise NotFoundError(f"only {len(line)} of {count} snapshots up to {end} are there; try: ckptd ls {end.run}")
    return line[::-1]


def _checked(snapshots: list[Snapshot], weights: Iterable[float] | None) -> list[tuple[Snapshot, float]]:
    """Each with its weight, scaled so that the largest is 1."""
    given = [1.0] * len(snapshots) if weights is None else list(weights)
    if len(snapshots) < 2 or len(set(map(str, snapshots))) < len(snapshots):
        raise UsageError(f"an average takes two or more different snapshots, not: {some(snapshots)}; or try --last N")
    if len(given) != len(snapshots) or not all(isinstance(w, numbers.Real) and 0 < w < math.inf for w in given):
        raise UsageError(f"give a weight above 0 for each of the {len(snapshots)} snapshots, not: {some(given)}")
    for snapshot in snapshots:
        if not snapshot.healthy:
            raise UsageError(f"{snapshot} cannot be averaged, since it is {snapshot.notes[0]}")
    return [(snapshot, float(weight / max(given))) for snapshot, weight in zip(snapshots, given, strict=True)]


def _check_no_job(repository: Repository, run: str) -> None:
    if repository.job_launches(run):
        raise UsageError(
            f"a job has used run {run!r}, and would resume from the average, or fail at its next save. "
            "Choose another run with --into"
        )
