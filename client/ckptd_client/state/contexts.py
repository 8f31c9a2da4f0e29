"""The context of a tensor subclass: whatever `__tensor_flatten__` gives beside the inner tensors."""

import types
from typing import Any

import torch

from ckptd.format import configs
from ckptd.format.values import Encoder, Node
from ckptd_client.runtime.subclasses import name_of
from ckptd_client.state.attributes import is_object, state_of_object
from ckptd_client.state.composites import constant_node

DEVICE = ["given", "device"]
"""Stands for the tensor's own, which differs from rank to rank."""


class ContextEncoder(Encoder):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.named: dict[str, Any] = {}
        """The classes and functions that its trees name."""

    def other(self, value: Any, path: str, depth: int) -> Node:
        if type(value) is torch.device and value == self._device:
            return DEVICE
        if node := constant_node(value):
            return node
        if isinstance(value, type | types.FunctionType):
            self.named[name_of(value)] = value
            return ["global", name_of(value)]
        if is_object(value) and not configs.is_config(value):
            self.named[name_of(type(value))] = type(value)
            return ["instance", self.encode(state_of_object(value), path, depth), name_of(type(value))]
        return super().other(value, path, depth)
