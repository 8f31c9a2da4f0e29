"""What an average holds, and what each tensor is made from. Its names, ties and values are the newest input's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import DisagreementError, MismatchError, UsageError, printable, some
from ckptd.format.decoder import blaming
from ckptd.format.dtypes import DTYPES
from ckptd.format.meshes import lowest, rank_set
from ckptd.format.metadata import Item, Tensor
from ckptd.format.values import COMPOSITE_TAGS, TENSOR_TAGS, Node, attributes_in, tag_of, tensor_nodes
from ckptd.reading.catalog import Catalog, Source, names_in
from ckptd.reading.contents import describe
from ckptd.reading.reader import check_matches, content_digests
from ckptd.tools.average.means import SUMMED_AS, Term


class Output(NamedTuple):
    name: str
    tensor: Tensor
    """As the newest input has it."""
    terms: list[Term]


class _Found(NamedTuple):
    source: Source
    packed: bool
    """It is a component or an attribute of a tensor, and means nothing by itself."""


def weight_items(catalog: Catalog) -> list[str]:
    """The modules, and whatever else looks like a state_dict, as a PEFT adapter does."""

    def is_weights(name: str, item: Item) -> bool:
        if item.kind not in ("value", "stateful"):
            return item.kind == "module"
        entries = names_in(catalog.item(name).versions[0][0]) or {}
        tensors = [tag_of(node) in TENSOR_TAGS for key, node in entries.items() if not key.endswith("_extra_state")]
        return bool(item.pretrained) or (bool(tensors) and all(tensors))

    return [name for name, item in catalog.items.items() if is_weights(name, item)]


def match(
    catalogs: Sequence[Catalog], weights: Sequence[float], names: Sequence[str]
) -> tuple[dict[str, Item], list[Output]]:
    """The items and the tensors of the average. The last catalog is the newest."""
    newest, items, outputs, constant = catalogs[-1], {}, dict[str, Output](), dict[str, list[Source]]()
    ties: dict[str, list[str]] = {}
    for name in names:
        trees, found = zip(*(_open(catalog, name) for catalog in catalogs), strict=True)
        for catalog, theirs in zip(catalogs, found, strict=True):
            _check_alike(catalog, theirs, newest, found[-1])
        for path, (source, packed) in found[-1].items():
            sources = [each[path].source for each in found]
            if ties.setdefault(source.name, stored := [each.name for each in sources]) != stored:
                raise MismatchError(f"{some([path])} is tied to {some([source.name])} in {newest.snapshot}, not in all")
            if source.tensor.dtype in SUMMED_AS and not packed:
                terms = [Term(c, _most_exact(c, s), w) for c, s, w in zip(catalogs, sources, weights, strict=True)]
            else:
                terms = [Term(newest, source, 1)]
                if packed or not _counts(source.tensor):
                    constant[source.name] = sources
            outputs[source.name] = Output(source.name, source.tensor, terms)
        holders = newest.parts.index.items[name]
        for document in holders.item.pretrained:
            source = newest.source_in(document, lowest(rank_set(holders.ranks)))
            outputs[document] = Output(document, source.tensor, [Term(newest, source, 1)])
        value = msgspec.Raw(msgspec.json.encode(trees[-1]))
        items[name] = msgspec.structs.replace(holders.item, value=value, replicated=False)
    for catalog in catalogs:
        check_matches(catalog)
        _check_not_schedule_free(catalog)
    _check_constant(catalogs, constant)
    # In the order in which they are stored, so that few chunks are read twice.
    places = {name: place for place, name in enumerate(newest.layout(0).tensors)}
    return items, sorted(outputs.values(), key=lambda output: places.get(output.name, len(places)))


def _open(catalog: Catalog, name: str) -> tuple[Node, dict[str, _Found]]:
    """An item's tree, with the entries of all its ranks, and its tensors by path."""
    held, found = catalog.item(name), dict[str, _Found]()
    if catalog.items[name].kind == "optimizer":
        raise UsageError(f"{some([name])} is an optimizer, and only weights are averaged")
    with blaming(f"the item {name!r} of {catalog.snapshot} is malformed"):
        tree = held.versions[0][0]
        for key, entry in (held.entries() if (names := names_in(tree)) is not None else {"": held}).items():
            try:
                node, holders = catalog.pick(entry)
            except DisagreementError:
                raise MismatchError(f"the ranks of {catalog.snapshot} differ in {some([entry.path])}") from None
            if names is not None:
                names[key] = node
            components = set(_components(node))
            for number, (path, tensor) in enumerate(tensor_nodes(node, entry.path)):
                source = catalog.source(tensor[1], holders)
                found[f"{path}#{number}" if path in found else path] = _Found(source, tensor[1] in components)
    return tree, found


def _components(node: Node) -> Iterator[str]:
    """The names of the tensors in a tree that are parts or attributes of other tensors."""
    if (tag := tag_of(node)) in (*COMPOSITE_TAGS, *TENSOR_TAGS):
        inner = node if tag in COMPOSITE_TAGS else attributes_in(node)
        yield from (tensor[1] for _, tensor in tensor_nodes(inner, ""))
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _components(child)


def _check_alike(catalog: Catalog, found: dict[str, _Found], newest: Catalog, wanted: dict[str, _Found]) -> None:
    if odd := sorted(found.keys() ^ wanted.keys()):
        raise MismatchError(f"only one of {catalog.snapshot} and {newest.snapshot} has {some(odd)}")
    for path, each in wanted.items():
        if (theirs := describe(found[path].source)) != (ours := describe(each.source)):
            raise MismatchError(f"{printable(path)} is {theirs} in {catalog.snapshot}, but {ours} in {newest.snapshot}")


def _most_exact(catalog: Catalog, source: Source) -> Source:
    master = catalog.master(source)
    return master if SUMMED_AS.get(master.tensor.dtype) == SUMMED_AS[source.tensor.dtype] else source


def _counts(tensor: Tensor) -> bool:
    """Whether it holds counts, indices or flags. Other narrow numbers are codes, which go with scales."""
    if DTYPES[tensor.dtype].zarr != tensor.dtype:
        return False
    return tensor.role == "buffer" or tensor.dtype == "bool" or DTYPES[tensor.dtype].size > 1


def _check_constant(catalogs: Sequence[Catalog], constant: dict[str, list[Source]]) -> None:
    """Quantized weights have no mean, unless they are frozen, as beneath an adapter."""
    digests = [content_digests(each, [copies[i] for copies in constant.values()]) for i, each in enumerate(catalogs)]
    if differing := [name for name, *each in zip(constant, *digests, strict=True) if len(set(each)) > 1]:
        raise MismatchError(f"quantized or sparse tensors cannot be averaged, and these differ: {some(differing)}")


def _check_not_schedule_free(catalog: Catalog) -> None:
    part, documents = catalog.parts[0], catalog.parts.documents
    for name, item in part.items.items():
        if item.kind == "optimizer" and b'"train_mode":true' in bytes(documents.field(part, item.value)):
            raise UsageError(
                f"{catalog.snapshot} was saved while the schedule-free {some([name])} was in training mode, so it "
                "does not hold the weights to evaluate. Those are an average already; export them with --format hf"
            )
