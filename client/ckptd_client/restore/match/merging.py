"""What a `PerRank` makes of the ranks' values, on another world size than the one that saved them."""

import dataclasses
import functools
import numbers
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from ckptd.errors import MismatchError, printable
from ckptd.format import derived, values
from ckptd.reading.catalog import Catalog, Source
from ckptd_client.restore.filler import Filler
from ckptd_client.state.items import Merge


class _Apart(Filler):
    """Builds one rank's value beside the others', so nothing live is filled."""

    def as_value(self, source: Source, live: Any) -> torch.Tensor:
        return self.new(source, self.device_for(source.tensor.device, live))

    def in_place(self, fresh: Any, live: Any, update: Callable[[], object]) -> Any:
        return fresh


def merged(
    catalog: Catalog,
    ranks: Collection[int],
    build: Callable[[Filler], Any],
    merge: Merge,
    path: str,
    place: tuple[int, int],
) -> Any:
    """`build` gives one rank's value. They are read at once, so that a merge that fails has changed nothing."""
    ranks, saved = sorted(ranks)[: 1 if merge == "first" else None], []
    catalog.parts.load(ranks)
    for rank in ranks:
        filler = _Apart(Catalog(catalog.repository, catalog.snapshot, rank, catalog.parts))
        saved.append(build(filler))
        filler.read()
    if not callable(merge):
        return saved[0] if merge == "first" else _combined(saved, functools.partial(_number, merge, place), path)
    try:
        return merge(saved)
    except Exception as error:
        raise MismatchError(f"the merge function of {printable(path)} raised {error!r}") from error


def _combined(saved: list[Any], number: Callable[[list[Any]], Any], path: str) -> Any:
    """The numbers at each place of equal structures. Anything else must be the same in all."""
    first, members = saved[0], list(map(_members, saved))
    if all(map(_is_number, saved)) and len({tuple(getattr(each, "shape", ())) for each in saved}) == 1:
        return number(saved)
    if members[0] and all(each.keys() == members[0].keys() for each in members):
        parts = {key: _combined([each[key] for each in members], number, f"{path}/{key}") for key in members[0]}
        return _with_members(first, parts)
    if not all(type(each) is type(first) and not _is_number(each) and _equal(each, first) for each in saved):
        raise MismatchError(
            f"the ranks' values of {printable(path)} differ in more than their numbers; "
            "give PerRank merge='first', merge='reset' or a function"
        )
    return first


def _number(merge: str, place: tuple[int, int], saved: list[Any]) -> Any:
    # A rank that has seen no batch may still have the 0 that it began with.
    first = next((each for each in saved if hasattr(each, "dtype")), saved[0])
    rank, world_size = place
    if isinstance(first, np.ndarray | np.generic):
        result = _number(merge, place, [torch.from_numpy(np.array(each)) for each in saved]).numpy()
        return result if isinstance(first, np.ndarray) else result[()]
    is_tensor = isinstance(first, torch.Tensor)
    if is_tensor:
        saved = [torch.as_tensor(each, device=first.device).detach() for each in saved]
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in saved))
        whole = not (dtype.is_floating_point or dtype.is_complex)
        saved = [each.to(torch.int64 if whole else torch.promote_types(dtype, torch.float64)) for each in saved]
    total = sum(saved[1:], saved[0])
    if not is_tensor:
        whole = isinstance(total, int)
    if merge == "share":
        total = (total + world_size - 1 - rank) // world_size if whole else total / world_size
    elif merge == "mean":
        total = (2 * total + len(saved)) // (2 * len(saved)) if whole else total / len(saved)
    return total.to(dtype) if is_tensor else total


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype is not torch.bool
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iufc"
    return (
        type(value) is not bool
        and type(value).__module__ in ("builtins", "decimal", "fractions")
        and isinstance(value, numbers.Number)
    )


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor):
        return torch.equal(a, b)
    if _is_derived(a):
        return _equal(derived.contents(a), derived.contents(b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else not _members(a) and bool(a == b)


def _is_derived(value: Any) -> bool:
    """Of a dict or list subclass, whose methods a snapshot must not be able to call."""
    return derived.base_of(type(value)) not in (None, type(value))


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if values.is_record(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if type(value) in values.NAMESPACES.values() else {}


def _with_members(value: Any, members: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), members.values())
    if _is_derived(value):
        return derived.build(type(value), _with_members(derived.contents(value), members), **derived.attributes(value))
    if isinstance(value, dict | list | deque):
        for key, each in members.items():
            value[key] = each
    else:
        derived.set_attributes(value, members)
    return value
