"""The JSON documents of a snapshot. Each carries a digest of itself, and is trusted only after it has been checked."""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ckptd.errors import DamageError, UnsupportedError, UsageError
from ckptd.format import keys, limits
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.shard import Array, Count, Digest, digest

T = TypeVar("T")

VERSION = 1
_GROUPS = 1024

Dimensions = Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)]
Rank = Annotated[int, Meta(ge=0, lt=limits.RANKS)]
Run = tuple[Rank, Rank, Annotated[int, Meta(ge=1)]]
"""Evenly spaced ranks: the first, the last and the step."""
Metrics = dict[str, Annotated[int, Meta(ge=-(2**53), le=2**53)] | float | Literal["NaN", "Infinity", "-Infinity"]]
Health = Literal["vital", "watched"] | None
"""A NaN makes its snapshot unhealthy if the tensor is vital, or is watched and has once been without."""
Kind = Literal["module", "optimizer", "scaler", "stateful", "value"]


class Piece(Struct, omit_defaults=True, gc=False):
    """A box of a tensor, stored in row-major order."""

    offset: Count
    """In elements, from the start of the part's array of that dtype."""
    start: Dimensions | None = None
    shape: Dimensions | None = None
    """Both are absent when the piece is the whole tensor."""


class Tensor(Struct, omit_defaults=True, gc=False):
    dtype: str
    shape: Dimensions
    pieces: tuple[Piece, ...] = ()
    """What this part adds to its group's copy."""
    group: Count = 0
    """An index into the table's groups."""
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

    def box(self, piece: Piece) -> Box:
        return Box.whole(self.shape) if piece.start is None or piece.shape is None else Box(piece.start, piece.shape)


class Table(Struct, dict=True):
    runs: Annotated[list[tuple[Run, ...]], Meta(max_length=_GROUPS)] = msgspec.field(name="groups")
    """The groups. Spelled out in every part, they would grow with the square of the ranks."""
    tensors: Annotated[dict[str, Tensor], Meta(max_length=limits.TENSORS)]
    sampled: dict[str, str] = {}
    """The replicated tensors that have a fingerprint, each with a label that the holders of the same box share."""

    @classmethod
    def of(cls, groups: Collection[Sequence[int]], tensors: dict[str, Tensor], sampled: dict[str, str]) -> "Table":
        if len(groups) > _GROUPS:
            raise UnsupportedError(f"a rank may share tensors with {_GROUPS} different sets of ranks at most")
        return cls([tuple(_as_runs(group)) for group in groups], tensors, sampled)

    @functools.cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """Sets of ranks, in rising order, whose pieces together make one copy of a tensor."""
        return [_ranks_in(runs) for runs in self.runs]


def _as_runs(ranks: Sequence[int]) -> list[Run]:
    runs: list[Run] = []
    for rank in ranks:
        if runs and (runs[-1][0] == runs[-1][1] or rank - runs[-1][1] == runs[-1][2]):
            runs[-1] = runs[-1][0], rank, rank - runs[-1][1]
        else:
            runs.append((rank, rank, 1))
    return runs


@functools.lru_cache(64)
def _ranks_in(runs: tuple[Run, ...]) -> tuple[int, ...]:
    return tuple(rank for first, last, step in runs for rank in range(first, last + 1, step))


class Item(Struct, omit_defaults=True):
    kind: Kind
    value: Raw
    """A tree, as `ckptd.format.values` describes."""
    type: str = ""
    """The class's name, for messages and checks. It is never imported."""
    replicated: bool = False
    lacks_gradients: bool = False
    """It was saved between the micro-batches of a step, whose gradients could not be reached."""


class Part(Struct):
    """What one rank contributes. The large fields stay unparsed until a reader needs them."""

    rank: Rank
    step: Count
    arrays: dict[str, Array]
    table: Raw
    items: dict[str, Item]
    rng: Raw
    fingerprints: bytes = b""
    """Eight bytes for each name in the table's `sampled`."""
    nan: list[str] = []
    watched_nan: list[str] = []
    """The vital and the watched tensors that hold a NaN."""

    @property
    def stored_bytes(self) -> int:
        return sum(array.stored_bytes for array in self.arrays.values())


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
    parts: Annotated[list[Digest], Meta(min_length=1, max_length=limits.RANKS)]
    bytes: Count
    nan: list[str] = []
    tolerated_nan: list[str] = []
    drifted: list[str] = []
    unbroken_since: Count = 0
    """Every save of the launch from this count to this snapshot's was committed."""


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
    if kind is Commit and (version := parse(body, _Versioned, where).version) != VERSION:
        raise UnsupportedError(f"{where} has format version {version}, and this ckptd reads {VERSION}; upgrade ckptd")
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


def parse_table(part: Part, parts: int, where: str) -> Table:
    """A part's tensor table, in which every piece lies inside its tensor and its array, and claims no more bytes
    than are stored."""
    table: Table = parse(part.table, Table, where)
    if not all(_is_group(runs, part.rank, parts) for runs in table.runs):
        raise DamageError(f"{where} names ranks that have no part")
    lengths = dict.fromkeys(DTYPES, 0) | {name: a.nbytes // DTYPES[name].size for name, a in part.arrays.items()}
    unclaimed = lengths.copy()
    for name, tensor in table.tensors.items():
        sound = tensor.dtype in lengths and tensor.group < len(table.runs)
        if 0 in tensor.shape:
            sound &= math.prod(filter(None, tensor.shape)) <= 2**53
        for piece in tensor.pieces + tensor.own if sound else ():
            whole = piece.start is None and piece.shape is None
            size = math.prod(tensor.shape if whole else piece.shape or ())
            unclaimed[tensor.dtype] -= size
            sound &= size > 0 and unclaimed[tensor.dtype] >= 0 and piece.offset + size <= lengths[tensor.dtype]
            sound &= whole or _lies_within(piece, tensor.shape)
        if tensor.strides or tensor.base:
            sound &= len(tensor.strides) in (0, len(tensor.shape)) and _is_sound_view(tensor, table)
        if not sound:
            raise DamageError(f"{where} describes an impossible tensor {name!r:.200}")
    return table


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    if not strides or 0 in shape:
        return math.prod(shape)
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _is_sound_view(tensor: Tensor, table: Table) -> bool:
    base = table.tensors.get(tensor.base)
    return not tensor.base or (
        base is not None
        and (base.dtype, base.strides, base.base) == (tensor.dtype, (), "")
        and tensor.base_offset + extent(tensor.shape, tensor.strides) <= math.prod(base.shape)
    )


def _is_group(runs: tuple[Run, ...], rank: int, parts: int) -> bool:
    return (
        all(first <= last < parts for first, last, _ in runs)
        and all(earlier[1] < later[0] for earlier, later in itertools.pairwise(runs))
        and any(rank in range(first, last + 1, step) for first, last, step in runs)
    )


def _lies_within(piece: Piece, shape: tuple[int, ...]) -> bool:
    return (
        piece.start is not None
        and piece.shape is not None
        and len(piece.start) == len(piece.shape) == len(shape)
        and all(a + n <= m for a, n, m in zip(piece.start, piece.shape, shape, strict=True))
    )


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
