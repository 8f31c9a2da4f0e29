"""Loaders of a module's own, which may rename, resize or create entries, and so have the last word on a match."""

import inspect
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ckptd.errors import MismatchError, some
from ckptd_client.restore.match.findings import Match
from ckptd_client.runtime import _torch, load_hooks
from ckptd_client.runtime.slices import Slice
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import Naming, innermost, module_state

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class ModuleLoaders:
    """Those in one item, and the call of `load_state_dict` that runs them. Each sees its descendants' entries too.

    Names are bare, while keys have the wrappers' names in them.
    """

    def __init__(self, match: Match, item: LiveItem, naming: Naming, live: dict[str, Any]) -> None:
        self.match, self.item, self._module, self.naming, self.live = match, item.name, item.value, naming, live
        hooked = [(prefix, module) for prefix, module in naming.modules if not load_hooks.loads_by_copying(module)]
        # Of the bound method, since a library may have set one on the instance.
        self._overridden = getattr(item.value.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
        self.needed = self._overridden or bool(hooked)
        """Whether `load_state_dict` does more than copy."""
        self.prefixes = {prefix for prefix, module in hooked if load_hooks.has_own_loader(module)}
        self.prefixes |= {""} if self._overridden else set()
        self.busy: set[str] = set()
        """The prefixes of those that have something to convert. Nothing below them is filled in place."""
        self.loaded: dict[str, Any] = {}
        """The saved entries that are not filled in place."""
        self.absent: set[str] = set()
        """The live keys that a loader is left to find a value for."""
        self.versions: dict[str, Any] = {}
        """Where the layers' versions were saved otherwise than they are here."""

    def over(self, name: str) -> str | None:
        """The prefix of the nearest one."""
        return innermost(name, self.prefixes)

    def run(self) -> None:
        """Tensors that were filled in place are given as themselves, or not at all if no loader would look at them."""
        for key, saved in self.loaded.items():
            if isinstance(here := self.live.get(key), torch.Tensor) and here.layout in _COMPRESSED:
                with torch.no_grad():  # `copy_` needs the same number of elements in these
                    here.resize_as_sparse_(saved.to(here.device))
        spared = {} if self.prefixes else self._in_their_places()
        state: Any = OrderedDict(
            (key, value) for key, value in self.live.items() if key not in self.absent and key not in spared
        )
        state.update(self.loaded)
        versions = getattr(self.live, "_metadata", None)
        state._metadata = versions and OrderedDict(versions | self.versions)
        before = dict(self.naming.parameters()) if self.loaded else {}
        missing, unexpected = self._call(state)
        names = set(spared.values())
        missing = [key for key in missing if self.naming.layer(key) not in names]
        for name, now in self.naming.parameters() if before else ():
            if (old := before.get(name, now)) is not now:
                if isinstance(old, Slice) or id(old) in self.match.shown.masters:
                    raise MismatchError(f"its loader replaces {name}, which lies in an engine's buffer; copy into it")
                self.match.replaced[id(old)] = now
        stray = [key for key in unexpected if key not in self.live]
        if self.live and self.absent == self.live.keys() <= set(missing):
            raise MismatchError(f"nothing in {self.item} matches, even after its own loader")
        self._unmatched(missing, "not in the snapshot")
        self._unmatched(stray, "in the snapshot but not here")
        self._unmatched(self._not_taken(set(unexpected).difference(stray)), "saved, but refused by the module's loader")

    def _in_their_places(self) -> dict[str, str]:
        """By key, the names of those that torch would copy into themselves, which takes it long with a DTensor."""
        own = dict(self.naming.tensors())
        names = ((key, self.naming.bare(key)) for key in self.live if key not in self.loaded)
        return {key: name for key, name in names if name in own and own[name] is self.live[key]}

    def _call(self, state: dict[str, Any]) -> tuple[list[str], list[str]]:
        """The missing and the unexpected keys. An override is called as its author expects, and may raise instead."""
        load = self._module.load_state_dict
        if not self._overridden:
            return load(state, strict=False)  # type: ignore[no-any-return]
        if self.match.options.strict or "strict" not in inspect.signature(load).parameters:
            load(state)
            return [], []
        result = load(state, strict=False)
        return getattr(result, "missing_keys", []), getattr(result, "unexpected_keys", [])

    def _not_taken(self, keys: set[str]) -> list[str]:
        """Of entries that a module's state_dict has and its loader does not know, those that still differ."""
        keys &= self.loaded.keys()
        now = module_state(self._module) if keys else {}
        for key in keys:
            here, saved = now.get(key), self.loaded[key]
            if _facts(here) == _facts(saved) is not None and not _same(here, saved):
                here.detach().copy_(saved)  # type: ignore[union-attr]
        now = module_state(self._module) if keys else {}
        return sorted(key for key in keys if key not in now or not _same(now[key], self.loaded[key]))

    def _unmatched(self, keys: Collection[str], what: str) -> None:
        if keys:
            text = f"{what}: {some((f'{self.item}/{self.naming.bare(key)}' for key in keys), 20)}"
            if self.match.options.strict:
                raise MismatchError(text)
            self.match.note(text)


def _facts(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def _same(here: Any, saved: Any) -> bool:
    if _facts(here) != _facts(saved):
        return False
    if not isinstance(saved, torch.Tensor):
        return repr(here) == repr(saved)
    here, saved = (_torch.local_tensor(each).detach().cpu() for each in (here, saved))
    return bool(((here == saved) | ((here != here) & (saved != saved))).all())
