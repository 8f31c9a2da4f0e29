"""Subclasses of dict and list: what the built-in type holds, and the object's attributes. None of their code is run."""

import types
from collections import Counter, OrderedDict, defaultdict
from typing import Any

_BASES = (OrderedDict, defaultdict, Counter, dict, list)
_READING = {"get", "items", "keys", "values"} | {
    f"__{name}__" for name in ("contains", "getattribute", "getitem", "hash", "iter", "len", "missing")
}


def base_of(kind: type) -> Any:
    """The standard type that a class extends. None if there is none, or if it keeps more where Python cannot see."""
    base = next((each for each in kind.__mro__ if each in _BASES), None)
    own = [each for each in kind.__mro__ if base and each not in base.__mro__]
    return None if any(type(vars(each).get("__new__")) is types.BuiltinFunctionType for each in own) else base


def reads_plainly(kind: type) -> bool:
    """Whether its entries are read as its standard type's are. Otherwise a mere look at it runs the class's code."""
    standard = base_of(kind).__mro__
    return all(vars(each).get(name) is None for each in kind.__mro__ if each not in standard for name in _READING)


def defined(kind: type, name: str) -> Any:
    """A class's attribute, without asking its metaclass or a descriptor."""
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def contents(value: Any) -> Any:
    """A shallow copy that is of the standard type."""
    base = base_of(type(value))
    if base is list:
        return list.copy(value)
    entries = dict((OrderedDict if base is OrderedDict else dict).items(value))
    return defaultdict(value.default_factory, entries) if base is defaultdict else base(entries)


def attributes(value: Any) -> dict[str, Any]:
    """Its `own`, and the names of those that are its `entries` too, or True if it is its own `__dict__`."""
    kind = type(value)
    held = descriptor.__get__(value) if (descriptor := _dict_descriptor(kind)) else {}
    found = {} if held is value else dict(held)
    for each in kind.__mro__:
        for name, slot in vars(each).items() if "__slots__" in vars(each) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:  # it has not been set
                    continue
    found.pop("__orig_class__", None)  # of Generic, for type checkers
    entries = dict(dict.items(value)) if isinstance(value, dict) else {}
    same = [name for name, each in found.items() if name in entries and entries[name] is each]
    return {"own": {name: each for name, each in found.items() if name not in same}, "entries": held is value or same}


def build(kind: type, plain: Any, own: dict[str, Any], entries: bool | list[str]) -> Any:
    """The inverse of `contents` and `attributes`. None if the class has no room for an attribute."""
    base: Any = type(plain)
    built = base.__new__(kind)
    if base is list:
        list.extend(built, plain)
    for key, each in () if base is list else plain.items():
        (OrderedDict if base is OrderedDict else dict).__setitem__(built, key, each)
    if base is defaultdict:
        vars(defaultdict)["default_factory"].__set__(built, plain.default_factory)
    if entries is True:
        if not (descriptor := _dict_descriptor(kind)):
            return None
        descriptor.__set__(built, built)
    same = {name: plain[name] for name in entries if name in plain} if isinstance(entries, list) else {}
    return built if set_attributes(built, own | same) else None


def set_attributes(owner: object, values: dict[str, Any]) -> bool:
    """Without running any of its class's code. False if it has no room for one of them."""
    for name, value in values.items():
        slot = defined(type(owner), name)
        if type(slot) is types.MemberDescriptorType:
            slot.__set__(owner, value)
        elif descriptor := _dict_descriptor(type(owner)):
            dict.__setitem__(descriptor.__get__(owner), name, value)
        else:
            return False
    return True


def _dict_descriptor(kind: type) -> Any:
    """Python's own way to an instance's `__dict__`, where a class may have put a property of that name."""
    found = (vars(each).get("__dict__") for each in kind.__mro__)
    return next(
        (each for each in found if type(each) in (types.GetSetDescriptorType, types.MemberDescriptorType)), None
    )
