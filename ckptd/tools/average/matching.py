"""What an average holds, and what each tensor is made from. Its names, ties and values are the newest input's."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import DisagreementError, MismatchError, UsageError, printable, some
from ckptd.format.decoder import blaming
from ckptd.format.dtypes import DTYPES
from ckptd.format.meshes import lowest, rank_set
from ckptd.format.metadata import Item, Tensor
from ckptd.format.values import COMPOSITE_TAGS, SUBCLASS_TAGS, TENSOR_TAGS, Node, attributes_in, tag_of, tensor_nodes
from ckptd.reading.catalog import Catalog, Source, names_in
from ckptd.reading.contents import describe, holds_only_tensors
from ckptd.reading.reader import check_matches, content_digests
from ckptd.tools.average.means import SUMMED_AS, Term
from ckptd.tools.export.hugging_face import documents_of


class Output(NamedTuple):
    name: str
    tensor: Tensor
    """As the newest input has it."""
    terms: list[Term]


class _Found(NamedTuple):
    source: Source
    packed: bool
    """It is a component or an attribute of a tensor, and means nothing by itself."""
    tied_to: str
    """The first of the paths that lead to it."""


def weight_items(catalog: Catalog) -> list[str]:
    """The modules, and the dicts of tensors that are more than a running loss or the state of an RNG."""

    def has_weights(name: str) -> bool:
        tree, ranks = catalog.item(name).versions[0]
        with blaming(f"the item {name!r} of {catalog.snapshot} is malformed"):
            tensors = [catalog.source_in(node[1], lowest(ranks)).tensor for _, node in tensor_nodes(tree, name)]
        return any(tensor.shape and tensor.dtype in SUMMED_AS for tensor in tensors)

    def is_weights(name: str, item: Item) -> bool:
        if item.kind not in ("value", "stateful"):
            return item.kind == "module"
        return bool(item.pretrained) or (holds_only_tensors(catalog, name) and has_weights(name))

    return [name for name, item in catalog.items.items() if is_weights(name, item)]


def match(
    catalogs: Sequence[Catalog], weights: Sequence[float], names: Sequence[str]
) -> tuple[dict[str, Item], list[Output]]:
    """The items and the tensors of the average. The last catalog is the newest."""
    newest, items, outputs, constant = catalogs[-1], {}, dict[str, Output](), dict[str, list[Source]]()
    for catalog in catalogs:
        _check_not_schedule_free(catalog)
    try:
        trees, found = zip(*(_open(catalog, names) for catalog in catalogs), strict=True)
    except DisagreementError as error:
        cause = str(error).partition(", so ")[0]  # the rest is advice for a restore
        raise MismatchError(f"{cause}, so that has no one mean; choose other items with --item") from None
    for catalog, theirs in zip(catalogs, found, strict=True):
        _check_alike(catalog, theirs, newest, found[-1])
    for path, (source, packed, _) in found[-1].items():
        sources = [each[path].source for each in found]
        if source.tensor.dtype in SUMMED_AS and not packed:
            terms = [Term(c, _most_exact(c, s), w) for c, s, w in zip(catalogs, sources, weights, strict=True)]
        else:
            terms = [Term(newest, source, 1)]
            if packed or not _counts(path, source.tensor):
                constant[source.name] = sources
        outputs[source.name] = Output(source.name, source.tensor, terms)
    for name, tree in trees[-1].items():
        holders = newest.parts.index.items[name]
        for document in holders.item.pretrained:
            source = newest.source_in(document, lowest(rank_set(holders.ranks)))
            outputs[document] = Output(document, source.tensor, [Term(newest, source, 1)])
        value = msgspec.Raw(msgspec.json.encode(tree))
        items[name] = msgspec.structs.replace(holders.item, value=value, replicated=False, within="")
    _check_constant(catalogs, constant)
    # In the order in which they are stored, so that few chunks are read twice.
    places = {name: place for place, name in enumerate(newest.layout(0).tensors)}
    return items, sorted(outputs.values(), key=lambda output: places.get(output.name, len(places)))


def _open(catalog: Catalog, items: Sequence[str]) -> tuple[dict[str, Node], dict[str, _Found]]:
    """The items' trees, each with the entries of all its ranks, and their tensors by path."""
    trees, found, firsts = dict[str, Node](), dict[str, _Found](), dict[str, str]()
    for item in items:
        held = catalog.item(item)
        if catalog.items[item].kind == "optimizer":
            raise UsageError(f"{some([item])} is an optimizer, and only weights are averaged")
        if "item" in catalog.items[item].needs:
            raise UsageError(f"{some([item])} holds other items; choose the weights among {some(catalog.items)}")
        with blaming(f"the item {item!r} of {catalog.snapshot} is malformed"):
            names = names_in(trees.setdefault(item, held.versions[0][0]))
            entries = {"": held} if names is None else held.entries()
            spread = _spread(entries)
            for key, entry in entries.items():
                node, holders = catalog.pick(entry)
                if names is not None:
                    names[key] = node
                components = set(_components(node, entry.path))
                for number, (place, tensor) in enumerate(tensor_nodes(node, entry.path)):
                    path, source = f"{place}#{number}" if place in found else place, catalog.source(tensor[1], holders)
                    found[path] = _Found(source, key in spread or tensor[1] in components, "")
    check_matches(catalog)
    return trees, {
        path: found[path]._replace(tied_to=firsts.setdefault(found[path].source.name, path)) for path in sorted(found)
    }


def _components(node: Node, path: str) -> Iterator[str]:
    """The names of the tensors in a tree that are parts or attributes of other tensors."""
    if (tag := tag_of(node)) == "shards":
        raise UsageError(f"{some([path])} is a tensor subclass in shards, which only its own class can put together")
    if tag in (*COMPOSITE_TAGS, *SUBCLASS_TAGS, *TENSOR_TAGS):
        inner = attributes_in(node) if tag in TENSOR_TAGS else node
        yield from (tensor[1] for _, tensor in tensor_nodes(inner, ""))
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _components(child, path)


def _spread(keys: Collection[str]) -> set[str]:
    """The entries that make one tensor together, as `weight` and `weight.absmax` do in bitsandbytes."""
    found = set[str]()
    for key in keys:
        stem = key
        while stem := stem.rpartition(".")[0]:
            found.update((stem, key) if stem in keys else ())
    return found


def _check_alike(catalog: Catalog, found: dict[str, _Found], newest: Catalog, wanted: dict[str, _Found]) -> None:
    if odd := sorted(found.keys() ^ wanted.keys()):
        raise MismatchError(f"only one of {catalog.snapshot} and {newest.snapshot} has {some(odd)}")
    for path, each in wanted.items():
        if (theirs := describe(found[path].source)) != (ours := describe(each.source)):
            raise MismatchError(f"{printable(path)} is {theirs} in {catalog.snapshot}, but {ours} in {newest.snapshot}")
        if others := {each.tied_to, found[path].tied_to} - {path} if each.tied_to != found[path].tied_to else ():
            both = f"{catalog.snapshot} and {newest.snapshot}"
            raise MismatchError(f"{some([path])} is tied to {some([min(others)])} in only one of {both}")


def _most_exact(catalog: Catalog, source: Source) -> Source:
    master = catalog.master(source)
    return master if SUMMED_AS.get(master.tensor.dtype) == SUMMED_AS[source.tensor.dtype] else source


def _counts(path: str, tensor: Tensor) -> bool:
    """Whether it holds counts, indices or flags. Other narrow numbers are codes, which go with scales."""
    if tensor.dtype in ("bool", "int64"):
        return True
    # GPTQ, AWQ and their like keep the codes in a buffer such as `qweight`, often packed into int32.
    is_matrix_of_weights = len(tensor.shape) > 1 and "weight" in path.replace("/", ".").rpartition(".")[2]
    if DTYPES[tensor.dtype].zarr != tensor.dtype or is_matrix_of_weights:
        return False
    return tensor.role == "buffer" or DTYPES[tensor.dtype].size > 1


def _check_constant(catalogs: Sequence[Catalog], constant: dict[str, list[Source]]) -> None:
    """Quantized weights have no mean, unless they are frozen, as beneath an adapter."""
    digests = [content_digests(each, [copies[i] for copies in constant.values()]) for i, each in enumerate(catalogs)]
    if differing := [name for name, *each in zip(constant, *digests, strict=True) if len(set(each)) > 1]:
        raise MismatchError(
            f"quantized, sparse and subclassed tensors cannot be averaged, and these differ: {some(differing)}"
        )


def _check_not_schedule_free(catalog: Catalog) -> None:
    """A Hugging Face model tells of such an optimizer even if that was not in the state."""
    part, documents = catalog.parts[0], catalog.parts.documents
    for name, item in part.items.items():
        in_training = item.kind == "optimizer" and b'"train_mode":true' in bytes(documents.field(part, item.value))
        if in_training or (item.pretrained and any(each.optimizers for each in documents_of(catalog, name))):
            raise UsageError(
                f"{catalog.snapshot} was saved while a schedule-free optimizer was in training mode, so it does not "
                "hold the weights to evaluate. Those are an average already; export them with --format hf"
            )
