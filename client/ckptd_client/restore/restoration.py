"""Restoring a snapshot into live objects, on all ranks together."""

import contextlib
import logging
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ckptd.errors import CkptdError, MismatchError, some
from ckptd.format.decoder import blaming
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.reader import check_matches, content_digests
from ckptd.repository import Repository
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.ranks import Ranks
from ckptd_client.restore.match.findings import Match, Options
from ckptd_client.restore.match.state import match_state, match_streams
from ckptd_client.restore.relay import Relay
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.runtime.tensors import Footprint
from ckptd_client.state import rng

if TYPE_CHECKING:
    from ckptd.connection.cache import DaemonCache

log = logging.getLogger("ckptd")

_DOING = "reach the same point of restore"


@dataclass(frozen=True)
class Restored:
    step: int
    epoch: int | None
    metrics: dict[str, float]
    snapshot: Snapshot
    notes: list[str]
    """Whatever was renamed, cast or skipped, or made the resume inexact."""


class Restoration:
    """One call's attempts to fill a state. `place` is this rank and the world size."""

    def __init__(
        self,
        repository: Repository,
        ranks: Ranks,
        place: tuple[int, int],
        state: MutableMapping[str, Any],
        options: Options,
    ) -> None:
        self._repository, self._ranks, self._place = repository, ranks, place
        self._state, self._options = state, options
        self.written: set[str] = set()
        """The live tensors that a failed attempt may have changed."""
        self.footprint: Footprint | None = None
        """That of this rank's part, once it has been restored at the same world size."""

    @collection_paused()
    def attempt(
        self, snapshot: Snapshot, notes: list[str], cache: "DaemonCache | None" = None, held: Repository | None = None
    ) -> Restored:
        """`held` is where to read a hold."""
        with rng.undisturbed():
            with self._ranks.sharing() as fetch:
                repository = held or self._repository
                match = self._match(repository, self._read_ahead(Parts(repository, snapshot, fetch)), cache)
            catalog, reading, targets = match.filler.catalog, match.filler.reading, match.filler.targets
            if cache and self._ranks.size > 1:
                cache.locate(span for span, _ in reading.spans())
            self.written |= match.written
            try:
                with contextlib.closing(Relay(self._ranks, catalog, reading, cache, _DOING)) as relay:
                    self._ranks.together(lambda: match.filler.uploads.run(reading, relay.run), _DOING, slow=True)
            except CkptdError as error:
                error.add_note("The live state may have been overwritten in part; do not train on it.")
                raise
            torch.autograd.graph.increment_version([tensor for tensor in targets if not tensor.is_inference()])
        self._ranks.together(lambda: self._apply(match), _DOING)
        if catalog.rank is not None:
            self.footprint = Footprint(
                [a.nbytes for a in catalog.parts[catalog.rank].arrays.values() if a.nbytes], match.filler.devices
            )
        notes = list(dict.fromkeys(notes + snapshot.notes + match.filler.notes))
        return Restored(snapshot.step, snapshot.epoch, snapshot.metrics, snapshot, notes)

    def _read_ahead(self, parts: Parts) -> Parts:
        """Each document is read by one rank, and left where the few others that want it will find it."""
        if (ranks := self._ranks).size > 1:
            ranks.together(lambda: 0 if ranks.rank else len(parts.digests), _DOING, slow=True)
            ranks.together(lambda: parts.read_ahead(range(ranks.rank, len(parts), ranks.size)), _DOING, slow=True)
        return parts

    def _match(self, repository: Repository, parts: Parts, cache: "DaemonCache | None") -> Match:
        """Check the whole match, on every rank, before anything changes."""
        found: list[Match] = []

        def match_here() -> tuple[dict[str, list[str]], list[str]]:
            rank = self._place[0] if len(parts) == self._place[1] else None
            with blaming_malformed(catalog := Catalog(repository, parts.snapshot, rank, parts)):
                found.append(
                    match_state(catalog, self._state, self._options, self._place, collective=self._ranks.size > 1)
                )
                if self._options.rng:
                    match_streams(found[0], self._place)
            if cache:
                cache.locate(span for span, _ in found[0].filler.reading.spans())
            return found[0].unclaimed, list(self._state)

        reports = self._ranks.together(match_here, _DOING).distinct
        match = found[0]
        for item, names in match.unclaimed.items():
            everywhere = set(names).intersection(*(other[item] for other, _ in reports if item in other))
            match.unmatched([name for name in names if name in everywhere], "in the snapshot but not here")
        if stale := self.written - match.written:
            match.problem(f"a damaged snapshot was read into {some(sorted(stale))}, which this one does not cover")
        self._ranks.together(lambda: _raise_problems(match), _DOING)
        self._check_copies(match.filler.catalog)
        _add_notes(match, {name for _, names in reports for name in names})
        return match

    def _check_copies(self, catalog: Catalog) -> None:
        """Copies that must be equal are hashed once in the job, not once by each rank."""
        ranks = self._ranks
        mine = [(source.rank, source.name) for _, copies in catalog.must_match for source in copies]
        wanted = sorted({(rank, name) for each in ranks.gather(mine, _DOING).distinct for rank, name in each})
        if not wanted:
            return
        share = wanted[len(wanted) * ranks.rank // ranks.size : len(wanted) * (ranks.rank + 1) // ranks.size]
        hashed = ranks.together(
            lambda: content_digests(catalog, [catalog.source_in(name, rank) for rank, name in share]), _DOING, slow=True
        )
        digests = dict(zip(wanted, (digest for each in hashed for digest in each), strict=True))

        def look_up(_: Catalog, sources: Sequence[Source]) -> list[str]:
            return [digests[source.rank, source.name] for source in sources]

        ranks.together(lambda: check_matches(catalog, look_up), _DOING)

    def _apply(self, match: Match) -> None:
        changes = [("a generator or a tensor subclass", update) for update in match.filler.updates] + match.changes
        # They refer to the match. As a cycle, it would hold on to the tensors and keep the next save from deferring.
        match.changes.clear()
        with contextlib.nullcontext() if self._options.rng else rng.undisturbed():
            with match.shown.in_place():
                for name, change in changes:
                    try:
                        change()
                    except Exception as error:
                        raise MismatchError(
                            f"{name} would not take its saved state, and the other items are restored in part: "
                            f"{error!r}"
                        ) from error
            for work in match.shown.after_restore:
                work()


def blaming_malformed(catalog: Catalog) -> contextlib.AbstractContextManager[None]:
    """A tree of the wrong shape fails in any number of ways. It is not called damage, which would be passed over,
    because the live objects' own methods can fail in the same ways."""
    return blaming(f"cannot match {catalog.snapshot} with the state", MismatchError)


def _raise_problems(match: Match) -> None:
    remedy = "Leave things out with exclude=[...]; strict=False allows missing and unexpected names"
    match.filler.raise_problems("does not fit the state", remedy)


def _add_notes(match: Match, live_items: set[str]) -> None:
    catalog = match.filler.catalog
    match.filler.notes += catalog.notes()
    if match.skipped:
        match.note(f"excluded: {some(dict.fromkeys(match.skipped))}")
    if left := [name for name in catalog.outer_items if name not in live_items and not match.excludes(name)]:
        match.note(f"saved but not restored: {some(left)}")
    if idle := [pattern for pattern in match.options.exclude if pattern not in match.used_patterns]:
        match.note(f"exclude matches nothing: {some(idle)}")


def announce(restored: Restored, verb: str, rank: int) -> None:
    """Warnings, since that is all that Python shows by default. The other ranks mostly have the same to say."""
    level, held = logging.INFO if rank else logging.WARNING, "" if restored.snapshot.committed else ", from a hold"
    log.log(level, "ckptd: %s %s at step %d%s", verb, restored.snapshot, restored.step, held)
    for note in restored.notes:
        log.log(level, "ckptd: %s", note)
