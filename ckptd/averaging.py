"""Saving the mean of several snapshots' weights as a snapshot. This is a way in: it joins the reader to a daemon."""

import bisect
import contextlib
import logging
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ckptd.connection.stream import Stream
from ckptd.errors import NotFoundError, UsageError, some
from ckptd.format import keys
from ckptd.format.dtypes import DTYPES
from ckptd.format.meshes import as_runs
from ckptd.format.metadata import Item, Part, Piece, Table, Tensor
from ckptd.format.values import Encoder
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.repository.commit import Header
from ckptd.repository.leasing import Holder
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store
from ckptd.tools.average.matching import Output, match, weight_items
from ckptd.tools.average.means import Means

__all__ = ["SOURCES", "average"]

log = logging.getLogger("ckptd")

SOURCES = "averaged_from"
"""The item that lists each input's ref, step and weight."""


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
        catalogs = [Catalog(repository, snapshot) for snapshot, _ in inputs]
        for catalog in catalogs:  # or memory would grow with the number of inputs
            catalog.buffers = catalogs[0].buffers
        names = [*dict.fromkeys([items] if isinstance(items, str) else items)] or weight_items(catalogs[-1])
        if not names or SOURCES in names:
            raise UsageError(f"choose the weights of {newest} with --item, among {some(catalogs[-1].items)}")
        described, outputs = match(catalogs, [weight for _, weight in inputs], names)
        described[SOURCES] = _sources(inputs)
        stream = stack.enter_context(Stream(run, repository.store.url))
        repository.mark_import(run, stream.launch)
        _check_no_job(repository, run)  # one may have started meanwhile
        packed = _Packed(outputs, progress)
        table, no_rng = msgspec.Raw(msgspec.json.encode(packed.table)), msgspec.Raw(b"null")
        part = Part(0, newest.step, stream.arrays(packed.nbytes), table, described, no_rng, [as_runs([0])])
        header = Header(lineage=stream.launch, epoch=newest.epoch, world_size=1)
        result = Snapshot(run, stream.save(part, msgspec.json.encode(header), packed.fill))
    for note in dict.fromkeys([*(note for catalog in catalogs for note in catalog.notes()), *result.notes]):
        log.warning("ckptd: %s", note)
    return result


class _Packed:
    """The tensors end to end, in an array for each dtype."""

    def __init__(self, outputs: list[Output], progress: Callable[[int], object]) -> None:
        self.table, self.nbytes = Table({}), defaultdict[str, int](int)
        self._starts = defaultdict[str, list[tuple[int, int, Output]]](list)
        self._means, self._progress = Means(), progress
        for output in outputs:
            old, size = output.tensor, DTYPES[output.tensor.dtype].size
            start, count = self.nbytes[old.dtype] // size, math.prod(old.shape)
            self.table.tensors[output.name] = Tensor(
                old.dtype,
                old.shape,
                (Piece(start),) if count else (),
                role=old.role,
                device=old.device,
                strides=old.strides,
                health=old.health,
            )
            self._starts[old.dtype].append((start, start + count, output))
            self.nbytes[old.dtype] += count * size

    def fill(self, dtype: str, offset: int, buffer: memoryview) -> None:
        low, high = (edge // DTYPES[dtype].size for edge in (offset, offset + len(buffer)))
        placed = self._starts[dtype]
        first = bisect.bisect_right(placed, low, key=lambda each: each[1])
        within = placed[first : bisect.bisect_left(placed, high, key=lambda each: each[0])]
        stretches = [(each.terms, max(low - start, 0), min(high, stop) - start) for start, stop, each in within]
        self._means.fill(dtype, stretches, buffer)
        self._progress(len(buffer))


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


def _sources(inputs: list[tuple[Snapshot, float]]) -> Item:
    total = sum(weight for _, weight in inputs)
    listed = [{"ref": str(snapshot), "step": snapshot.step, "weight": weight / total} for snapshot, weight in inputs]
    return Item("value", msgspec.Raw(msgspec.json.encode(Encoder().encode(listed, SOURCES))), "builtins.list")
