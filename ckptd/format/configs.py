"""OmegaConf configurations, as plain data and the details that make it a configuration again.

No interpolation is resolved. OmegaConf has no public way to see a node without that, so this uses its private parts.
It is never imported: a program that has not done so has no configurations.
"""

import pathlib
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

Details = dict[str, Any]
"""A node's `flags`, its type `hint`, its `class` if it is structured, and the details of its `members` or, in a union,
of what it `holds`. Those that are empty are left out."""

_GENERICS: dict[Any, str] = {
    dict: "Dict",
    list: "List",
    tuple: "Tuple",
    typing.Union: "Union",
    types.UnionType: "Union",
}
_NAMED: dict[str, Any] = {"Any": Any, "None": type(None), "...": ..., "Path": pathlib.Path}
INHERITED = ("struct", "readonly", "allow_objects")


def is_loaded() -> bool:
    return hasattr(sys.modules.get("omegaconf"), "Container")


def is_config(value: object) -> bool:
    return is_loaded() and issubclass(type(value), sys.modules["omegaconf"].Container)


class Parts:
    """A configuration that has been taken apart."""

    def __init__(self, config: Any) -> None:
        self.classes: dict[str, type] = {}
        """Those that the details name."""
        self._interpolates = False
        self.data, self.details = self._node(config)
        if (parent := config._get_parent_container()) is None:
            return
        if self._interpolates:  # they may lead anywhere in the configuration that this is a part of
            keys = [config._key()]
            while (above := parent._get_parent_container()) is not None:
                keys, parent = [parent._key(), *keys], above
            self.details["within"] = [*self._node(parent), keys]
        elif flags := {flag: value for flag in INHERITED if (value := config._get_flag(flag)) is not None}:
            self.details["flags"] = self.details.get("flags", {}) | flags

    def _node(self, node: Any) -> tuple[Any, Details]:
        library, about, data = sys.modules["omegaconf"], node._metadata, node._value()
        details = {"flags": dict(about.flags), "hint": about.ref_type is not Any and self._hint(about.type_hint)}
        if isinstance(data, library.Node):
            data, holds = self._node(data)
            return data, {"hint": details["hint"], "holds": holds}
        if is_config(node) and isinstance(data, dict | list):
            members = {key: self._node(each) for key, each in _members(data)}
            plain = {key: each for key, (each, _) in members.items()}
            data = plain if type(data) is dict else (tuple if about.object_type is tuple else list)(plain.values())
            details["members"] = {key: each for key, (_, each) in members.items() if each}
            details["class"] = about.object_type not in (None, dict, list, tuple) and self._hint(about.object_type)
        elif isinstance(data, str):
            self._interpolates |= "${" in data
            data = f"\\{data}" if type(data).__name__ == "_EscapedMissing" else data
        return data, {name: each for name, each in details.items() if each}

    def _hint(self, hint: Any) -> Any:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Literal:
            return ["Literal", *arguments]
        if origin in _GENERICS:
            return [_GENERICS[origin], *map(self._hint, arguments)]
        if names := [name for name, each in _NAMED.items() if each is hint]:
            return names[0]
        if not isinstance(kind := origin or hint, type):
            return "Any"
        self.classes[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
        return name


class Unbuilt:
    """One that another tool's file holds. It is stored as the configuration would be, and needs no OmegaConf."""

    def __init__(self, data: Any, details: Details) -> None:
        self.data, self.details = data, details


class Builder:
    """`known` gives a loaded class by its name. Neither a constructor nor a default factory of such a class runs."""

    def __init__(self, known: Callable[[str], type | None]) -> None:
        self._library, self._known = sys.modules["omegaconf"], known
        self.unknown: list[str] = []

    def build(self, data: Any, details: Details) -> Any:
        config = self._node(data, details, None)
        if "within" in details:
            root, about, (*keys, key) = details["within"]
            parent = self._node(root, about, None)
            for each in keys:
                parent = _held(parent._value()[each])
            config._set_key(key)
            config._set_parent(parent)
            if key in dict(_members(parent._value())):
                parent._value()[key] = config
        return config

    def _node(self, data: Any, details: Details, key: Any) -> Any:
        library, utilities = self._library, sys.modules["omegaconf._utils"]
        optional, hint = utilities._resolve_optional(self._hint(details.get("hint", "Any")))
        if "holds" in details:
            held = self._node(data, details["holds"], None if utilities.is_union_annotation(hint) else key)
            if not utilities.is_union_annotation(hint):
                return held
            node = library.UnionNode(library.MISSING, hint, optional, key)
            vars(node)["_content"] = held
            held._set_parent(node)
            return node
        if type(data) in (dict, list, tuple):
            node = self._container(type(data), hint, details.get("class"))
            node._metadata.optional, node._metadata.key, about = optional, key, details.get("members", {})
            members = {name: self._node(each, about.get(name, {}), name) for name, each in _members(data)}
            vars(node)["_content"] = members if type(data) is dict else list(members.values())
            for member in members.values():
                member._set_parent(node)
        elif hint is Any:
            node = library.AnyNode(data, key, flags={"allow_objects": True})
        else:
            node = sys.modules["omegaconf.omegaconf"]._node_wrap(None, optional, data, key, hint)
        node._metadata.flags = dict(details.get("flags", {}))
        node._invalidate_flags_cache()
        return node

    def _container(self, kind: type, hint: Any, structure: str | None) -> Any:
        library, utilities = self._library, sys.modules["omegaconf._utils"]
        if kind is dict:
            schema = self._hint(structure) if structure else Any
            keys, elements = utilities.get_dict_key_value_types(hint if schema is Any else schema)
            node = library.DictConfig({}, key_type=keys, element_type=elements)
            node._metadata.object_type = dict if schema is Any else schema
        elif kind is tuple and hasattr(library, "TupleConfig"):
            node = library.TupleConfig(())
        else:
            node = library.ListConfig([], element_type=utilities.get_list_element_type(hint))
        if hint is not Any:
            node._metadata.ref_type = hint
        return node

    def _hint(self, stored: Any) -> Any:
        """`Any`, if a class in it is not loaded or this OmegaConf cannot check it."""
        if type(stored) is str:
            if (found := _NAMED.get(stored) or self._known(stored)) is None:
                self.unknown.append(stored)
            return found or Any
        generic, *arguments = stored
        if generic not in (*_GENERICS.values(), "Literal"):
            raise ValueError("an unknown type hint")
        arguments = arguments if generic == "Literal" else list(map(self._hint, arguments))
        hint = getattr(typing, generic)[tuple(arguments)] if arguments else getattr(typing, generic)
        return hint if sys.modules["omegaconf._utils"].is_valid_value_annotation(hint) else Any


def _members(data: Any) -> Iterable[tuple[Any, Any]]:
    return data.items() if type(data) is dict else enumerate(data)


def _held(node: Any) -> Any:
    return node if is_config(node) else node._value()
