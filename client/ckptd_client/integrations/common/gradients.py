"""The gradients of batches that have been accumulated, and that no step has used yet."""

from collections.abc import Mapping

import torch
from torch import nn

from ckptd.errors import MismatchError, some
from ckptd_client.state.naming import name_module


def gradients_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.grad.detach() for name, each in parameters_of(module).items() if each.grad is not None}


def set_gradients(module: nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    parameters = parameters_of(module)
    if odd := [
        name for name, each in gradients.items() if name not in parameters or parameters[name].shape != each.shape
    ]:
        raise MismatchError(f"the checkpoint has accumulated gradients that fit no parameter here: {some(odd)}")
    for name, gradient in gradients.items():
        parameter = parameters[name]
        if gradient.is_sparse:
            parameter.grad = gradient.to(parameter.device, parameter.dtype)
        else:  # in the parameter's layout, as autograd makes them
            parameter.grad = torch.empty_like(parameter, requires_grad=False).copy_(gradient)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each once, by its name without wrappers."""
    first: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in name_module(module, "model").parameters():
        first.setdefault(id(parameter), (name, parameter))
    return dict(first.values())
