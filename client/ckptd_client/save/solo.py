"""With solo=True, noticing that other ranks hold what rank 0 does not, as the stages of a pipeline do."""

import base64
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch

from ckptd.errors import UnsupportedError, some
from ckptd.format.shard import digest
from ckptd_client.state.engines import Engines
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import name_module
from ckptd_client.state.optimizers import parameters_of
from ckptd_client.state.wrappers import with_inner


def state_names(items: list[LiveItem]) -> Iterator[str]:
    """Of the items, their tensors, and the optimizers' parameters. No `state_dict` is called."""
    paths: dict[int, str] = {}
    for item in items:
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
    """The other ranks post a digest of their names, and rank 0 looks at what has been posted. Neither waits.

    `call` is "save" or "restore", whose states need not be alike.
    """

    def __init__(self, post: Callable[[str, str], list[str]], rank: int) -> None:
        self._post, self._rank = post, rank
        self._shown: dict[str, tuple[list[str], list[str], str]] = {}
        """By call: the items of its last state, the names in it, and their digest."""
        self._refusal: str | None = None
        self._saves = 0

    def saving(self, state: Mapping[str, Any]) -> None:
        """On any rank that calls `save`. The others may never call it, so rank 0 looks ever more seldom."""
        # The names cost nothing while the items stay the same.
        if isinstance(state, Mapping) and ("save" not in self._shown or self._shown["save"][0] != list(state)):
            self.show("save", state)
        self._saves += 1
        if self._refusal or self._saves.bit_count() == 1:
            self.check("save")

    def show(self, call: str, state: Mapping[str, Any]) -> None:
        with Engines().show(state, lambda items: with_inner(items, ask=False)).in_place() as items:
            names = sorted(state_names(items))
        key = digest(text := msgspec.json.encode(names))
        self._shown[call] = list(state), names, key
        if self._rank:
            posts = self._post(f"solo/{call}", mine := f"{self._rank}:{key}")
            if next((post for post in posts if post.endswith(key)), None) == mine:  # one rank spells out each digest
                self._post(f"solo/{key}", base64.b64encode(zlib.compress(text)).decode())

    def check(self, call: str) -> None:
        """Raises on rank 0 if another has shown a name that it lacks."""
        if self._rank or call not in self._shown:
            return
        _, names, own = self._shown[call]
        latest = dict(post.split(":") for post in self._post(f"solo/{call}", ""))
        self._refusal = None
        for key, rank in {key: rank for rank, key in latest.items() if key != own}.items():
            for words in self._post(f"solo/{key}", "")[:1]:
                if lacking := set(msgspec.json.decode(zlib.decompress(base64.b64decode(words)))).difference(names):
                    self._refusal = (
                        f"with solo=True only rank 0 saves, but rank {rank} holds what rank 0 does not, as a pipeline "
                        f"stage would: {some(sorted(lacking), 4)}. Leave solo out, and save on every rank"
                    )
                    raise UnsupportedError(self._refusal)
