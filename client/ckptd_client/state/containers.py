"""Looking into dicts, lists, tuples and records. Only types are asked, since an object's own code may do anything."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress
from typing import Any

from ckptd.errors import UnsupportedError
from ckptd.format import values

Path = tuple[str, ...]
"""The keys that lead to a member, as a value's tree has them."""

_DEEPEST = 8
_WIDEST = 100


def has_state(kind: type) -> bool:
    return callable(getattr(kind, "state_dict", None))


def find(value: Any, wanted: Callable[[type], bool]) -> Iterator[tuple[Path, Any]]:
    """What is of a wanted type, in containers of any size."""
    return _walk(value, (), set(), wanted, lambda each, path: _holds(each, wanted, _DEEPEST - len(path)))


def find_near(value: Any, wanted: Callable[[type], bool], deepest: int = _DEEPEST) -> Iterator[tuple[Path, Any]]:
    """The same in small containers alone. A large one may be a whole data set."""

    def is_near(each: Any, path: Path) -> bool:
        base = _base(type(each))
        return len(path) < deepest and (base is object or base.__len__(each) <= _WIDEST)

    return _walk(value, (), set(), wanted, is_near)


def _walk(
    value: Any, path: Path, seen: set[int], wanted: Callable[[type], bool], enters: Callable[[Any, Path], bool]
) -> Iterator[tuple[Path, Any]]:
    if wanted(type(value)):
        yield path, value
    if _base(type(value)) and id(value) not in seen and enters(value, path):
        seen.add(id(value))
        for key, each in _members(value):
            if _base(type(each)) or wanted(type(each)):
                yield from _walk(each, (*path, key if type(key) is str else _key_text(key)), seen, wanted, enters)
        seen.remove(id(value))


def _holds(container: Any, wanted: Callable[[type], bool], levels: int) -> bool:
    """Every save asks this of all its plain data. It goes a level at a time, with no Python call for a member."""
    containers: Collection[Any] = [container]
    bases = {type(container): _base(type(container))}
    for _ in range(levels):
        members = list[Any]()
        for kind, base in bases.items():
            alike = containers if len(bases) == 1 else _of_types(containers, {kind})
            members += chain.from_iterable(map(_VALUES[base], alike))
        kinds = set(map(type, members))
        if any(map(wanted, kinds)):
            return True
        if not (bases := {kind: base for kind in kinds if (base := _base(kind))}):
            return False
        members = members if len(bases) == len(kinds) else list(_of_types(members, bases))
        containers = dict(zip(map(id, members), members, strict=True)).values()  # or a cycle would multiply them
    return False


def _of_types(members: Collection[Any], kinds: Collection[type]) -> Iterable[Any]:
    return compress(members, map(kinds.__contains__, map(type, members)))


def _built_in(kind: type) -> Any:
    """The built-in container that a type is or extends, or `object` for a record. One with a state_dict is neither."""
    if has_state(kind):
        return None
    is_record = values.is_record(kind) or kind in values.NAMESPACES.values()
    return object if is_record else next((each for each in (dict, list, tuple, deque) if issubclass(kind, each)), None)


_base: Callable[[type], Any] = functools.lru_cache(256)(_built_in)


def _fields(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    return {field.name: getattr(record, field.name, None) for field in fields} | getattr(record, "__dict__", {})


_VALUES: dict[Any, Callable[[Any], Iterable[Any]]] = {
    dict: dict.values,
    list: list.__iter__,
    tuple: tuple.__iter__,
    deque: deque.__iter__,
    object: lambda record: _fields(record).values(),
}


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if (base := _base(type(value))) in (dict, object):
        return dict.items(value if base is dict else _fields(value))
    if values.is_namedtuple(type(value)):
        return zip(value._fields, value, strict=True)
    return enumerate(_VALUES[base](value))


def _key_text(key: Any) -> str:
    with contextlib.suppress(UnsupportedError):
        return str(values.Encoder().encode(key, ""))
    return type(key).__name__
