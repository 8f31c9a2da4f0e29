"""Tensor subclasses that follow `__tensor_flatten__`, and their exact comparison."""

import torch
from torch.utils import _pytree as pytree


class Scaled(torch.Tensor):
    """Codes with a scale, as a user would write it. It can be detached, and nothing else."""

    def __new__(cls, codes, scale, context=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale, context=None):
        self.codes, self.scale, self.context = codes, scale, context
        self.largest = float(scale.max()) if type(scale) is torch.Tensor else None

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.context

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], inner["scale"], context)

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return cls(args[0].codes, args[0].scale, args[0].context)
        raise NotImplementedError(function)


def scaled(seed, rows=6, context=None, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(-128, 128, (rows, 8), dtype=torch.int8, generator=generator)
    return Scaled(codes.to(device), torch.rand(rows, 1, generator=generator).to(device), context)


def taken_apart(value):
    """A copy in plain tensors, with this rank's shard for a DTensor."""

    def parts(each):
        each = getattr(each, "_local_tensor", each)
        if not hasattr(each, "__tensor_flatten__"):
            return each.detach().clone() if isinstance(each, torch.Tensor) else each
        names, context = each.__tensor_flatten__()
        return [type(each).__name__, each.shape, each.dtype, context, {n: parts(getattr(each, n)) for n in names}]

    return pytree.tree_map(parts, value)
