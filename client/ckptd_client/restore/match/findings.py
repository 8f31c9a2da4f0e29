"""What the match of a live state against a snapshot has found so far. Nothing live changes until it is complete."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from ckptd.errors import UsageError, some
from ckptd.system import globs
from ckptd_client.restore.filler import Filler
from ckptd_client.runtime import fsdp
from ckptd_client.state.adapters.shown import Shown


class Options(NamedTuple):
    exclude: tuple[str, ...]
    strict: bool
    rng: bool

    @classmethod
    def of(cls, exclude: str | Iterable[str], strict: bool, rng: bool) -> "Options":
        patterns = (exclude,) if isinstance(exclude, str) or not isinstance(exclude, Iterable) else tuple(exclude)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise UsageError(f"exclude takes globs such as 'model/head.*', not {exclude!r:.100}")
        return cls(patterns, strict, rng)


class Match(msgspec.Struct, dict=True):
    """What has been found, and what is to be done."""

    filler: Filler
    shown: Shown
    options: Options
    modules: Collection[str]
    """The names of the live modules."""
    collective: bool
    """Whether the other ranks take part, and so claim their own pipeline stages."""
    places: dict[str, str] = {}
    """By name, the path of each item that lies inside another."""
    changes: list[tuple[str, Callable[[], object]]] = []
    """What to do for each item once the tensors have been read."""
    unclaimed: dict[str, list[str]] = {}
    """By item, the saved names that this rank has no use for. Another rank may have."""
    written: set[str] = set()
    """The live tensors that are filled in place, and that a later restore might leave as they are."""
    parameter_keys: dict[int, list[str]] = {}
    """Every name of each live parameter, by `id`."""
    sharers: dict[int, frozenset[int]] = {}
    """The ranks over which DDP replicates a live parameter, by `id`."""
    cast_from: dict[int, str] = {}
    """By `id`, the saved dtype of each live tensor that has another."""
    resized: set[int] = set()
    """By `id`, the live tensors to which a module's own loader may give another shape."""
    renamed: set[str] = set()
    """The names, live and saved, that are left to a module's own loader to match."""
    through_loaders: set[int] = set()
    """By `id`, the live tensors that get their values from `load_state_dict`."""
    replaced: dict[int, Any] = {}
    """By `id`, what a loader has put in a parameter's place. It is known once the modules are restored."""
    skipped: list[str] = []
    used_patterns: set[str] = set()

    @functools.cached_property
    def sharded(self) -> dict[int, fsdp.Sharded]:
        """All of FSDP2's parameters, by `id`."""
        return fsdp.sharded_parameters() or {}

    def excludes(self, *paths: str) -> bool:
        """Whether any of the names of one thing is excluded, or lies in something that is."""
        for pattern in self.options.exclude:
            for path in self._with_places(paths):
                if globs.matches(pattern, path):
                    self.used_patterns.add(pattern)
                    self.skipped.append(paths[0])
                    return True
        return False

    def _with_places(self, paths: tuple[str, ...]) -> Iterator[str]:
        """What is in an inner object also goes by the path to that."""
        for path in paths:
            yield path
            if self.places and (item := path.partition("/")[0]) in self.places:
                yield self.places[item] + path.removeprefix(item)

    def note(self, text: str) -> None:
        self.filler.notes.append(text)

    def problem(self, text: str) -> None:
        self.filler.problems.append(text)

    def unmatched(self, names: Collection[str], what: str) -> None:
        if names:
            (self.problem if self.options.strict else self.note)(f"{what}: {some(names, 20)}")
