"""What an export was asked for, and what it has to say."""

import functools
import threading
from collections.abc import Callable, Iterable

from ckptd.errors import DisagreementError, NotFoundError, some
from ckptd.format.floats import WIDER, widen
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import holds_only_tensors
from ckptd.reading.targets import Elements

CASTABLE = ("bfloat16", "float16", "float32", "float64")
"""Narrower floats are codes that go with scales, and stay as they are."""


class Request:
    def __init__(
        self,
        catalog: Catalog,
        wanted: Iterable[str],
        dtype: str | None,
        cast: Callable[[Elements, str, str, str], Elements],
        progress: Callable[[int, int], object] | None,
    ) -> None:
        """`cast` takes elements, their dtype, the new one, and the tensor's path."""
        self.catalog, self.dtype, self._cast = catalog, dtype, cast
        self.wanted = list(dict.fromkeys(name.rstrip("/") for name in wanted))
        """Items, or paths within them. Empty for the format's default."""
        if unknown := [name for name in self.wanted if item_of(name) not in catalog.items]:
            raise NotFoundError(f"{catalog.snapshot} has no item {some(unknown)}; it has {some(catalog.items)}")
        self.left_out: list[str] = []
        self.notes: list[str] = list(catalog.snapshot.notes)
        self._progress, self._lock = progress, threading.Lock()
        self._done = self._total = 0
        self._uncast: dict[str, None] = {}
        self.is_model = functools.cache(self._is_model)
        self._optimizers = {
            name
            for name, item in catalog.items.items()
            if item.kind == "optimizer" or b'"param_groups":' in bytes(item.value)
        }

    @property
    def items(self) -> list[str]:
        return list(dict.fromkeys(map(item_of, self.wanted))) or list(self.catalog.items)

    def _is_model(self, item: str) -> bool:
        """Whether an item was a module, or looks like a module's state_dict."""
        kind = self.catalog.items[item].kind
        return kind == "module" or (kind == "value" and holds_only_tensors(self.catalog, item))

    def dtype_for(self, path: str, stored: str) -> str:
        """An optimizer keeps its precision: cast, its second moments would vanish and its counters be rounded."""
        if not self.dtype or stored not in CASTABLE or stored == self.dtype:
            return stored
        if item_of(path) in self._optimizers:
            self._uncast[item_of(path)] = None
            return stored
        return self.dtype

    def best_of(self, path: str, source: Source) -> Source:
        """A cast begins from the master weights, where there are any, and not from their rounded copy."""
        stored = source.tensor.dtype
        master = source if self.dtype_for(path, stored) == stored else self.catalog.master(source)
        return master if master.tensor.dtype in CASTABLE else source

    def convert(self, elements: Elements, stored: str, dtype: str, path: str) -> Elements:
        """Only a cast that rounds needs torch."""
        if dtype in (stored, WIDER.get(stored)):
            return elements if dtype == stored else widen(elements, stored)
        return self._cast(elements, stored, dtype, path)

    def conflict(self, path: str) -> None:
        """The ranks saved different values. That only leaves `path` out if nobody is likely to miss it."""
        item = item_of(path)
        if self.wanted or self.is_model(item) or item in self._optimizers:
            raise DisagreementError(
                f"the ranks saved different values of {some([path])}; choose one rank's with --rank"
            )
        self.left_out.append(f"{path} (differs between the ranks; choose one with --rank)")

    def not_found(self, wanted: str, present: Iterable[str]) -> NotFoundError:
        return NotFoundError(f"{self.catalog.snapshot} has no {some([wanted])}; that item has {some(present, 4)}")

    def begin(self, total: int) -> None:
        self._total = total
        self.advance(0)

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done = min(self._done + nbytes, self._total)
            if self._progress:
                self._progress(self._done, self._total)

    def finish(self) -> None:
        self.advance(self._total)
        catalog, items = self.catalog, self.items
        self.left_out += [f"{item} (not chosen with --item)" for item in catalog.items if item not in items]
        self.left_out += [
            f"the rest of {item} (not chosen with --item)" for item in items if self.wanted and item not in self.wanted
        ]
        if bytes(catalog.parts[0].rng) != b"null":
            self.left_out.append("the RNG streams (only a snapshot holds them)")
        self.notes += catalog.notes()
        if self._uncast:
            self.notes.append(f"optimizer state is never cast: {some(self._uncast)}")


def item_of(path: str) -> str:
    return path.partition("/")[0]


def within(wanted: str, path: str) -> str | None:
    """What is left of `path` below `wanted`, if it lies there. Inside an item, a dot parts names as '/' does."""
    edges = ("", "/", ".") if "/" in wanted else ("", "/")
    return path[len(wanted) + 1 :] if path.startswith(wanted) and path[len(wanted) :][:1] in edges else None
