"""A snapshot as a flat list of tensors and values, each with every version of it that the ranks saved."""

import logging
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import DamageError
from ckptd.format import limits
from ckptd.format.decoder import Decoder, blaming
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import WIDER, widen
from ckptd.format.shard import digest
from ckptd.format.values import (
    COMPOSITE_TAGS,
    GENERATOR_TAGS,
    NAMESPACES,
    REBUILT,
    SEQUENCES,
    TENSOR_TAGS,
    Node,
    attributes_in,
    tag_of,
)
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.reader import read_arrays
from ckptd.system import globs

log = logging.getLogger("ckptd")

Path = tuple[str, ...]

_RECORDS = ("OrderedDict", "Counter", "defaultdict", "namedtuple", "dataclass", "object", *NAMESPACES)
_CONTAINERS = (*TENSOR_TAGS, *SEQUENCES, *_RECORDS, *COMPOSITE_TAGS, "pairs", "deque")
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}"}


class Branch(NamedTuple):
    """A container, whose members are entries of their own."""

    type: str
    whole: bool = False
    """Whether its members are parts of a tensor, which mean nothing by themselves."""


class Value(NamedTuple):
    tree: bytes
    """As JSON, in which 1, 1.0 and True differ."""

    def text(self, room: int) -> str:
        """Much as Python would write it, in at most `room` characters."""
        with blaming("a stored value is malformed"):
            return _cut(_text(msgspec.json.decode(self.tree), room), room)

    def plain(self) -> object:
        """The value itself if it is a JSON scalar or a sequence of them, and otherwise None."""
        node = msgspec.json.decode(self.tree)
        if tag_of(node) in ("list", "tuple") and not any(map(_is_compound, node[1:])):
            return node[1:]
        return None if _is_compound(node) else node


class Version(NamedTuple):
    ranks: tuple[int, ...]
    content: Source | Value | Branch


class Entry(NamedTuple):
    path: Path
    versions: list[Version]
    """Lowest rank first. Each stored copy of a tensor is a version, although the copies may be equal."""

    @property
    def name(self) -> str:
        return "/".join(self.path)

    def seen_by(self, rank: int | None) -> list[Version]:
        """The rank's own version, or all of them if it has none."""
        return [version for version in self.versions if rank in version.ranks] or self.versions


def entries(catalog: Catalog, patterns: Sequence[str] = ()) -> list[Entry]:
    """Everything in a snapshot, or what one of `patterns` selects. A container comes right before its members."""
    found: list[Entry] = []
    for name, item in catalog.items.items():
        held: dict[Path, dict[str | Value | Branch, set[int]]] = {}
        with blaming(f"the item {name!r} of {catalog.snapshot} is malformed"):
            for tree, ranks in catalog.item(name).versions:
                for path, leaf in _flatten(_tidied(tree) if item.kind == "optimizer" else tree, (name,)):
                    held.setdefault(path, {}).setdefault(leaf, set()).update(ranks)
        first = {path: position for position, path in enumerate(held)}
        for path in sorted(held, key=lambda path: [first[path[: depth + 1]] for depth in range(len(path))]):
            if not patterns or any(selects(pattern, "/".join(path)) for pattern in patterns):
                versions = [each for leaf, ranks in held[path].items() for each in _versions(catalog, leaf, ranks)]
                found.append(Entry(path, sorted(versions, key=lambda version: version.ranks)))
    return found


def selects(pattern: str, name: str) -> bool:
    return globs.matches(pattern.rstrip("/"), name)


def bytes_of(source: Source) -> int:
    return math.prod(source.tensor.shape) * DTYPES[source.tensor.dtype].size


def describe(content: Source | Value | Branch, room: int = 80) -> str:
    if isinstance(content, Source):
        return f"{content.tensor.dtype} {list(content.tensor.shape)}"
    return content.type if isinstance(content, Branch) else content.text(room)


def contrast(old: Source | Value | Branch, new: Source | Value | Branch, room: int) -> tuple[str, str]:
    """Both descriptions. Those of long values begin shortly before the first place where they differ."""
    texts = [describe(content, 1 << 20) for content in (old, new)]
    common = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    if common > room // 2 and max(map(len, texts)) > room:
        texts = ["..." + text[common - room // 4 :] for text in texts]
    return _cut(texts[0], room), _cut(texts[1], room)


def small_tensors(catalog: Catalog, found: Sequence[Entry]) -> dict[tuple[str, int], str]:
    """By name and rank, the elements of tensors that stand for numbers, such as a loss or a counter.

    Each may cost the read of a whole chunk, so an item that has many is passed over.
    """
    by_item: dict[str, list[Source]] = {}
    for path, versions in found:
        for _, content in versions:
            if isinstance(content, Source) and content.tensor.shape in ((), (1,)) and is_numeric(content):
                by_item.setdefault(path[0], []).append(content)
    sources = [source for few in by_item.values() if len(few) <= 16 for source in few]
    try:
        read = zip(sources, read_arrays(catalog, ((source, None) for source in sources)), strict=True)
    except DamageError as error:
        log.warning("%s, so no tensor's value is shown", error)
        return {}
    return {(source.name, source.rank): str(widen(array, source.tensor.dtype).flat[0]) for source, array in read}


def is_numeric(source: Source) -> bool:
    """False for a type whose values only torch knows."""
    return source.tensor.dtype in WIDER or DTYPES[source.tensor.dtype].zarr == source.tensor.dtype


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "~"
    return name


def _versions(catalog: Catalog, leaf: str | Value | Branch, ranks: set[int]) -> Iterator[Version]:
    if not isinstance(leaf, str):
        yield Version(tuple(sorted(ranks)), leaf)
        return
    while ranks:
        source = catalog.source_in(leaf, min(ranks))
        sharers = {source.rank} if source.tensor.own else ranks.intersection(catalog.group(source))
        yield Version(tuple(sorted(sharers)), source)
        ranks = ranks - sharers


def _tidied(optimizer: Node) -> Node:
    """An optimizer's tree without its empty sections, and with each group's settings beside its parameters."""
    groups = [
        group["settings"] | {"params": group["params"]} if type(group["settings"]) is dict else group
        for group in optimizer["param_groups"][1:]
    ]
    return {name: section for name, section in optimizer.items() if section} | {"param_groups": ["list", *groups]}


def _flatten(node: Node, path: Path) -> Iterator[tuple[Path, str | Value | Branch]]:
    """A tree's containers, values and tensors, the last by their names in the table."""
    if len(path) > 3 * limits.NESTING:
        raise ValueError("nested too deeply")
    if tag_of(node) in TENSOR_TAGS:
        yield path, str(node[1])
        if attributes := attributes_in(node):
            yield (*path, "attributes"), Branch("attributes", whole=True)
            for name, child in attributes.items():
                yield from _flatten(child, (*path, "attributes", name))
    elif opened := _open(node):
        yield path, Branch(opened[0], tag_of(node) in COMPOSITE_TAGS)
        taken: set[str] = set()
        for key, child in opened[1]:
            taken.add(name := unused(key, taken))  # 1 and "1" may both be keys
            yield from _flatten(child, (*path, name))
    else:
        yield path, Value(msgspec.json.encode(node))


def _open(node: Node) -> tuple[str, list[tuple[str, Node]]] | None:
    """A container's type and members. A sequence of simple values counts as one value."""
    tag = tag_of(node)
    if type(node) is dict:
        return "dict", list(node.items())
    if tag == "pairs":
        names = (key if type(key) is str else _text(key, limits.TENSOR_NAME) for key in node[1::2])
        return "dict", list(zip(names, node[2::2], strict=True))
    if tag in SEQUENCES and any(map(_is_container, node[1:])):
        return str(tag), [(str(index), child) for index, child in enumerate(node[1:])]
    if tag in (*_RECORDS, "deque", *COMPOSITE_TAGS) and (inner := _open(node[1])):
        if tag == "deque":
            return f"deque(maxlen={node[2]})", inner[1]
        if tag in COMPOSITE_TAGS:
            return f"{node[2]} {node[3]}" if tag in ("sparse", "quantized") else str(tag), inner[1]
        return node[2].rpartition(":")[2] if tag in ("namedtuple", "dataclass", "object") else str(tag), inner[1]
    return None


def _is_compound(node: Node) -> bool:
    return type(node) in (dict, list)


def _is_container(node: Node) -> bool:
    return type(node) is dict or tag_of(node) in _CONTAINERS


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def _text(node: Node, room: int) -> str:
    tag = tag_of(node)
    if tag is None:
        return repr(node[:room] if type(node) is str else node)
    if tag in _BRACKETS:
        members = ", ".join(_text(child, room) for child in node[1 : room + 1])
        return _BRACKETS[tag][0] + members + _BRACKETS[tag][1] if members or tag in ("list", "tuple") else f"{tag}()"
    if tag == "deque":
        return f"deque({_text(node[1], room)}, maxlen={node[2]})"
    if tag in GENERATOR_TAGS:
        return f"<{tag} {digest(msgspec.json.encode(node))[:8]}>"
    if tag in REBUILT and not (tag == "int" and len(node[1]) > 1000):  # Python refuses to print a huge integer
        return " ".join(line.strip() for line in repr(Decoder().decode(node)).splitlines())
    return f"{node[2].rpartition(':')[2] if tag == 'enum' else tag}({_text(node[1], room)})"
