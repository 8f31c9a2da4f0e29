"""Tensor subclasses from their inner tensors, which are filled, cut and joined as the bits that they are."""

import functools
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch import nn

from ckptd.errors import printable
from ckptd.format import limits
from ckptd.format.boxes import Box, Shape, tiles
from ckptd.format.derived import set_attributes
from ckptd.format.values import SUBCLASS_TAGS, Node, tag_of, tensor_nodes
from ckptd.reading.catalog import NOBODY, Held, Source
from ckptd_client.restore.blocks import MisfitError, inner_boxes, mentions, spanned, unknown_contexts
from ckptd_client.restore.shards import Shard, shape_of
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import as_parameter, dtensor_like, flatten, is_flattened, shell, trusted
from ckptd_client.runtime.tensors import PLAIN, TORCH_DTYPES
from ckptd_client.state.adapters import torchao
from ckptd_client.state.attributes import state_of_object
from ckptd_client.state.contexts import DEVICE, ContextEncoder

if TYPE_CHECKING:
    from ckptd_client.restore.filler import Filler


def subclass(filler: "Filler", held: Held, live: Any, like: Any, sharers: frozenset[int], reuse: bool) -> Any:
    """A saved subclass as a value. It is laid out `like` a tensor, or else like one of the filler's parameters."""
    node, holders = held.versions[0]
    path = node[2] if node[0] == "shards" else next((n[1] for _, n in tensor_nodes(node[1], "")), "").rpartition("/")[0]
    if like is None and node[0] == "shards":
        layout = filler.shards.layout(node)
        alike = [each for each in filler.parameters.values() if each.shape == layout.shape and _torch.is_dtensor(each)]
        like = min(alike, key=lambda each: filler.placement_of(each, path).mesh != layout.mesh, default=None)
    if (key := (msgspec.json.encode(node), holders, id(like))) not in filler.shards.built:
        needed = reuse or isinstance(like, torch.Tensor)
        assembly = _Assembly(filler, path or held.path, like, sharers, reuse=reuse, must=is_held(live), needed=needed)
        filler.shards.built[key] = assembly.build(node, holders, live), like
    return filler.shards.built[key][0]


def fill_subclass(filler: "Filler", held: Held, live: torch.Tensor, sharers: frozenset[int] = NOBODY) -> bool:
    """Fill a module's or an optimizer's tensor, if it was saved as a subclass."""
    node, holders = filler.catalog.pick(held)
    if found := tag_of(node) in SUBCLASS_TAGS:
        _Assembly(filler, held.path, live, sharers, reuse=True, must=True, needed=True).build(node, holders, live)
    return found


def named_in_context(filler: "Filler", name: str, attributes: dict[str, Any] | None) -> Any:
    """A class or function in a context, or with `attributes` an instance. The live tensor may vouch for it."""
    if (found := filler.named.get(name) or trusted(name)) is None:
        text = f"{printable(name)} is in the context of a tensor subclass, and torch.load would not use it here"
        (filler.notes if filler.cpu_only else filler.problems).append(
            f"{text}; see torch.serialization.add_safe_globals"
        )
        return name if attributes is None else attributes
    if attributes is None:
        return found
    set_attributes(instance := object.__new__(found), attributes)
    return instance


class _Assembly:
    """The restore of one saved subclass, or of the shards of a DTensor that were stored as they were.

    `like` is the tensor whose layout it gets. With `reuse`, a live one of the same class is filled in place, and with
    `must` any other is a mismatch. If it is `needed`, so is a class that cannot be built.
    """

    def __init__(
        self, filler: "Filler", path: str, like: Any, sharers: frozenset[int], *, reuse: bool, must: bool, needed: bool
    ) -> None:
        self._filler, self._path = filler, path
        self._like: Any = like if isinstance(like, torch.Tensor) else None
        self._sharers, self._reuse, self._must, self._needed = sharers, reuse or must, must, needed or must

    def build(self, node: Node, holders: frozenset[int], live: Any) -> Any:
        """`live`, if there is a mismatch."""
        filler, like, facts = self._filler, self._like, node[3]
        shape = filler.shards.layout(node).shape if node[0] == "shards" else tuple(facts["shape"])
        if self._must and live.shape != shape:
            return self._problem(f"has shape {tuple(live.shape)}, but was saved with {shape}", live)
        if self._must and live.is_meta:
            return self._problem("is on the meta device: give it memory before restoring", live)
        if _torch.is_spread(like) and not _torch.is_dtensor(like):
            return self._problem("was saved as a tensor subclass, which FSDP1 and ZeRO cannot divide", live)
        spread = filler.placement_of(like, self._path) if _torch.is_dtensor(like) and like.shape == shape else None
        boxes = spread.boxes if spread else (Box.whole(shape),)
        fits = _torch.is_dtensor(live) and spread and filler.placement_of(live, self._path) == spread
        old = _torch.local_tensor(live) if self._reuse and (fits or not (spread or _torch.is_dtensor(live))) else None
        self._sharers = spread.group if spread else self._sharers
        try:
            local = self._local(node, holders, boxes, old)
        except MisfitError as error:
            if filler.cpu_only and node[0] == "shards" and filler.shards.own(node, holders):
                filler.notes.append(f"{printable(self._path)} is this rank's shard alone, since {error}")
                return self._local(node, holders, filler.shards.own(node, holders), None)
            return self._problem(
                f"was saved in shards that cannot be made into those wanted here without dequantizing, since {error}; "
                "use the layout that saved it, or exclude it",
                live,
            )
        if local is old or not isinstance(local, torch.Tensor):
            return live if local is old else local
        tensor = dtensor_like(like, local) if spread else local
        if facts.get("parameter"):
            as_parameter(tensor)
        return tensor.requires_grad_() if facts.get("requires_grad") else tensor

    def _local(self, node: Node, holders: frozenset[int], boxes: tuple[Box, ...], old: Any) -> Any:
        shards, wanted = self._filler.shards, boxes[0]
        if node[0] == "shards" and shards.own(node, holders) == boxes:
            own = frozenset([self._filler.catalog.rank or 0])
            wanted = Box.whole(shape_of(self._filler.catalog, node[1], own))
            return self._tensor([Shard(node[1], own, wanted)], wanted, old, 0)
        if boxes[1:]:
            raise MisfitError("its shards are interleaved here")
        if not wanted.size and self._like is not None and _torch.is_dtensor(self._like):
            return (
                old if old is not None else torch.empty(wanted.shape, dtype=self._like.dtype, device=self._like.device)
            )
        if node[0] != "shards":
            return self._tensor([Shard(node, holders, Box.whole(tuple(node[3]["shape"])))], wanted, old, 0)
        holding = shards.holding(node, wanted)
        if [each.box for each in holding] != [wanted]:
            # Of all shards, since one alone would not show that its context tells where it lies.
            first, *others = (unknown_contexts(each) for each, _ in shards.versions(node))
            if any(each != first for each in others):
                raise MisfitError("the ranks' shards have different contexts")
        return self._tensor(holding, wanted, old, 0)

    def _tensor(self, shards: list[Shard], wanted: Box, old: Any, depth: int, on_host: bool = False) -> Any:
        if depth > limits.NESTING:
            raise ValueError("nested too deeply")
        kinds = {each.node[2] if tag_of(each.node) == "subclass" else None for each in shards}
        if len(kinds) > 1:
            raise MisfitError("some ranks had quantized their shards and others had not")
        if kind := kinds.pop():
            return self._subclass(kind, shards, wanted, old, depth)
        if self._must and not depth and is_flattened(old):
            return self._problem(f"is a {type(old).__name__} here, but was saved as a plain tensor", old)
        if [each.box for each in shards] == [wanted]:
            place = functools.partial(self._place, on_host)
            return self._filler.build(Held(self._path, [shards[0][:2]]), old, place, self._sharers_of(shards[0]))
        return self._joined(shards, wanted, old, on_host)

    def _subclass(self, kind: str, shards: list[Shard], wanted: Box, old: Any, depth: int) -> Any:
        _, nodes, _, facts, context = shards[0].node
        dtype, name = TORCH_DTYPES[facts["dtype"]], kind.partition(":")[2]
        same = is_flattened(old) and (type(old).__qualname__, old.shape, old.dtype) == (name, wanted.shape, dtype)
        if self._must and not same and not depth:
            return self._problem(
                f"is a {type(old).__name__} of {old.dtype} here, but was saved as a {printable(name)} of {dtype}; "
                "set it up as it was, such as by quantizing it, before the restore",
                old,
            )
        held, live_context = flatten(old) if same else ({}, None)
        is_cut, inner, shapes = [each.box for each in shards] != [wanted], {}, {}
        if any(each.node[1].keys() != nodes.keys() for each in shards):
            raise MisfitError("the ranks' shards consist of different tensors")
        for key, node in nodes.items():
            if is_cut:
                parts, box = self._inner(kind, key, shards, wanted, held.get(key))
            else:
                box = Box.whole(tuple(node[3]["shape"]) if tag_of(node) == "subclass" else ())
                parts = [Shard(node, shards[0].holders, box)]
            shapes[key] = box.shape
            inner[key] = self._tensor(parts, box, held.get(key), depth + 1, facts["device"] != "cpu")
        if is_cut:
            context, *others = (torchao.context_for(kind, each.node[4], wanted.shape, shapes) for each in shards)
            if any(each != context for each in others):
                raise MisfitError("the ranks' shards have different contexts")
        device = self._device(facts["device"])
        encoder = ContextEncoder(old.device if same else device)
        differs = not same or encoder.encode(live_context, self._path) != context
        if is_cut and differs and not torchao.is_known(kind) and any(mentions(context, s.box.shape) for s in shards):
            raise MisfitError("its context holds the shape of a shard")
        if not differs and inner.keys() == held.keys() and all(inner[key] is held[key] for key in held):
            return old
        self._filler.given[DEVICE[1]], self._filler.named = device, encoder.named
        context = self._filler.build(Held(self._path, [(context, shards[0].holders)]), live_context)
        self._filler.named = {}
        found = trusted(kind)
        if not (isinstance(found, type) and issubclass(found, torch.Tensor) and _torch.dispatches(found)):
            return self._stand_in(kind, inner, context, old)
        if not all(isinstance(each, torch.Tensor) for each in inner.values()):  # which has been noted
            return inner | {"context": context}
        if self._must and same and differs:
            self._note(f"tensors of the class {printable(name)} had another context here, and have the saved one again")
        strides = torch.empty(wanted.shape, device="meta").stride() if is_cut else tuple(facts["strides"])
        unflatten = functools.partial(found.__tensor_unflatten__, inner, context, torch.Size(wanted.shape), strides)  # type: ignore[attr-defined]
        if is_cut and not _has_shape(unflatten, wanted.shape):
            raise MisfitError("its context holds the shape of a shard")
        tensor = old if same else shell(found, wanted.shape, strides, dtype, device)
        # Only once the inner tensors have been read, since the class may copy them or compute with them.
        self._filler.updates.append(lambda: _become(tensor, unflatten(), held))
        return tensor

    def _inner(self, kind: str, key: str, shards: list[Shard], wanted: Box, old: Any) -> tuple[list[Shard], Box]:
        parts = [each._replace(node=each.node[1][key]) for each in shards]
        if any(tag_of(each.node) not in ("tensor", "parameter", "subclass") for each in parts):
            raise MisfitError(f"its {key} is not a dense tensor")
        shapes = [(shape_of(self._filler.catalog, node, holders), box) for node, holders, box in parts]
        examples = shapes if old is None else [*shapes, (tuple(old.shape), wanted)]
        shared = {dim for shape, box in examples for dim in spanned(shape, box.shape)}
        boxes = [inner_boxes(kind, key, shape, box, wanted, shared) for shape, box in shapes]
        if len({here for _, here in boxes}) > 1:
            raise MisfitError("the ranks' shards have blocks of different sizes")
        if old is not None and old.shape != boxes[0][1].shape:  # as when it is the transpose of a square
            raise MisfitError(f"its {key} would have the shape {boxes[0][1].shape}, and has {tuple(old.shape)} here")
        return [each._replace(box=there) for each, (there, _) in zip(parts, boxes, strict=True)], boxes[0][1]

    def _joined(self, shards: list[Shard], wanted: Box, old: Any, on_host: bool) -> Any:
        filler, copies = self._filler, dict[Box, list[Source]]()
        for each in shards:
            source = filler.source(each.node[1], each.holders, None, self._sharers_of(each))
            filler.catalog.locate(source, Box.whole(each.box.shape))  # before anything is allocated
            copies.setdefault(each.box, []).append(source)
        stored = [source.tensor for sources in copies.values() for source in sources]
        overlaps = {box: overlap for box in copies if (overlap := box.meet(wanted))}
        if len({each.dtype for each in stored}) > 1 or not tiles(list(overlaps.values()), wanted):
            raise MisfitError("their blocks do not make it whole")
        dtype = TORCH_DTYPES[stored[0].dtype]
        if type(old) in PLAIN and _fits(old, wanted.shape, dtype):
            filler.targets.append(tensor := old)
        else:
            tensor = torch.empty(wanted.shape, dtype=dtype, device=self._device(stored[0].device, on_host))
        for box, overlap in overlaps.items():
            if copies[box][1:]:
                complaint = (
                    f"the shards of {printable(self._path)} each have their own {printable(copies[box][0].name)}, so "
                    "they cannot be joined without dequantizing; use the layout that saved it, or exclude it"
                )
                filler.catalog.must_match.append((complaint, copies[box]))
            within = Box(tuple(each.start for each in overlap.slices(box)), overlap.shape)
            filler.fill_box(copies[box][0], within, tensor.detach()[overlap.slices(wanted)])
        return tensor

    def _place(self, on_host: bool, source: Source, old: Any) -> torch.Tensor:
        stored = source.tensor
        if (
            isinstance(old, torch.Tensor)
            and not is_flattened(old)
            and _fits(old, stored.shape, TORCH_DTYPES[stored.dtype])
        ):
            self._filler.fill(source, old, source.name)
            return old
        like = old if _torch.is_dtensor(old) and old.shape == stored.shape else None
        return self._filler.new(source, self._device(stored.device, on_host), like)

    def _sharers_of(self, shard: Shard) -> frozenset[int]:
        return self._sharers if len(shard.holders) > 1 else NOBODY

    def _device(self, saved: str, on_host: bool = False) -> torch.device:
        """`on_host` keeps an inner tensor on the CPU if it was saved from there, and the outer one from elsewhere."""
        return torch.device("cpu") if on_host and saved == "cpu" else self._filler.device_for(saved, self._like)

    def _stand_in(self, kind: str, inner: dict[str, Any], context: Any, old: Any) -> Any:
        remedy = (
            f"import its library, or call torch.serialization.add_safe_globals([{printable(kind.partition(':')[2])}])"
        )
        if self._needed:
            return self._problem(f"is a {printable(kind)}, which torch.load would not build here; {remedy}", old)
        self._note(f"{printable(kind)} comes back as a dict of its inner tensors and context; for the class, {remedy}")
        return inner | {"context": context}

    def _note(self, text: str) -> None:
        if text not in self._filler.notes:
            self._filler.notes.append(text)

    def _problem(self, text: str, live: Any) -> Any:
        self._filler.problems.append(f"{printable(self._path)} {text}")
        return live


def is_held(live: Any) -> bool:
    """Whether an optimizer may hold a live value, so that it must not be replaced."""
    return isinstance(live, nn.Parameter) or (isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf)


def _fits(live: torch.Tensor, shape: Shape, dtype: torch.dtype) -> bool:
    return (live.shape, live.dtype, live.layout) == (shape, dtype, torch.strided)


def _has_shape(unflatten: Any, shape: Shape) -> bool:
    try:
        return bool(unflatten().shape == shape)
    except Exception:  # the class's own checks
        return False


def _become(tensor: torch.Tensor, built: torch.Tensor, earlier: dict[str, Any]) -> None:
    if built.shape != tensor.shape:
        raise ValueError(f"{type(built).__name__} has made a tensor of another shape than was saved")
    for name in earlier:
        vars(tensor).pop(name, None)
    set_attributes(tensor, state_of_object(built))
