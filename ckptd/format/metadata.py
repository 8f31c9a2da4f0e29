"""The JSON documents of a snapshot. Each carries a digest of itself, and is trusted only after it has been checked."""

import math
import numbers
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ckptd.errors import DamageError, UnsupportedError, UsageError
from ckptd.format import keys, limits
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.meshes import Flat, Mesh, Rank, RankRuns
from ckptd.format.shard import Array, Count, Digest, digest

T = TypeVar("T")

VERSION = 2
ADDITIONS = ("derived", "OmegaConf", "item", "subclass", "flat", "interleave")
"""What a commit's `needs` may name."""

Dimensions = Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)]
Groups = Annotated[list[RankRuns], Meta(max_length=limits.GROUPS)]
Metrics = dict[str, Annotated[int, Meta(ge=-(2**53), le=2**53)] | float | Literal["NaN", "Infinity", "-Infinity"]]
Health = Literal["vital", "watched"] | None
"""A NaN makes its snapshot unhealthy if the tensor is vital, or is watched and has once been without."""
Kind = Literal["module", "optimizer", "scaler", "stateful", "value"]


class Piece(Struct, omit_defaults=True, gc=False):
    """A box of a tensor, stored in row-major order."""

    offset: Count
    """In elements, from the end of the rows in the part's array of that dtype."""
    start: Dimensions | None = None
    shape: Dimensions | None = None
    """Both are absent when the piece is the whole tensor."""


class Tensor(Struct, omit_defaults=True, gc=False):
    dtype: str
    shape: Dimensions
    pieces: tuple[Piece, ...] = ()
    """What this part adds to its group's copy, unless a row's rule says that."""
    row: Count | None = None
    group: Count = 0
    """Indices into the table's rows and the part's groups."""
    role: Literal["buffer", "trainable"] | None = None
    device: str = "cpu"
    own: tuple[Piece, ...] = ()
    """All that this rank held of a replicated tensor that had drifted."""
    strides: Dimensions = ()
    """Those that it had in memory, unless it was contiguous. Its pieces are in row-major order all the same."""
    base: str = ""
    """A contiguous tensor of the same item that it was a view of, from the element `base_offset` on."""
    base_offset: Count = 0
    health: Health = None
    flat: Flat | None = None
    """Its place in a flat buffer, if its row's one split cuts that, and no dimension."""
    master: str = ""
    """The tensor, in a wider dtype, of which it is the rounded copy."""

    def box(self, piece: Piece) -> Box:
        return Box.whole(self.shape) if piece.start is None or piece.shape is None else Box(piece.start, piece.shape)


class Rule(Struct):
    """How a group divides the tensors of a row."""

    mesh: Mesh
    shares: Count
    """Among how many of the replicas, from the first on, their boxes are shared out. With 0, each stores them whole."""


class Table(Struct, omit_defaults=True):
    """It names no rank, so that all those with the same state have the same table."""

    tensors: Annotated[dict[str, Tensor], Meta(max_length=limits.TENSORS)]
    rows: Annotated[list[Rule], Meta(max_length=limits.TENSORS)] = []
    groups: Groups = []
    sampled: dict[str, str] = {}
    """Version 1 has these two: the part's groups, and the first replica of each replicated tensor."""


class Item(Struct, omit_defaults=True):
    kind: Kind
    value: Raw
    """A tree, as `ckptd.format.values` describes."""
    type: str = ""
    """The class's name, for messages and checks. It is never imported."""
    replicated: bool = False
    lacks_gradients: bool = False
    """It was saved between the micro-batches of a step, whose gradients could not be reached."""
    needs: list[str] = []
    """The later additions to the format that its tree uses."""
    within: str = ""
    """The path at which it lay inside another item, whose tree refers to it."""
    pretrained: tuple[str, ...] = ()
    """Tensors of this part's table, each the bytes of a document that `ckptd.format.pretrained` describes."""


class Part(Struct):
    """What one rank contributes. A `Raw` field is parsed only when needed, and may refer to a shared document."""

    rank: Rank
    step: Count
    arrays: dict[str, Array]
    table: Raw
    items: dict[str, Item]
    rng: Raw
    groups: Groups = []
    """Sets of ranks, in the order of their mesh, whose pieces together make one copy of a tensor."""
    fingerprints: Raw = Raw(b'""')
    """Eight bytes for each tensor of the rows that have replicas."""
    shared: dict[Digest, Annotated[int, Meta(ge=1, le=limits.DOCUMENT_BYTES)]] = {}
    """The size of each shared document that the part refers to."""
    nan: list[str] = []
    watched_nan: list[str] = []
    """The vital and the watched tensors that hold a NaN."""

    @property
    def stored_bytes(self) -> int:
        return sum(array.stored_bytes for array in self.arrays.values())


class Indexed(Struct):
    """Several parts, whose digests are in a shared document."""

    count: Annotated[int, Meta(ge=1, le=limits.RANKS)]
    index: Digest


class Commit(Struct, kw_only=True):
    version: int = VERSION
    id: Annotated[str, Meta(pattern=rf"\A{keys.ID.pattern}\Z")]
    step: Count
    epoch: Count | None = None
    metrics: Metrics = {}
    created: Annotated[datetime, Meta(tz=True)]
    lineage: str
    """The launch that began this line of training."""
    parent: str | None = None
    """The snapshot that the launch last restored."""
    best: Annotated[str, Meta(pattern=r"(?s)\A.+:(min|max)\Z")] | None = None
    world_size: Count
    parts: Annotated[list[Digest], Meta(min_length=1, max_length=limits.RANKS)] | Indexed
    bytes: Count
    nan: list[str] = []
    tolerated_nan: list[str] = []
    drifted: list[str] = []
    unbroken_since: Count = 0
    """Every save of the launch from this count to this snapshot's was committed or held."""
    needs: list[str] = []
    """Later additions to the format that a reader of the parts must know."""

    @property
    def part_count(self) -> int:
        return self.parts.count if isinstance(self.parts, Indexed) else len(self.parts)


class Failure(Struct):
    reason: str


class _Versioned(Struct):
    version: int = VERSION


_GROUP = b'{"zarr_format":3,"node_type":"group","attributes":'
_SEAL = re.compile(rb'\{"digest":"([0-9a-f]{32})","ckptd":')


def seal(document: object, *, group: bool = False) -> bytes:
    """A document's stored form: by itself, or as the attributes of a Zarr group."""
    body = msgspec.json.encode(document)
    sealed = b'{"digest":"%s","ckptd":%s}' % (digest(body).encode(), body)
    return _GROUP + sealed + b"}" if group else sealed


def unseal(data: bytes, kind: type[T], where: str, *, group: bool = False) -> T:
    head, tail = (_GROUP, b"}}") if group else (b"", b"}")
    match = _SEAL.match(data, len(head))
    if not (match and data.startswith(head) and data.endswith(tail)):
        raise DamageError(f"{where} is cut short, or is not a ckptd document")
    body = memoryview(data)[match.end() : -len(tail)]
    if digest(body) != match[1].decode():
        raise DamageError(f"{where} does not match its digest")
    if kind is Commit and (version := parse(body, _Versioned, where).version) not in (1, VERSION):
        raise UnsupportedError(
            f"{where} has format version {version}, and this ckptd reads up to {VERSION}; upgrade ckptd"
        )
    return parse(body, kind, where)


def parse(data: bytes | memoryview | Raw, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise DamageError(f"{where} is malformed: {error!s:.200}") from None


def parse_part(data: bytes, rank: int, where: str) -> Part:
    part = unseal(data, Part, where, group=True)
    if part.rank != rank:
        raise DamageError(f"{where} belongs to rank {part.rank}")
    for dtype, array in part.arrays.items():
        counts = {len(array.digests), array.chunks, array.chunks if array.lengths is None else len(array.lengths)}
        if dtype not in DTYPES or array.nbytes % DTYPES[dtype].size or len(counts) > 1:
            raise DamageError(f"{where} describes an impossible array {dtype!r:.40}")
    return part


def store_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Metrics as strict JSON can hold them. One-element tensors and NumPy scalars count as numbers."""
    if not isinstance(metrics, Mapping) or len(metrics) > limits.METRICS:
        raise UsageError(f"metrics must be a dict of at most {limits.METRICS} names and numbers")
    stored: Metrics = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= limits.NAME:
            raise UsageError(f"{name!r:.200} is not a metric name: use up to {limits.NAME} bytes of printable text")
        number = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
        if not isinstance(number, numbers.Real):
            raise UsageError(f"metric {name!r} is a {type(value).__name__}, not one number; put it in the state")
        if isinstance(number, numbers.Integral) and abs(int(number)) <= 2**53:
            stored[name] = int(number)
        elif math.isfinite(number):
            stored[name] = float(number)
        else:
            stored[name] = "NaN" if math.isnan(number) else "Infinity" if float(number) > 0 else "-Infinity"
    return stored


def load_metrics(stored: Metrics) -> dict[str, float]:
    return {name: float(value) if isinstance(value, str) else value for name, value in stored.items()}
