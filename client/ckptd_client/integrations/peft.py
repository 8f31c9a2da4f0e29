"""A PEFT model without its base: `state = {"model": Replicated(Adapter(model)), "optimizer": optimizer}`."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from peft import get_peft_model_state_dict
from torch import nn

from ckptd.errors import some
from ckptd_client.runtime import _torch
from ckptd_client.state import rng
from ckptd_client.state.engines import Engines
from ckptd_client.state.naming import name_module

__all__ = ["Adapter"]


class Adapter(nn.Module):
    """A view of a PEFT model, whose `state_dict` leaves out what loading the base model brings back.

    It holds all that `save_pretrained` keeps of each adapter, whatever is or has been trainable, and the buffers,
    which training may change even in a frozen layer. The names are the model's. Under FSDP1, give it the wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with _without_engines(model) as bare:
            vars(self).update(viewed=bare, wrapper=model)  # not as children, which would lengthen the names
            name_module(bare, "the PEFT model")  # which refuses the module inside FSDP1's wrapper
            state = bare.state_dict(keep_vars=True)
            self.kept = {*self._of_adapters(state), *_buffers(bare)} & state.keys()
        for name, child in bare.named_children():
            self.add_module(name, child)
        self._only: Collection[str] | None = None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        whole = self._whole_state(**kwargs | {"keep_vars": True})
        self.kept |= {name for name, value in whole.items() if getattr(value, "requires_grad", False)}
        names, keep = self.kept | self._own().keys() if self._only is None else self._only, kwargs.get("keep_vars")
        state: Any = OrderedDict(
            (name, value.detach() if isinstance(value, torch.Tensor) and not keep else value)
            for name, value in whole.items()
            if name in names
        )
        state._metadata = getattr(whole, "_metadata", {})
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        expected = self.state_dict(keep_vars=True)
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        result.missing_keys[:] = [name for name in expected if name not in state_dict]
        if strict and (result.missing_keys or result.unexpected_keys):
            raise RuntimeError(f"missing or unexpected in the adapter: {some(result[0] + result[1])}")
        return result

    def narrow_to(self, saved: Collection[str] | None) -> list[str]:
        """Show only what a snapshot holds, or with None all again. Returns what it would hold now, and lacks."""
        self._only = None
        if saved is None:
            return []
        with _without_engines(self):
            naming, now = name_module(self, "model"), self.state_dict(keep_vars=True)
            self._only = {name for name in self._whole_state() if name in saved or naming.bare(name) in saved}
        self.kept |= self._only
        return [name for name in now if name not in self._only]

    def _whole_state(self, **options: Any) -> dict[str, Any]:
        state: dict[str, Any] = vars(self)["viewed"].state_dict(**options)
        state.update(self._own())
        return state

    def _own(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False))

    def _of_adapters(self, state: dict[str, Any]) -> Iterator[str]:
        """PEFT renames what it keeps, so that is recognised by the objects themselves."""
        model = vars(self)["viewed"]
        # One object for each name. Not DTensors, which it would gather.
        given = {n: _torch.local_tensor(v).detach() if isinstance(v, torch.Tensor) else v for n, v in state.items()}
        names = {id(value): name for name, value in given.items()}
        is_spread = any(map(_torch.is_spread, state.values()))
        for adapter in list(model.peft_config):
            yield from (name for name in state if adapter in name.split("."))
            with rng.undisturbed(), torch.no_grad(), _frozen(model, adapter) if is_spread else contextlib.nullcontext():
                kept = get_peft_model_state_dict(model, given, adapter)
                again = get_peft_model_state_dict(model, given, adapter, save_embedding_layers=False)
            for key, value in kept.items():
                if id(value) in names:
                    yield names[id(value)]
                elif isinstance(value, torch.Tensor) and again.get(key) is value and not _torch.is_spread(value):
                    # Not computed, but held outside any state_dict, as SHiRA's mask is.
                    self.register_buffer(f"{adapter}:{key}".replace(".", ":"), value)


@contextlib.contextmanager
def _without_engines(model: nn.Module) -> Iterator[nn.Module]:
    """FSDP1's own `state_dict` would gather, and ZeRO-3's has no shapes."""
    with Engines().show({"model": model}, list).in_place() as items:
        yield items[0].value


@contextlib.contextmanager
def _frozen(model: Any, adapter: str) -> Iterator[None]:
    """Otherwise PEFT would run a prompt's encoder, whose weights this rank has only in part."""
    live = model.peft_config[adapter]
    config = model.peft_config[adapter] = copy.copy(live)
    config.inference_mode = True
    try:
        yield
    finally:
        model.peft_config[adapter] = live


def _buffers(model: nn.Module) -> Iterator[str]:
    """Not those of a quantized layer, which are the base model's weights."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if not any(each.ndim > 1 and (each.element_size() == 1 or not each.is_floating_point()) for each in tensors):
            yield from (name for name, _ in module.named_buffers(prefix, recurse=False))
