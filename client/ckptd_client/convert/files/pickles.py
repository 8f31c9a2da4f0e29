"""Reading a pickle without doing what it says.

Every name in it stands for an inert class, and every call gives a record of that call. So nothing is imported, and
no object of the program is reachable. `ckptd_client.convert.files.rebuild` then makes values of the records it knows.

`torch.load(weights_only=True, mmap=True)` cannot do this job, even with safe globals (torch 2.7 and 2.13). It refuses
protocols 4 and 5, deques and the form before torch 1.6, and cannot leave out a value that needs code. It returns wrong
tensors from an archive that was packed again, and its writable mapping must fit in memory. It calls what it allows with
the file's arguments, so a small file can ask `bytearray` for any amount of memory, or `ndarray` for raw pointers.
"""

import io
import pickle
from typing import Any, ClassVar

from ckptd.errors import DamageError

_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "commands": "subprocess", "pathlib._local": "pathlib"}


class Record:
    """An object that a pickle asked for. The class itself stands for the name, as in `torch.float32`."""

    name: ClassVar[str]
    qualified: ClassVar[str] = ""
    """The name as `module:class`."""
    is_attribute: ClassVar[bool] = False
    """Whether the pickle got it from a class with `getattr`."""
    called = False
    """Whether the class was called, and not only its `__new__`."""
    args: tuple[Any, ...]
    state: Any
    elements: list[Any]
    pairs: list[tuple[Any, Any]]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.state, record.elements, record.pairs = args, None, [], []
        return record

    def __init__(self, *_: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)


class Persistent(Record):
    """What lies outside the pickle: for torch, a storage."""

    name = "persistent_id"


def name_of(value: Any) -> str | None:
    """The name that a record or its class stands for."""
    known = isinstance(value, Record) or (isinstance(value, type) and issubclass(value, Record))
    return value.name if known else None


def _class(qualified: str, *, is_attribute: bool = False) -> type[Record]:
    facts = {"name": qualified.replace(":", ".", 1), "qualified": qualified, "is_attribute": is_attribute}
    return type("Record", (Record,), facts)


class _Attribute(Record):
    """Before protocol 4, this is how a pickle names a class within a class."""

    name = "builtins.getattr"

    def __new__(cls, *args: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], type) and name_of(args[0]) and type(args[1]) is str:
            return _class(f"{args[0].qualified}.{args[1]}", is_attribute=True)  # type: ignore[attr-defined]
        return super().__new__(cls, *args)


class _Unpickler(pickle.Unpickler):
    references: list[Record]

    def find_class(self, module: str, name: str) -> Any:
        module = _MODULES.get(module, module).replace("numpy.core.", "numpy._core.")
        return _Attribute if (module, name) == ("builtins", "getattr") else _class(f"{module}:{name}")

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the legacy form keeps a module's source code beside its class
            return reference[1]
        self.references.append(Persistent(*reference))
        return self.references[-1]


class Window(io.RawIOBase):
    """Bytes in memory as a file, without a copy of them all."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, len(self._data))[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._data[self._position : self._position + len(buffer)]
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


def unpickle(data: memoryview, where: str, start: int = 0, references: list[Record] | None = None) -> tuple[Any, int]:
    """The pickle that begins at `start`, and where it ends. Its `Persistent` records are added to `references`."""
    file = io.BufferedReader(Window(data[start:]))
    unpickler = _Unpickler(file, encoding="latin-1")  # which keeps every byte of the strings that Python 2 wrote
    unpickler.references = [] if references is None else references
    try:
        return unpickler.load(), start + file.tell()
    except Exception as error:
        raise DamageError(f"{where} is cut short or damaged: {error!r:.200}") from None
