"""Values from the trees that `ckptd.format.values` writes. A tree is untrusted: it cannot import or call anything."""

import contextlib
import dataclasses
import enum
import random
import struct
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ckptd.errors import CkptdError, DamageError, printable
from ckptd.format import configs, derived, limits, values
from ckptd.format.values import Node

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)


@contextlib.contextmanager
def blaming(complaint: str, kind: type[CkptdError] = DamageError, *also: type[Exception]) -> Iterator[None]:
    """Turn what a tree or a file of the wrong shape raises on its way through into one of ckptd's errors."""
    try:
        yield
    except CkptdError:
        raise
    except MALFORMED + also as error:
        raise kind(f"{complaint}: {error!r:.300}") from error


class Decoder:
    """Each call takes the `live` value that stands in the same place now, if there is one. It lends its classes and
    its generators, and decoding leaves it as it is: changes to it are collected in `updates`."""

    def __init__(self, trusted: Callable[[str], object] = lambda _: None) -> None:
        """`trusted` gives the class of a name, if the program has vouched for it."""
        self.notes: list[str] = []
        self.updates: list[Callable[[], object]] = []
        self.given: dict[str, Any] = {}
        """The value of each node `["given", key]`, which a caller puts in place of what it has dealt with itself."""
        self._classes: dict[str, type] = {}
        """Those that live values have lent."""
        self._trusted, self._plainly = trusted, False

    def decode(self, node: Node, live: Any = None) -> Any:
        try:
            return self.value(node, live, 0)
        except MALFORMED:  # only now, since entering it for every tensor would slow a restore
            with blaming("a stored value is malformed"):
                raise

    def value(self, node: Node, live: Any, depth: int) -> Any:
        if type(node) not in (dict, list):
            return node
        if depth > 3 * limits.NESTING:
            raise ValueError("nested too deeply")
        depth += 1
        if type(node) is dict:
            held = entries_of(live)
            return {key: self.value(child, held.get(key), depth) for key, child in node.items()}
        return self.tagged(node, live, depth)

    def plain(self, node: Node, depth: int) -> Any:
        """A value without any of the program's classes, for a constructor that would call their methods."""
        before, self._plainly = self._plainly, True
        try:
            return self.value(node, None, depth)
        finally:
            self._plainly = before

    def tagged(self, node: Node, live: Any, depth: int) -> Any:
        """The value of an array node. Subclasses try their own tags first."""
        tag = node[0]
        if tag in values.SEQUENCES:
            held: Mapping[Any, Any] = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
            members = (self.value(child, held.get(i), depth) for i, child in enumerate(node[1:]))
            return values.SEQUENCES[tag](members if tag in ("list", "tuple") else map(_hashable, members))
        if tag == "pairs":
            held, names = entries_of(live), [_hashable(self.value(key, None, depth)) for key in node[1::2]]
            return {key: self.value(child, held.get(key), depth) for key, child in zip(names, node[2::2], strict=True)}
        if tag == "given":
            return self.given[node[1]]
        if tag == "OmegaConf":
            return self._config(node, live, depth)
        if tag == "derived":
            return self._derived(node, live, depth)
        if tag in values.REBUILT and tag != "slice":  # which only holds what it is given
            return values.REBUILT[tag](self.plain(node[1], depth))
        if tag in values.GENERATOR_TAGS:
            return self._generator(tag, self.plain(node[1], depth), live)
        inner = self.value(node[1], live, depth)
        if tag != "enum" and type(inner) is not (list if tag in ("deque", "slice") else dict):
            raise ValueError(f"unknown tag or wrong members in {tag!r:.40}")
        if tag in ("enum", "namedtuple", "dataclass"):
            return self._instance(tag, inner, node[2], live)
        if tag == "slice":
            return values.REBUILT[tag](inner)
        if tag == "deque":
            return deque(inner, node[2])
        if tag == "OrderedDict":
            ordered = OrderedDict(inner)
            vars(ordered).update({} if node[2] is None else dict.items(self.value(node[2], None, depth)))
            return ordered
        if tag == "defaultdict":
            return defaultdict(values.FACTORIES[node[2]], inner)
        if tag == "Counter":
            return Counter(inner)
        return new_namespace(tag, inner)

    def in_place(self, fresh: Any, live: Any, update: Callable[[], object]) -> Any:
        """`live`, to be updated later, if it is of the same type as `fresh`. Otherwise `fresh`."""
        if type(live) is not type(fresh):
            return fresh
        self.updates.append(update)
        return live

    def _generator(self, tag: str, state: Any, live: Any) -> Any:
        if tag == "random.Random":
            python = new_random(values.unpack_random(state))
            return self.in_place(python, live, lambda: live.setstate(python.getstate()))
        if tag == "numpy.RandomState":
            name = dict(live.get_state(legacy=False))["bit_generator"] if type(live) is np.random.RandomState else None
            same = name == state["bit_generator"]
            return self.in_place(new_random_state(state), live if same else None, lambda: live.set_state(state))
        fresh, bits = new_generator(*state), getattr(live, "bit_generator", None)
        same = type(bits) is type(fresh.bit_generator)
        return self.in_place(fresh, live if same else None, lambda: copy_bit_generator(bits, fresh.bit_generator))

    def _instance(self, tag: str, inner: Any, name: str, live: Any) -> Any:
        """An object of a class that the program has already loaded, made without running its constructor."""
        if (kind := self.known_class(name, live)) is not None:
            if tag == "enum" and issubclass(kind, enum.Enum):
                members = [m for m in kind.__members__.values() if type(m.value) is type(inner) and m.value == inner]
                if members:
                    return members[0]
                if type(inner) is str and inner in kind.__members__:  # all that some imported pickles say of it
                    return kind.__members__[inner]
                if issubclass(kind, enum.Flag) and type(inner) is int:
                    with contextlib.suppress(ValueError):  # Flag's own method, whatever the class overrides
                        return vars(enum.Flag)["_missing_"].__func__(kind, inner)
            elif tag == "namedtuple" and values.is_namedtuple(kind) and tuple(inner) == kind._fields:  # type: ignore[attr-defined]
                return tuple.__new__(kind, inner.values())
            elif tag == "dataclass" and values.is_record(kind) and (built := _fill(kind, inner)) is not None:
                return built
        plain = tuple(inner.values()) if tag == "namedtuple" else inner
        self.note_stand_in(name, type(plain))
        return plain

    def _derived(self, node: Node, live: Any, depth: int) -> Any:
        """Any loaded class could be named, and some import or call what their attributes say when they are read."""
        kind = self.known_class(name := node[2], live)  # first, so that the live class serves for the members too
        plain, attributes = self.value(node[1], live, depth), self.value(node[3], _attributes(live), depth)
        if type(attributes) is not dict or type(attributes["own"]) is not dict:
            raise ValueError("wrong attributes")
        if kind and derived.base_of(kind) is type(plain):
            if not (name in self._classes or derived.reads_plainly(kind) or self._trusted(name) is kind):
                self.note_stand_in(name, type(plain), "would run its own code when read, and is not trusted here")
                return plain
            if (built := derived.build(kind, plain, **attributes)) is not None:
                return built
        self.note_stand_in(name, type(plain))
        return plain

    def _config(self, node: Node, live: Any, depth: int) -> Any:
        if configs.is_config(live):
            parts = configs.Parts(live)
            self._classes |= parts.classes
            live = parts.data
        data = self.value(node[1], live, depth)
        if not configs.is_loaded():
            self.note_stand_in("OmegaConf", type(data))
            return data
        builder = configs.Builder(lambda name: self.known_class(name, None))
        with blaming("a stored configuration is malformed", DamageError, Exception):  # OmegaConf's own errors
            config = builder.build(data, self.value(node[2], None, depth))
        for name in builder.unknown:
            self.note_stand_in(name, type(config))
        return config

    def known_class(self, name: str, live: Any) -> type | None:
        """The class of this name, from a live value or a module that is imported already. None if it has `__del__`."""
        if self._plainly:
            return None
        module, _, qualified = name.partition(":")
        for example in (live, *(live if type(live) in (list, tuple) else ())):
            if type(example).__qualname__ == qualified:
                self._classes[name] = type(example)
        kind = self._classes.get(name) or _loaded_class(module, qualified)
        return None if kind and derived.defined(kind, "__del__") else kind

    def note_stand_in(self, name: str, kind: type, why: str = "is not loaded here as it was saved") -> None:
        note = f"{printable(name)} {why}, so it comes back as {kind.__name__}"
        if not self._plainly and note not in self.notes:
            self.notes.append(note)


def new_namespace(tag: str, attributes: Any) -> Any:
    namespace = values.NAMESPACES[tag]()
    vars(namespace).update(attributes)
    return namespace


def new_random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def new_generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    if seeds and not 4 <= seeds["pool_size"] <= 1024:
        raise ValueError("an impossible seed pool")
    check_numpy_state(state)
    name = values.BIT_GENERATORS[values.BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(np.random.SeedSequence(**seeds) if seeds else 0)
    bits.state = state
    return np.random.Generator(bits)


def new_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(new_generator(state, None).bit_generator)
    generator.set_state(state)
    return generator


def copy_bit_generator(target: Any, source: Any) -> None:
    """With the seed sequence, so that `spawn` goes on as it would have. Before NumPy 2, only `__init__` sets that."""
    target.__init__(source.seed_seq)
    target.state = source.state


def check_numpy_state(state: dict[str, Any]) -> None:
    # NumPy trusts a position, and would read outside its buffer.
    if not (0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0):
        raise ValueError("an impossible position")


def entries_of(live: Any) -> Mapping[Any, Any]:
    """What a live container or record holds, by key."""
    if live is None:
        return {}
    if isinstance(live, dict):  # a subclass may make up what it is asked for
        return live if type(live) is dict else dict(dict.items(live))
    if isinstance(live, Mapping):
        return entries_of(configs.Parts(live).data) if configs.is_config(live) else live
    if values.is_namedtuple(type(live)):
        return dict(zip(live._fields, live, strict=True))
    if dataclasses.is_dataclass(live):
        return {field.name: getattr(live, field.name, None) for field in dataclasses.fields(live)}
    return vars(live) if type(live) in values.NAMESPACES.values() else {}


def _hashable(key: Any) -> Any:
    """A key or a set's member whose class is not to be had has come back as a dict or a list."""
    if type(key) not in (dict, list, tuple):
        return key
    return tuple(map(_hashable, key.items() if type(key) is dict else key))


def _attributes(live: Any) -> dict[str, Any] | None:
    return derived.attributes(live) if derived.base_of(type(live)) else None


def _loaded_class(module: str, qualified: str) -> type | None:
    # Through __dict__ alone, since a lazy module's __getattr__ would import.
    found: Any = sys.modules.get("__main__" if module == "__mp_main__" else module)
    for name in qualified.split("."):
        if not issubclass(type(found), type | types.ModuleType):
            return None
        found = object.__getattribute__(found, "__dict__").get(name)
    return found if issubclass(type(found), type) else None


def _fill(kind: type, attributes: dict[str, Any]) -> Any:
    """A dataclass with these attributes, or None if it has no room for one of them."""
    built: Any = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name not in attributes and field.default is dataclasses.MISSING and field.init:
            return None
    return built if derived.set_attributes(built, attributes) else None
