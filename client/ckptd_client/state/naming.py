"""The names of a module's tensors: those of the bare model, whatever wraps it or its parts."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import nn

from ckptd.errors import UnsupportedError, printable
from ckptd_client.runtime import _torch, fsdp1
from ckptd_client.state.placement import Placement, ddp_placement, flat_parameters

_WRAPPER_NAMES = (_torch.PARALLEL, *_torch.PRIVATE_WRAPPERS)


class Naming(msgspec.Struct):
    """What one walk of a module tree finds."""

    modules: list[tuple[str, nn.Module]] = []
    """Each with the prefix of its bare names."""
    prefixes: dict[str, str] = {}
    """The bare prefix for each that `state_dict` may use, where the two differ."""
    replicated: dict[str, Placement] = {}
    """By bare name, the parameters that DDP keeps equal."""
    ddp: list[nn.Module] = []
    """The wrappers that do so."""

    def bare(self, key: str) -> str:
        end = len(key)
        while self.prefixes and (end := key.rfind(".", 0, end)) >= 0:
            if (prefix := self.prefixes.get(key[: end + 1])) is not None:
                return prefix + key[end + 1 :]
        return key

    def layer(self, key: str) -> str:
        """The bare name for a key of `_metadata`, in which the activation wrapper leaves its own."""
        return self.bare(f"{key}.".replace(f"{_torch.RECOMPUTED}.", "").removeprefix("."))[:-1]

    def wrapped_keys(self, names: Iterable[str]) -> list[str]:
        """The inverse of `bare_keys`, for names that need not be in the module."""
        inverse = {bare: raw for raw, bare in self.prefixes.items()}
        found = ((innermost(name, inverse), name) for name in names)
        return [name if bare is None else inverse[bare] + name[len(bare) :] for bare, name in found]

    def bare_keys(self, keys: Iterable[str], item: str) -> list[str]:
        names = [self.bare(key) for key in keys]
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise UnsupportedError(f"{item} has two tensors that are both {printable(twice)} without their wrappers")
        return names

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Under every name, and as they are now."""
        for prefix, module in self.modules:
            for name, parameter in _torch.registered(module)[0].items():
                if parameter is not None:
                    yield prefix + name, parameter

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The parameters and the buffers."""
        for prefix, module in self.modules:
            for kind in _torch.registered(module):
                yield from ((prefix + name, tensor) for name, tensor in kind.items() if tensor is not None)

    def rescaled(self) -> set[str]:
        """The weights that a forward pass writes to, in the rows that this rank looks up."""
        kinds = nn.Embedding, nn.EmbeddingBag
        return {f"{at}weight" for at, each in self.modules if isinstance(each, kinds) and each.max_norm is not None}


def innermost(name: str, prefixes: Collection[str]) -> str | None:
    """The longest of `prefixes` that a name lies below."""
    end = len(name)
    while prefixes and end >= 0:
        if (prefix := name[: (end := name.rfind(".", 0, end)) + 1]) in prefixes:
            return prefix
    return None


def modules_in(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, which takes several times as long since it also makes their names."""
    found, waiting = dict[int, nn.Module](), [root]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(list(_torch.children(module).values()))
    return list(found.values())


def module_state(module: nn.Module) -> dict[str, Any]:
    """A module's state_dict, with the parameters themselves in it where it allows that."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # an override that takes no arguments
        return module.state_dict()


def name_module(root: nn.Module, item: str) -> Naming:
    naming, wrappers, flattening = Naming(), _torch.wrapper_children(), fsdp1.wrappers()
    special = (*flattening, *(kind for kinds, _ in wrappers for kind in kinds))

    def visit(module: nn.Module, bare: str, raw: set[str], ddp: tuple[Any, Placement, str] | None) -> None:
        naming.modules.append((bare, module))
        for prefix in raw:
            if prefix != bare:
                naming.prefixes[prefix] = bare
        if ddp:
            wrapper, placement, within = ddp
            for name in _torch.registered(module)[0]:
                if within + name not in wrapper.parameters_to_ignore:
                    naming.replicated[bare + name] = placement
        wrapped = None
        if isinstance(module, special):
            if isinstance(module, flattening):
                raise flat_parameters(f"{item}/{bare}"[:-1])
            wrapped = next(name for kinds, name in wrappers if isinstance(module, kinds))
        for name, child in _torch.children(module).items():
            if child is None:
                continue
            inner = (ddp[0], ddp[1], f"{ddp[2]}{name}.") if ddp else None
            paths = {f"{prefix}{name}." for prefix in raw}
            if name != wrapped:
                visit(child, f"{bare}{name}.", paths, inner)
                continue
            if isinstance(module, nn.parallel.DistributedDataParallel) and (shared := ddp_placement(module)):
                inner = module, shared, ""
                naming.ddp.append(module)
            # The activation wrapper takes its own name out of the state_dict.
            visit(child, bare, raw if name == _torch.RECOMPUTED else paths, inner)

    visit(root, "", {""}, None)
    # A module inside FSDP1's wrapper shows its parameters as slices of flat ones.
    for name, parameter in naming.parameters() if fsdp1.manages(root) else ():
        if fsdp1.is_flat(parameter):
            raise flat_parameters(f"{item}/{name}")
    return naming


def loose_parameters(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters in the dicts, lists and tuples of a plain value, each with its path."""
    if isinstance(value, torch.Tensor):
        if value.requires_grad or isinstance(value, nn.Parameter):
            yield path, value
    elif isinstance(value, dict | list | tuple) and depth < 8:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, torch.Tensor | dict | list | tuple):
                yield from loose_parameters(child, printable(f"{path}/{key}"), depth + 1)


def match_ready_made(saved: Collection[str], live: Collection[str]) -> dict[str, str]:
    """For each name of a ready-made state_dict, the live name that it stands for.

    Wrapper names are dropped only as far as that matches more names, and never so that two become one.
    """

    def without(names: Collection[str], dropped: Collection[str]) -> list[str]:
        return [".".join(part for part in name.split(".") if part not in dropped) for name in names]

    candidates = [list(saved)]
    while all("." in name and name.partition(".")[0] in _WRAPPER_NAMES for name in candidates[-1]) and saved:
        candidates.append([name.partition(".")[2] for name in candidates[-1]])
    candidates += [without(names, _torch.PRIVATE_WRAPPERS) for names in candidates] + [without(saved, _WRAPPER_NAMES)]
    one_to_one = [names for names in candidates if len(set(names)) == len(names)]
    return dict(zip(saved, max(one_to_one, key=lambda names: sum(name in live for name in names)), strict=True))
