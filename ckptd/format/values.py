"""Python values as a tagged JSON tree that keeps their types.

None, booleans, strings, exact integers and finite floats stand for themselves, and a dict with string keys is an
object. All else is an array that begins with a tag. Tensors are left to subclasses, which know where they live.
"""

import argparse
import base64
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import math
import pathlib
import random
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import msgspec
import numpy as np

from ckptd.errors import UnsupportedError, printable
from ckptd.format import configs, derived, limits
from ckptd.format.dtypes import DTYPES

Node = Any

TENSOR_TAGS = ("tensor", "parameter", "ndarray")
"""Nodes of the form [tag, name in the tensor table, ...]."""
COMPOSITE_TAGS = ("sparse", "quantized", "nested", "storage")
"""Nodes of the form [tag, list of dense tensors, details...]."""
SUBCLASS_TAGS = ("subclass", "shards")
"""A tensor subclass, and a DTensor of which each rank stored its shard as it was."""
GENERATOR_TAGS = ("random.Random", "numpy.RandomState", "numpy.Generator", "torch.Generator")

SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
FACTORIES: dict[str | None, Any] = {None: None} | {k.__name__: k for k in (list, dict, set, tuple, int, float, str)}
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MANY = 16


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _clock(value: datetime.datetime | datetime.time) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise TypeError
    return value.isoformat()


def _dtype_descr(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject or np.lib.format.descr_to_dtype(descr := np.lib.format.dtype_to_descr(dtype)) != dtype:
        raise TypeError
    return descr


def _inline_array(parts: tuple[Any, tuple[int, ...], bytes]) -> np.ndarray[Any, Any]:
    descr, shape, data = parts
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError("not a plain dtype")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _inline_scalar(parts: tuple[Any, bytes]) -> Any:
    descr, data = parts
    return _inline_array((descr, (), data))[()] if data else np.dtype(descr).type()


# Types that reduce to one simpler value: tag, how to take it apart, and how to put it together.
_REDUCED: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    float: ("float", lambda v: struct.pack(">d", v).hex(), lambda text: struct.unpack(">d", bytes.fromhex(text))[0]),
    str: (
        "str",
        lambda v: _text(v.encode(errors="surrogatepass")),
        lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    ),
    bytes: ("bytes", _text, base64.b64decode),
    bytearray: ("bytearray", _text, lambda text: bytearray(base64.b64decode(text))),
    complex: ("complex", lambda v: [v.real, v.imag], lambda parts: complex(*parts)),
    range: ("range", lambda v: [v.start, v.stop, v.step], lambda parts: range(*parts)),
    slice: ("slice", lambda v: [v.start, v.stop, v.step], lambda parts: slice(*parts)),
    decimal.Decimal: ("Decimal", str, decimal.Decimal),
    fractions.Fraction: (
        "Fraction",
        lambda v: [v.numerator, v.denominator],
        lambda parts: fractions.Fraction(parts[0], parts[1] + 0),
    ),
    uuid.UUID: ("UUID", str, uuid.UUID),
    datetime.datetime: ("datetime", _clock, datetime.datetime.fromisoformat),
    datetime.time: ("time", _clock, datetime.time.fromisoformat),
    datetime.date: ("date", str, datetime.date.fromisoformat),
    datetime.timedelta: ("timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda p: datetime.timedelta(*p)),
    type(pathlib.Path()): ("Path", str, pathlib.Path),
    pathlib.PurePosixPath: ("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("PureWindowsPath", str, pathlib.PureWindowsPath),
}
REBUILT: dict[str, Callable[[Any], Any]] = {tag: rebuild for tag, _, rebuild in _REDUCED.values()} | {
    "numpy.dtype": np.lib.format.descr_to_dtype,
    "numpy.array": _inline_array,
    "numpy.scalar": _inline_scalar,
}
NAMESPACES: dict[str, Any] = {kind.__name__: kind for kind in (argparse.Namespace, types.SimpleNamespace)}
INSTANCE_TAGS = ("namedtuple", "dataclass", "object", "derived")
"""Nodes of the form [tag, members, name of the class, ...]."""
RECORD_TAGS = ("OrderedDict", "Counter", "defaultdict", "OmegaConf", *INSTANCE_TAGS, *NAMESPACES)
"""Nodes of the form [tag, members, ...]."""


def is_text(text: str) -> bool:
    """Whether JSON can hold `text`: file names that were not UTF-8 cannot be."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def tag_of(node: Node) -> str | None:
    return node[0] if type(node) is list and node and type(node[0]) is str else None


def attributes_in(node: Node) -> dict[str, Node]:
    """The trees of a tensor's attributes."""
    return node[3] if tag_of(node) in TENSOR_TAGS and len(node) > 3 else {}


def tensor_nodes(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Each tensor or array in a tree, with the path that leads to it."""
    tag = tag_of(node)
    if tag in TENSOR_TAGS:
        yield path, node
        if len(node) > 3:
            yield from tensor_nodes(node[3], f"{path}/attributes")
    elif type(node) is dict:
        for key, child in node.items():
            yield from tensor_nodes(child, f"{path}/{key}")
    elif tag == "pairs":
        for key, child in zip(node[1::2], node[2::2], strict=False):
            yield from tensor_nodes(child, f"{path}/{key}")
    elif tag in SEQUENCES:
        for index, child in enumerate(node[1:]):
            yield from tensor_nodes(child, f"{path}/{index}")
    elif tag:
        for child in node[1:]:
            yield from tensor_nodes(child, path)


class Encoder:
    """Turns values into trees that share nothing with them."""

    def __init__(self) -> None:
        self.needs: set[str] = set()
        """The later additions to the format that its trees use."""

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is int and abs(value) <= 2**53)
            or (kind is float and math.isfinite(value))
            or (kind is str and is_text(value))
        ):
            return value
        if depth >= limits.NESTING:
            raise UnsupportedError(f"{printable(path):.200} is nested over {limits.NESTING} deep, or contains itself")
        depth += 1
        if kind is dict:
            return self._mapping(value, path, depth)
        if kind in (list, tuple):
            return self._sequence(kind.__name__, value, path, depth)
        if kind in (set, frozenset):  # sorted, since equal sets iterate in another order in each process
            tag, *members = self._sequence(kind.__name__, value, path, depth)
            return [tag, *sorted(members, key=msgspec.json.encode)]
        return self.other(value, path, depth)

    def other(self, value: Any, path: str, depth: int) -> Node:
        """The tree of anything but JSON's own types. Subclasses try theirs first."""
        kind = type(value)
        if kind is np.ndarray and value.dtype.isbuiltin == 1 and _is_stored(value.dtype):
            return self.array(value, path)
        try:
            reduced = self._reduce(value)
        except TypeError:
            self.refuse(value, path)
        if reduced:
            return [reduced[0], self.encode(reduced[1], path, depth)]
        if kind is OrderedDict:
            # A module's state_dict carries the versions of its layers as an attribute.
            return ["OrderedDict", self._mapping(value, path, depth), self.encode(vars(value) or None, path, depth)]
        if kind is Counter:
            return ["Counter", self._mapping(value, path, depth)]
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            return ["defaultdict", self._mapping(value, path, depth), getattr(value.default_factory, "__name__", None)]
        if kind is deque:
            return ["deque", self._sequence("list", value, path, depth), value.maxlen]
        if kind in NAMESPACES.values():
            return [kind.__name__, self._mapping(vars(value), path, depth)]
        name = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, enum.Enum):
            return ["enum", self.encode(value.value, path, depth), name]
        if is_namedtuple(kind):
            return ["namedtuple", self._mapping(value._asdict(), path, depth), name]
        if is_record(kind):
            return ["dataclass", self._mapping(_attributes(value), path, depth), name]
        if kind is configs.Unbuilt or configs.is_config(value):
            self.needs.add("OmegaConf")
            parts = value if kind is configs.Unbuilt else configs.Parts(value)
            return ["OmegaConf", self.encode(parts.data, path, depth), self.encode(parts.details, path, depth)]
        if derived.base_of(kind) not in (None, kind):
            self.needs.add("derived")
            plain = self.encode(derived.contents(value), path, depth)
            return ["derived", plain, name, self.encode(derived.attributes(value), f"{path}/attributes", depth)]
        self.refuse(value, path)

    def array(self, value: np.ndarray[Any, Any], path: str) -> Node:
        """The tree of a numeric array: in line, unless a subclass has a better place for it."""
        return ["numpy.array", self.encode((value.dtype.str, value.shape, value.tobytes()), path)]

    def refuse(self, value: Any, path: str, remedy: str = "") -> NoReturn:
        kind = type(value)
        remedy = remedy or "store plain data instead, or give it a name of its own in the state and a state_dict()"
        raise UnsupportedError(f"cannot save {printable(path)}, of type {kind.__module__}.{kind.__name__}: {remedy}")

    def _reduce(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if kind in _REDUCED:
            return _REDUCED[kind][0], _REDUCED[kind][1](value)
        if kind is np.ndarray:
            return "numpy.array", (_dtype_descr(value.dtype), value.shape, value.tobytes())
        if isinstance(value, np.generic):
            return "numpy.scalar", (_dtype_descr(value.dtype), value.tobytes() if value.dtype.itemsize else b"")
        if isinstance(value, np.dtype):
            return "numpy.dtype", _dtype_descr(value)
        if kind is random.Random:
            return "random.Random", pack_random(value.getstate())
        if kind is np.random.RandomState:
            return "numpy.RandomState", value.get_state(legacy=False)
        if kind is np.random.Generator and type(value.bit_generator).__name__ in BIT_GENERATORS:
            return "numpy.Generator", [value.bit_generator.state, getattr(value.bit_generator.seed_seq, "state", None)]
        return None

    def _sequence(self, tag: str, values: Collection[Any], path: str, depth: int) -> Node:
        if len(values) > _MANY and _are_json_numbers(values):
            return [tag, *values]
        return [tag, *(self.encode(value, f"{path}/{index}", depth) for index, value in enumerate(values))]

    def _mapping(self, mapping: Mapping[Any, Any], path: str, depth: int) -> Node:
        if all(type(key) is str and is_text(key) for key in mapping):
            if len(mapping) > _MANY and _are_json_numbers(mapping.values()):
                return dict(mapping)
            return {key: self.encode(value, f"{path}/{key}", depth) for key, value in mapping.items()}
        node = ["pairs"]
        for key, value in mapping.items():
            stored = self.encode(key, path, depth)
            node += [stored, self.encode(value, f"{path}/{stored}", depth)]
        return node


def _are_json_numbers(values: Collection[Any]) -> bool:
    """A history of losses is told at once, much faster than its members could be encoded."""
    if (kinds := set(map(type, values))) == {int}:
        return bool(max(map(abs, values)) <= 2**53)
    return kinds == {float} and all(map(math.isfinite, values))


def pack_random(state: tuple[Any, ...]) -> list[Any]:
    version, words, gauss = state
    return [version, struct.pack(f"<{len(words)}I", *words), gauss]


def unpack_random(packed: list[Any]) -> tuple[Any, ...]:
    version, words, gauss = packed
    return version, struct.unpack(f"<{len(words) // 4}I", words), gauss


def is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_record(kind: type) -> bool:
    """Whether this is a dataclass that holds nothing but its attributes."""
    builtin = any(base.__module__ == "builtins" for base in kind.__mro__[:-1])
    return dataclasses.is_dataclass(kind) and not builtin and not issubclass(kind, Mapping)


def _attributes(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


@functools.cache
def _is_stored(dtype: np.dtype[Any]) -> bool:
    """NumPy works out a dtype's name in Python, which costs more than all else that is done for a small array."""
    return dtype.name in DTYPES
