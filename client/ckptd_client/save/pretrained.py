"""Adding to a save what publishes its Hugging Face models.

Each document is made once and kept as a tensor of bytes. So a later save only copies it, in the background, and the
daemon finds it unchanged.
"""

import logging
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import nn

from ckptd.errors import UnsupportedError, printable, some
from ckptd.format import pretrained
from ckptd.format.pretrained import Pretrained
from ckptd.format.values import TENSOR_TAGS, tag_of
from ckptd.system.units import format_size
from ckptd_client.runtime.tracing import Trace
from ckptd_client.save.walk.leaves import VALUE, Leaf
from ckptd_client.save.walk.walker import Walked
from ckptd_client.state import gradients, rng
from ckptd_client.state.adapters import peft, schedulefree, transformers
from ckptd_client.state.items import LiveItem, live_items, processors_in
from ckptd_client.state.naming import name_module

log = logging.getLogger("ckptd")

_DEFERRED_BYTES = 1 << 20


class _Found(NamedTuple):
    """The models in an item, by the prefix of their names. It holds for as long as the item's tree stays the same."""

    module: weakref.ref[nn.Module]
    tree: bytes
    models: dict[str, weakref.ref[nn.Module]]
    leaves: int
    """How many of the walk's leaves it takes to have all of the item's."""


class Publishing:
    """For rank 0."""

    def __init__(self, *, defer: bool) -> None:
        self._defer = defer
        self._found: dict[str, _Found] = {}
        self._documents: dict[str, tuple[object, torch.Tensor]] = {}
        """By name, with all that each depends on."""

    def add(self, state: Mapping[str, Any], shown: list[LiveItem], walked: Walked) -> None:
        if not transformers.in_use():
            return
        items, processors = {item.name: item.value for item in live_items(state)}, processors_in(state)
        modules = {item.name: item.value for item in shown if item.kind == "module"}
        self._found = {name: self._find(name, module, walked) for name, module in modules.items()}
        holders = {name: found for name, found in self._found.items() if found.models}
        if processors and not holders:
            raise UnsupportedError(
                f"cannot save {some(processors)}: a tokenizer or processor is kept only to be published with a "
                "transformers or PEFT model, and the state has no such module"
            )
        earlier, self._documents = self._documents, {}

        def keep(name: str, facts: object, make: Callable[[], Pretrained], model: str | None = None) -> str:
            # Item names have no '/', so no other tensor's name begins with one.
            known = earlier.get(name := f"/pretrained/{name}")
            self._documents[name] = known if known and known[0] == facts else (facts, _encode(name, make, model))
            return name

        common = [keep(name, _facts(each), partial(_of_processor, each)) for name, each in processors.items()]
        for item, found in holders.items():
            names, leaves = list(common), walked.leaves[: found.leaves]
            for prefix, model in ((prefix, reference()) for prefix, reference in found.models.items()):
                assert model is not None
                make = partial(_of_model, modules[item], prefix, model, found.tree, leaves)
                names.append(keep(f"{item}/{prefix}", (_facts(model), found.tree, leaves), make, prefix))
                if training := schedulefree.in_training_mode(model, items, gradients.known_optimizers()):
                    make = partial(Pretrained, prefix, optimizers=training)
                    names.append(keep(f"{item}/{prefix}/optimizers", training, make))
            walked.items[item] = msgspec.structs.replace(walked.items[item], pretrained=tuple(names))
        for name, (_, data) in self._documents.items():
            if self._defer and len(data) > _DEFERRED_BYTES:
                walked.deferrable.leaves.add(len(walked.leaves))
            walked.leaves.append(Leaf(name, data.dtype, data.shape, VALUE, data.device, None))
            walked.tensors.append(data)
            walked.devices.add(data.device)

    def _find(self, item: str, module: nn.Module, walked: Walked) -> _Found:
        known, tree = self._found.get(item), bytes(walked.items[item].value)
        if known and known.module() is module and known.tree == tree and all(each() for each in known.models.values()):
            return known
        models: dict[str, weakref.ref[nn.Module]] = {}
        for prefix, each in name_module(module, item).modules:
            model = vars(each).get("viewed", each)  # by an Adapter
            if (transformers.is_model(model) or peft.has_adapters(model)) and not prefix.startswith(tuple(models)):
                models[prefix] = weakref.ref(model)
        used = set(_tensors_in(tree).values()) if models else ()
        count = max((index + 1 for index, leaf in enumerate(walked.leaves) if leaf.name in used), default=0)
        return _Found(weakref.ref(module), tree, models, count)


def _facts(owner: object) -> object:
    """What the files of a model or a processor depend on. Encoded, since settings change in place."""
    settings = None
    try:
        settings = transformers.settings_of(owner), peft.has_adapters(owner) and peft.settings_of(owner)
        return weakref.ref(owner), msgspec.msgpack.encode(settings, enc_hook=_simpler)
    except Exception:  # an integer may be too long, and a foreign class's failure must not cost the save
        return weakref.ref(owner), repr(settings)


def _simpler(value: object) -> object:
    if isinstance(value, nn.Module | torch.Tensor | np.ndarray):
        return id(value)
    return getattr(value, "__dict__", None) or repr(value)


def _tensors_in(tree: bytes) -> dict[str, str]:
    """The leaf of each of a module's names."""
    return {name: node[1] for name, node in msgspec.json.decode(tree)[1].items() if tag_of(node) in TENSOR_TAGS}


def _encode(name: str, make: Callable[[], Pretrained], model: str | None) -> torch.Tensor:
    """What cannot be published is still worth saving, so the reason is kept for the export to give."""
    try:
        with rng.undisturbed(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            data = msgspec.json.encode(document := make())
        odd = [each for each in (*document.files, *document.weights) if not pretrained.is_path(each)]
        if odd := odd or list(filter(pretrained.is_weights, document.files)):
            raise UnsupportedError(f"ckptd writes no file named {some(odd, 2)}")
        if len(data) > pretrained.DOCUMENT_BYTES or len(document.files) > pretrained.FILES:
            raise UnsupportedError(
                f"its {len(document.files):,} files take {format_size(len(data))}, which is too much"
            )
    except Exception as error:
        expected = isinstance(error, UnsupportedError)
        reason = str(error) if expected else printable(f"{type(error).__name__}: {error!s:.500}")
        what = name.removeprefix("/pretrained/").rstrip("./")
        log.log(
            logging.INFO if expected else logging.WARNING, "ckptd: export --format hf will refuse %s: %s", what, reason
        )
        data = msgspec.json.encode(Pretrained(model, refusal=reason))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _of_processor(processor: Any) -> Pretrained:
    return Pretrained(files=transformers.files_of(processor.save_pretrained))


def _of_model(module: nn.Module, prefix: str, model: nn.Module, tree: bytes, leaves: list[Leaf]) -> Pretrained:
    """The shapes are the walk's, which are whole however the model is sharded."""
    trace, by_name, stand_ins = Trace(), {leaf.name: leaf for leaf in leaves}, dict[str, torch.Tensor]()
    state = {}
    for name, stored in _tensors_in(tree).items():
        if name.startswith(prefix):
            if stored not in stand_ins:
                stand_ins[stored] = trace.stand_in(name, by_name[stored].shape, by_name[stored].dtype)
            state[name.removeprefix(prefix)] = stand_ins[stored]
    others = [
        name for name in msgspec.json.decode(tree)[1] if name.startswith(prefix) and name[len(prefix) :] not in state
    ]
    if peft.has_adapters(model):
        names = {id(tensor): name.removeprefix(prefix) for name, tensor in name_module(module, "").tensors()}
        weights = peft.weights_of(model, state, names, trace)
        files = transformers.files_of(partial(peft.write_configs, model))
    elif odd := [name for name in others if not name.endswith("_extra_state")]:
        raise UnsupportedError(f"safetensors has no form for {some(odd, 2)}")
    else:
        weights = {"model.safetensors": transformers.weights_of(model, state, trace)}
        files = transformers.files_of(partial(transformers.write_configs, model))
    used = set[str]()
    for weight in (weight for each in weights.values() for weight in each.values()):
        used.update(sources := pretrained.names_used(weight.elements))
        weight.precise = any(transformers.is_precise(model, name) for name in sources)
    return Pretrained(
        prefix, files, weights, [*others, *(prefix + name for name in state if prefix + name not in used)]
    )
