"""A stored tree as people see it: containers with named members, and values as text."""

import functools
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from ckptd.format import limits
from ckptd.format.decoder import MALFORMED, Decoder, blaming
from ckptd.format.shard import digest
from ckptd.format.values import (
    COMPOSITE_TAGS,
    GENERATOR_TAGS,
    INSTANCE_TAGS,
    REBUILT,
    RECORD_TAGS,
    SEQUENCES,
    SUBCLASS_TAGS,
    TENSOR_TAGS,
    Node,
    attributes_in,
    tag_of,
)

Members = Mapping[str, Node]

_ATTRIBUTES = "attributes"
"""The member of a tensor that has any, and its tag, which is in no stored tree."""
_RECORDS = (*RECORD_TAGS, "state_dict")
_CONTAINERS = {*TENSOR_TAGS, *SEQUENCES, *_RECORDS, *COMPOSITE_TAGS, *SUBCLASS_TAGS, "pairs", "deque"}
_COMPOUND = {dict, list}
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}"}
_TENSOR = re.compile(rf'\["(?:{"|".join((*TENSOR_TAGS, _ATTRIBUTES))})"'.encode())
_dtype_name = functools.lru_cache(64)(str)


class Branch(NamedTuple):
    """A container, whose members are entries of their own."""

    type: str
    whole: bool = False
    """Whether its members are parts of a tensor, which mean nothing by themselves."""
    subclass: bool = False


class Value(msgspec.Struct, frozen=True, gc=False):
    tree: bytes
    """As JSON, in which 1, 1.0 and True differ."""

    def text(self, room: int) -> str:
        """Much as Python would write it, in at most `room` characters."""
        try:
            return cut(_text(msgspec.json.decode(self.tree), room), room)
        except MALFORMED:  # only now, since entering it costs more than most values do
            with blaming("a stored value is malformed"):
                raise

    def plain(self) -> object:
        """The value itself if it is a JSON scalar or a sequence of them, and otherwise None."""
        node = msgspec.json.decode(self.tree)
        if tag_of(node) in ("list", "tuple") and _COMPOUND.isdisjoint(map(type, node)):
            return node[1:]
        return None if type(node) in _COMPOUND else node


_DICT = Branch("dict")


def opened(node: Node) -> tuple[str | Branch, Members] | None:
    """A container, or a tensor by its name in the table, with its members. A sequence of simple values is one value."""
    if type(node) is not list:
        return (_DICT, node) if type(node) is dict else None
    tag = tag_of(node)
    if tag in SEQUENCES:
        if _COMPOUND.isdisjoint(map(type, node)) or not any(map(_is_container, node)):
            return None
        return Branch(tag), dict(zip(map(str, range(len(node) - 1)), node[1:], strict=True))
    if tag in TENSOR_TAGS:
        return str(node[1]), {_ATTRIBUTES: [_ATTRIBUTES, dict(held.items())]} if (held := attributes_in(node)) else {}
    if tag == "shards":
        return Branch(f"shards of {node[3]['shape']}", whole=True, subclass=True), {"shard": node[1]}
    if tag == "subclass":
        kind = f"{node[2].rpartition(':')[2]} {node[3]['dtype']} {node[3]['shape']}"
        return Branch(kind, whole=True, subclass=True), {**node[1], unused("context", node[1]): node[4]}
    if tag == "pairs":
        members: dict[str, Node] = {}
        for key, child in zip(node[1::2], node[2::2], strict=True):
            name = key if type(key) is str else _text(key, limits.TENSOR_NAME)
            members[unused(name, members)] = child  # 1 and "1" may both be keys
        return _DICT, members
    if tag not in (*_RECORDS, "deque", *COMPOSITE_TAGS, _ATTRIBUTES, "instance"):
        return None
    if not (inner := opened(node[1])):
        own = tag == "derived" and node[3]["own"]
        return (Branch(node[2].rpartition(":")[2]), {"elements": node[1], _ATTRIBUTES: own}) if own else None
    if tag == "deque":
        return Branch(f"deque(maxlen={node[2]})"), inner[1]
    if tag in (*COMPOSITE_TAGS, _ATTRIBUTES):
        return Branch(f"{node[2]} {node[3]}" if tag in ("sparse", "quantized") else str(tag), whole=True), inner[1]
    if tag == "state_dict":
        return Branch(f"state_dict of item({node[2]!r})"), inner[1]
    if tag == "derived" and (own := node[3]["own"]):
        inner = inner[0], {**inner[1], unused(_ATTRIBUTES, inner[1]): own}
    return Branch(node[2].rpartition(":")[2] if tag in INSTANCE_TAGS else str(tag)), inner[1]


def has_tensors(trees: Iterable[bytes]) -> bool:
    """Whether there is a tensor in any of these, or a part of one. In JSON, no string can look like its tag."""
    return any(map(_TENSOR.search, trees))


def count_values(nodes: Collection[Node], depth: int, *, versions: bool) -> int:
    """The values in the ranks' trees for one place. With `versions`, each counts as often as it differs among them."""
    if len(nodes) == 1:
        return _count(next(iter(nodes)), depth)
    check_depth(depth)
    inner = [each[1] for each in map(opened, nodes) if each]
    count = len(nodes) - len(inner) if versions else int(len(inner) < len(nodes))
    for name in names_of(inner) if inner else ():
        distinct = {msgspec.json.encode(each[name]): each[name] for each in inner if name in each}
        count += count_values(distinct.values(), depth + 1, versions=versions)
    return count


def names_of(versions: list[Members]) -> Collection[str]:
    return versions[0] if len(versions) == 1 else {name: None for members in versions for name in members}


def check_depth(depth: int) -> None:
    if depth > 3 * limits.NESTING:
        raise ValueError("nested too deeply")


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "~"
    return name


def cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def _count(node: Node, depth: int) -> int:
    if not (found := opened(node)):
        return 1
    check_depth(depth)
    count = 0
    for child in found[1].values():
        count += _count(child, depth + 1) if type(child) in _COMPOUND else 1
    return count


def _is_container(node: Node) -> bool:
    return type(node) is dict or tag_of(node) in _CONTAINERS


def _text(node: Node, room: int) -> str:
    tag = tag_of(node)
    if tag is None:
        return repr(node[:room] if type(node) is str else node)
    if tag in _BRACKETS:
        members = _joined(node[1 : room + 1], room, _text)
        return _BRACKETS[tag][0] + members + _BRACKETS[tag][1] if members or tag in ("list", "tuple") else f"{tag}()"
    if tag == "deque":
        return f"deque({_text(node[1], room)}, maxlen={node[2]})"
    if tag in GENERATOR_TAGS:
        return f"<{tag} {digest(msgspec.json.encode(node))[:8]}>"
    if tag in REBUILT and not (tag == "int" and len(node[1]) > 1000):  # Python refuses to print a huge integer
        value = Decoder().decode(node)
        if tag == "numpy.array" and value.size and value.dtype.kind in "biufc":
            # NumPy's own text takes ten times as long, and rounds off or leaves out what may be the one difference.
            return f"array({_numbers(value, room)}, dtype={_dtype_name(value.dtype)})"
        return " ".join(line.strip() for line in repr(value).splitlines())
    return f"{node[2].rpartition(':')[2] if tag in ('enum', 'derived') else tag}({_text(node[1], room)})"


def _numbers(array: Any, room: int) -> str:
    return f"[{_joined(array, room, _numbers)}]" if array.ndim else str(array)


def _joined(members: Iterable[Any], room: int, text: Callable[[Any, int], str]) -> str:
    """Only as many as it takes to overfill the room."""
    texts, used = [], 0
    for member in members:
        texts.append(text(member, room))
        if (used := used + len(texts[-1])) > room:
            break
    return ", ".join(texts)
