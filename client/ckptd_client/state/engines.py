"""Seeing a state through the engines that wrap it. Saving and restoring both start here."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptd_client.state.adapters import deepspeed, fsdp1
from ckptd_client.state.adapters.shown import Shown
from ckptd_client.state.items import LiveItem, live_items


class Engines:
    """It remembers what is slow to find out, from one save to the next."""

    def __init__(self) -> None:
        self.deepspeed, self._fsdp1 = deepspeed.Adapter(), fsdp1.Adapter()

    def show(self, state: Mapping[str, Any], with_inner: Callable[[list[LiveItem]], list[LiveItem]]) -> Shown:
        """`with_inner` adds the objects that lie inside the items."""
        shown = Shown(with_inner(live_items(state)))
        self._fsdp1.show(shown)
        self.deepspeed.show(shown)
        return shown
