"""Models, training steps and exact comparison."""

import copy
import dataclasses
import random
import struct
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_model(seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.25), nn.Linear(width, width), nn.Linear(width, 4))


def train(model, optimizer, steps=1):
    """Steps on random data from the global generator."""
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 8, device=next(model.parameters()).device)).square().mean().backward()
        optimizer.step()


def trained(seed=0, width=16, steps=2, **options):
    """A state with a model and an AdamW that has taken steps. From a width of 1024 on, its copy is deferred."""
    model = make_model(seed, width)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def frozen_copy(state):
    """Each item's state_dict or value as it is now, sharing nothing with it."""
    return {name: copy.deepcopy(v.state_dict() if hasattr(v, "state_dict") else v) for name, v in state.items()}


def bits(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    return dense.view(torch.uint8).flatten() if dense.element_size() == 1 else _bytes(dense.flatten())


def _bytes(flat):
    return torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8)


def assert_same(actual, expected, path="state"):
    """The same types, structure and bits, so that NaN equals NaN and 1 does not equal 1.0."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        facts = [(each.dtype, each.shape, each.layout) for each in (actual, expected)]
        assert facts[0] == facts[1], f"{path}: {facts[0]} is not {facts[1]}"
        if expected.layout != torch.strided:
            actual, expected = actual.to_dense(), expected.to_dense()
        assert torch.equal(bits(actual), bits(expected)), f"{path} differs"
    elif isinstance(expected, np.ndarray | np.generic):
        facts = [(each.dtype, each.shape, each.tobytes()) for each in (actual, expected)]
        assert facts[0] == facts[1], f"{path} differs"
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), f"{path}: {list(actual)} is not {list(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), f"{path} has length {len(actual)}, not {len(expected)}"
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert_same(a, b, f"{path}/{index}")
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name), f"{path}/{field.name}")
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), f"{path}: {actual!r} is not {expected!r}"
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def assert_train_alike(new, old):
    """Two states, each with a scheduler, are the same after the same further steps."""
    for state in (old, new):
        torch.manual_seed(5)
        for _ in range(3):
            train(state["model"], state["optimizer"])
            state["scheduler"].step()
    assert_same(frozen_copy(new), frozen_copy(old))


def compiled(module):
    return torch.compile(module, backend=lambda graph, _: graph)  # like "eager", without a second of imports


def with_adam(model, steps=2):
    """Steps that need no forward pass, and are the same on every rank."""
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def normalised(seed):
    return nn.Sequential(make_model(seed), nn.BatchNorm1d(4))


class Calling:
    def __init__(self, call):
        self.call = call

    def state_dict(self):
        self.call()
        return {}

    def load_state_dict(self, state):
        self.call()
