"""Values from a pickle's records. Only the kinds of data listed here and in `arrays` are ever made."""

import contextlib
import datetime
import decimal
import fractions
import functools
import pathlib
import shlex
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ckptd.errors import DamageError, UnsupportedError, printable, some
from ckptd.format import limits
from ckptd.format.decoder import blaming, new_namespace, new_random
from ckptd.format.values import FACTORIES
from ckptd_client.convert.files import arrays, settings
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.files.pickles import Persistent, Record, name_of
from ckptd_client.runtime import _torch

_MOST_VALUES = 50_000_000
"""Counting a shared value each time that it is met, as a snapshot stores it."""
_ATOMS = frozenset((type(None), bool, int, float, str, bytes, bytearray))


def _bytes(value: bytes | str = b"", encoding: str = "") -> bytes:
    return value.encode("latin-1") if isinstance(value, str) else b"" + value


def _clock(kind: Any) -> Callable[..., Any]:
    return lambda packed, *zone: kind(_bytes(packed), *zone)


_CALLS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.complex": complex,
    "builtins.set": lambda members=(): set(list.__iter__(members or [])),
    "builtins.frozenset": lambda members=(): frozenset(list.__iter__(members or [])),
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "deepspeed.runtime.zero.config.ZeroStageEnum": int,
    "datetime.date": _clock(datetime.date),
    "datetime.time": _clock(datetime.time),
    "datetime.datetime": _clock(datetime.datetime),
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "decimal.Decimal": decimal.Decimal,
    "fractions.Fraction": lambda *parts: fractions.Fraction(*map(int, parts if parts[1:] else parts[0].split("/"))),
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "torch.Size": lambda sizes: torch.Size(tuple.__iter__(sizes)),
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": str.__str__,
    **arrays.CALLS,
}
"""Made from their arguments alone."""

_STATEFUL: dict[str, Callable[[Any, Any], Any]] = {
    "argparse.Namespace": lambda _, state: new_namespace("Namespace", state or {}),
    "types.SimpleNamespace": lambda _, state: new_namespace("SimpleNamespace", state or {}),
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler": lambda _, state: dict(state),
    "deepspeed.runtime.fp16.loss_scaler.LossScaler": lambda _, state: dict(state),
    "deepspeed.utils.tensor_fragment.fragment_address": lambda _, state: dict(state),
    "random.Random": lambda _, state: new_random(state),
    "uuid.UUID": lambda _, state: uuid.UUID(int=state["int"]),
    **arrays.STATEFUL,
}
"""Made from their arguments and their state."""

_MAPPINGS: dict[str, Callable[[], Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
    "easydict.EasyDict": dict,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning.pytorch.utilities.parsing.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
}


class Rebuilder:
    """`storage` gives the bytes of the storage that a reference names."""

    def __init__(self, inputs: Inputs, where: str, storage: Callable[[str], memoryview]) -> None:
        self._inputs, self._where, self._storage = inputs, where, storage
        self._built: dict[int, tuple[Any, int]] = {}
        self._storages: dict[str, torch.Tensor] = {}
        self._count = 0
        self._needed: dict[str, str] = {}
        """The first name that is not data, by the path where it is used."""

    def run(self, root: Any, path: str = "") -> Any:
        with blaming(f"{self._where} holds a malformed value", DamageError, MemoryError):
            value = self._value(root, path, 0)
        if "" in self._needed:
            raise UnsupportedError(
                f"{self._where} is a pickled {printable(self._needed['']):.200}, and loading that would run code. "
                "If you trust the file, load it with torch.load(weights_only=False) and save its state_dict()"
            )
        if self._needed:
            options = " ".join(f"--exclude {shlex.quote(printable(path)[:200])}" for path in list(self._needed)[:4])
            raise UnsupportedError(
                f"{self._where} needs code to be run, which ckptd never does: "
                f"{some((f'{name:.200} at {path:.200}' for path, name in self._needed.items()), 4)}. "
                f"Leave that out with {options}, or save it again as plain data"
            )
        return value

    def _value(self, raw: Any, path: str, depth: int) -> Any:
        if type(raw) in _ATOMS:
            self._count += 1
            return raw
        if id(raw) in self._built:
            value, weight = self._built[id(raw)]
            self._count += weight
        else:
            if depth > limits.NESTING:
                raise UnsupportedError(f"{self._at(path)} is nested over {limits.NESTING} deep, or contains itself")
            before, needed = self._count, len(self._needed)
            value = self._build(raw, path, depth + 1)
            self._count += 1
            # A container that stands in two places may have other entries excluded in each.
            by_path = self._inputs.exclude and isinstance(value, dict | list | tuple)
            if not by_path and (len(self._needed) == needed or not isinstance(raw, Record | type)):
                self._built[id(raw)] = value, self._count - before
        if self._count > _MOST_VALUES:
            raise UnsupportedError(f"{self._where} holds over {_MOST_VALUES:,} values that are not in tensors")
        return value

    def _build(self, raw: Any, path: str, depth: int) -> Any:
        if type(raw) is dict:
            return dict(self._pairs(raw.items(), path, depth))
        if type(raw) in (list, tuple, set, frozenset):
            return type(raw)(self._elements(raw, path, depth))
        if isinstance(raw, Persistent):
            return arrays.bare_storage(self._persistent(*raw.args), raw.args[1])
        name = name_of(raw)
        if name is None:
            raise ValueError(f"a {type(raw).__name__}")
        if name in settings.CONTAINERS:  # Lightning saves the class too
            reader = settings.Configuration(functools.partial(self._value, depth=depth), self._inputs.excludes)
            return reader.take_apart(raw, path) if isinstance(raw, Record) else name
        if not isinstance(raw, Record):
            return arrays.CONSTANTS.get(name) or self._member(raw, name, path)
        if name in _MAPPINGS:
            return self._mapping(raw, path, depth)
        if name == "collections.deque":
            return deque(self._elements(raw.elements, path, depth), *raw.args[1:])
        if reason := arrays.refusal(raw):
            raise UnsupportedError(f"{self._at(path)} {reason}; leave it out with --exclude")
        name, args, state = arrays.essentials(raw)
        if name not in _CALLS and name not in _STATEFUL:
            return self._member(raw, name, path)
        needed = len(self._needed)
        args = tuple(
            self._persistent(*arg.args) if type(arg) is Persistent else self._value(arg, path, depth) for arg in args
        )
        state = self._value(state, path, depth) if name in _STATEFUL else None
        if len(self._needed) > needed or path in self._needed:
            return None
        try:
            built = _CALLS[name](*args) if name in _CALLS else _STATEFUL[name](args, state)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._at(path)} {error}; leave it out with --exclude") from None
        for key, value in arrays.attributes(raw).items() if isinstance(built, torch.Tensor) else ():
            self._attribute(built, key, value, f"{path}/attributes/{key}", depth)
        return built

    def _attribute(self, tensor: torch.Tensor, name: Any, raw: Any, path: str, depth: int) -> None:
        """One that is not data is left out, since frameworks hang all sorts of things on their parameters."""
        if _torch.is_mark(name) or hasattr(torch.Tensor, name):
            return
        needed = dict(self._needed)
        with contextlib.suppress(UnsupportedError):
            value = self._value(raw, path, depth)
            if len(self._needed) == len(needed):
                vars(tensor)[name] = value
                return
        self._needed = needed
        self._inputs.notes.append(f"{printable(path):.200} is not plain data, and is left out")

    def _mapping(self, raw: Record, path: str, depth: int) -> Any:
        mapping, given = _MAPPINGS[raw.name](), raw.args[0] if raw.args else None
        if type(mapping) is defaultdict:
            mapping.default_factory = FACTORIES.get(
                str(name_of(given)).removeprefix("builtins.").replace("long", "int")
            )
            if given is not None and mapping.default_factory is None:
                self._inputs.notes.append(f"{path} was a defaultdict whose factory is code, and has none now")
            given = None
        pairs = [*(given.items() if type(given) is dict else given or ()), *raw.pairs]
        for key, value in self._pairs(pairs, path, depth):
            mapping[key] = value
        if type(mapping) is OrderedDict and raw.state:
            vars(mapping).update(self._value(raw.state, path, depth))
        return mapping

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], path: str, depth: int) -> list[tuple[Any, Any]]:
        built = []
        for raw, value in pairs:
            key = self._value(raw, path, depth)
            inner = f"{path}/{key}" if path else str(key)
            if not (self._inputs.exclude and self._inputs.excludes(inner)):
                built.append((key, self._value(value, inner, depth)))
        return built

    def _elements(self, elements: Any, path: str, depth: int) -> list[Any]:
        if _ATOMS.issuperset(map(type, elements)):
            self._count += len(elements)
            return list(elements)
        # Only an entry of a dict can be left out, so that is the path which messages give.
        return [
            self._value(each, f"{path}/{index}".lstrip("/") if type(each) is dict else path, depth)
            for index, each in enumerate(elements)
        ]

    def _persistent(self, kind: str, storage_type: Any, key: str, *rest: Any) -> arrays.Storage:
        """The saved device is ignored: these are the file's own bytes."""
        if kind != "storage":
            raise ValueError(f"a reference to {kind!r:.40}")
        if key not in self._storages:
            self._storages[key] = arrays.as_bytes(self._storage(key))
        dtype, data = arrays.storage_dtype(storage_type), self._storages[key]
        if view := rest[2] if len(rest) > 2 else None:  # before torch 0.4.1, a storage could be part of another
            data = data[view[1] * dtype.itemsize : (view[1] + view[2]) * dtype.itemsize]
        return arrays.Storage(data, dtype)

    def _member(self, raw: Any, name: str, path: str) -> object:
        if (member := settings.enum_member(raw)) is None:
            return self._needs(name, path)
        kind = f"{type(member).__module__}.{type(member).__qualname__}"
        self._inputs.notes.append(f"took {kind:.200} for an enum; where it is not loaded, a restore gives its values")
        return member

    def _needs(self, name: str, path: str) -> object:
        """Go on without the value, so that one message can name all that is needed."""
        self._needed.setdefault(path, name)
        return None

    def _at(self, path: str) -> str:
        return f"{printable(path):.200} in {self._where}" if path else self._where
