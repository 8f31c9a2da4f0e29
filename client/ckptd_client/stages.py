"""With solo=True, noticing that other ranks hold what rank 0 does not, as the stages of a pipeline do."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from ckptd.errors import UnsupportedError, some
from ckptd.format.shard import digest
from ckptd_client import _torch
from ckptd_client.items import live_items
from ckptd_client.naming import name_module
from ckptd_client.optimizers import parameters_of


def state_names(state: Mapping[str, Any]) -> Iterator[str]:
    """Of the items, their tensors, and the optimizers' parameters. No `state_dict` is called."""
    paths: dict[int, str] = {}
    for item in live_items(state):
        yield item.name
        if item.kind == "module":
            for name, tensor in name_module(item.value, item.name).tensors():
                learns = isinstance(tensor, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(tensor)
                paths.setdefault(id(tensor), f"{item.name}/{name}")
                yield f"{item.name}/{name}" + (f" {list(tensor.shape)}" if learns else "")
        elif item.kind == "optimizer":
            yield from (
                f"{item.name}/state/{paths[id(each)]}" for each in parameters_of(item.value) if id(each) in paths
            )
        elif isinstance(item.value, dict):
            yield from (f"{item.name}/{key}" for key, each in item.value.items() if isinstance(each, torch.Tensor))


class SoloNames:
    """The other ranks post their names in the rendezvous store, and rank 0 looks at what is there. Neither waits.

    `call` is "save" or "restore", whose states need not be alike.
    """

    def __init__(self, launch: str, rank: int) -> None:
        self._store, self._prefix, self._rank = _torch.rendezvous_store(), f"ckptd/{launch}/names", rank
        self._names: dict[str, tuple[list[str], list[str]]] = {}
        """By call: the items of its last state, and the names in it."""
        self._passed: set[tuple[str, str]] = set()

    def show(self, call: str, state: Mapping[str, Any]) -> None:
        """On every rank. It costs nothing while the items stay the same."""
        if call in self._names and isinstance(state, Mapping) and self._names[call][0] == list(state):
            return
        names = sorted(state_names(state))
        self._names[call] = list(state), names
        if self._rank:
            key = digest(text := msgspec.json.encode(names))
            if not self._store.check([f"{self._prefix}/{key}"]):
                self._store.set(f"{self._prefix}/{key}", text)
            self._store.append(f"{self._prefix}/{call}", f"{self._rank}:{key} ")

    def check(self, call: str) -> None:
        """Raises on rank 0 if another has shown a name that it lacks."""
        if self._rank or call not in self._names or not self._store.check([f"{self._prefix}/{call}"]):
            return
        posts = dict(post.split(":") for post in self._store.get(f"{self._prefix}/{call}").decode().split())
        for rank, key in posts.items():
            if (call, key) in self._passed:
                continue
            theirs = msgspec.json.decode(self._store.get(f"{self._prefix}/{key}"), type=set[str])
            if lacking := theirs.difference(self._names[call][1]):
                raise UnsupportedError(
                    f"with solo=True only rank 0 saves, but rank {rank} holds what rank 0 does not, as a pipeline "
                    f"stage would: {some(sorted(lacking), 4)}. Leave solo out, and save on every rank"
                )
            self._passed.add((call, key))
