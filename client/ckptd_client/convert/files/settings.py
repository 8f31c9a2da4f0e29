"""Enums and OmegaConf's configurations, from their pickles. Neither their classes nor OmegaConf need be installed."""

import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

from ckptd.errors import UnsupportedError
from ckptd.format import configs, limits
from ckptd.format.decoder import Decoder
from ckptd_client.convert.files.pickles import Record, name_of

CONTAINERS = {
    "omegaconf.dictconfig.DictConfig": dict,
    "omegaconf.listconfig.ListConfig": list,
    "omegaconf.tupleconfig.TupleConfig": tuple,
}
_HINTS = {
    "typing.Any": "Any",
    "builtins.long": "builtins:int",
    "builtins.unicode": "builtins:str",
    "builtins.type": "None",
    "builtins.Ellipsis": "...",
    "pathlib.Path": "Path",
}
_GENERICS = ("typing.Dict", "typing.List", "typing.Tuple", "typing.Union", "typing.Literal")


def enum_member(raw: Any) -> enum.Enum | None:
    """A stand-in that is stored as the member would be. None if `raw` does not look like one.

    A pickle does not say what is an enum: a member is its class called with its value, or in some releases of Python
    that class's attribute. A restore looks only among the members of a real enum, so a wrong guess calls nothing.
    """
    if isinstance(raw, Record):
        is_bare = raw.called and len(raw.args) == 1 and raw.state is None and not (raw.elements or raw.pairs)
        kind, value = raw.qualified, raw.args[0] if is_bare else raw
    else:
        kind, _, value = raw.qualified.rpartition(".")
        value = value if raw.is_attribute else raw
    parts = value if type(value) is tuple else (value,)
    if not all(type(each) in (type(None), bool, int, float, str, bytes) for each in parts):
        return None
    loaded = Decoder().known_class(kind, None)
    module, _, name = kind.partition(":")
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper() and module not in sys.stdlib_module_names
    is_likely = is_class and (isinstance(raw, Record) or str(value).isupper())  # and not a method, or an inner class
    return _stand_in(kind, value) if (issubclass(loaded, enum.Enum) if loaded else is_likely) else None


@functools.lru_cache(4096, typed=True)
def _stand_in(kind: str, value: Any) -> enum.Enum:
    module, _, name = kind.partition(":")
    make: Any = enum.Enum
    return make("Imported", {"member": value}, module=module, qualname=name).member  # type: ignore[no-any-return]


class Configuration:
    """`value` makes what a record at a path stands for, and `excludes` says whether a path is left out."""

    def __init__(self, value: Callable[[Any, str], Any], excludes: Callable[[str], bool]) -> None:
        self._value, self._excludes = value, excludes
        self._interpolates = False

    def take_apart(self, config: Record, path: str) -> configs.Unbuilt:
        """As `configs.Parts` does with a live one."""
        data, details = self._node(config, path, 0)
        above, keys, flags = config, list[Any](), dict[str, Any]()
        for _ in range(limits.NESTING):
            if (parent := above.state.get("_parent")) is None:
                break
            if name_of(parent) in CONTAINERS:  # and not a union
                keys.insert(0, self._value(_about(above)["key"], path))
            above, flags = parent, (_about(parent).get("flags") or {}) | flags
        if keys and self._interpolates:
            details["within"] = [*self._node(above, f"{path}/..", 0), keys]
        elif inherited := {name: bool(flags[name]) for name in configs.INHERITED if flags.get(name) is not None}:
            details["flags"] = inherited | details.get("flags", {})
        return configs.Unbuilt(data, details)

    def _node(self, node: Record, path: str, depth: int) -> tuple[Any, configs.Details]:
        if depth > limits.NESTING:
            raise UnsupportedError(f"a configuration is nested over {limits.NESTING} deep, or contains itself")
        about, held = _about(node), node.state.get("_content", node.state.get("_val"))
        details = {"flags": self._value(about.get("flags"), path), "hint": _type_hint(about)}
        if name_of(held) == "omegaconf._missing._EscapedMissing":
            data = "\\" + held.args[0]
        elif isinstance(held, Record) and held.name.startswith("omegaconf."):
            data, holds = self._node(held, path, depth + 1)
            return data, {"hint": details["hint"], "holds": holds}
        elif node.name in CONTAINERS and type(held) in (dict, list, tuple):
            members = {}
            for raw, member in held.items() if type(held) is dict else enumerate(held):
                inner = f"{path}/{(key := self._value(raw, path))}"
                if type(held) is not dict or not self._excludes(inner):
                    members[key] = self._node(member, inner, depth + 1)
            plain = {key: each for key, (each, _) in members.items()}
            data = plain if type(held) is dict else CONTAINERS[node.name](plain.values())
            details["members"] = {key: each for key, (_, each) in members.items() if each}
            structure = about.get("object_type")
            details["class"] = structure and not structure.name.startswith("builtins.") and _hint(structure)
        else:
            data = self._value(held, path)
            self._interpolates |= type(data) is str and "${" in data
        return data, {name: each for name, each in details.items() if each}


def _about(node: Record) -> dict[str, Any]:
    return node.state["_metadata"].state  # type: ignore[no-any-return]


def _type_hint(about: dict[str, Any]) -> Any:
    hint = _hint(about.get("ref_type"))
    # A container's pickle has the arguments apart.
    if hint in (["Dict"], ["List"]):
        hint += [_hint(about.get(name)) for name in ("key_type", "element_type")[hint == ["List"] :]]
    return None if hint == "Any" else ["Union", hint, "None"] if about.get("optional") else hint


def _hint(raw: Any) -> Any:
    """`Any` for what is not understood, which only spares the value a check."""
    name = name_of(raw)
    if name in _HINTS:
        return _HINTS[name]
    if name in _GENERICS:
        return [name.removeprefix("typing.")]
    if name == "_operator.getitem" and name_of(raw.args[0]) in _GENERICS:
        generic, given = _hint(raw.args[0]), raw.args[1] if type(raw.args[1]) is tuple else raw.args[1:]
        if generic != ["Literal"]:
            return [*generic, *map(_hint, given)]
        return [*generic, *given] if all(type(each) in (str, int, bool) for each in given) else "Any"
    if name == "functools.reduce" and name_of(raw.args[0]) == "_operator.or_":
        return ["Union", *map(_hint, raw.args[1])]
    return raw.qualified if isinstance(raw, type) and issubclass(raw, Record) else "Any"
