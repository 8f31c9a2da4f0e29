"""Borrowing the memory of tensors that others refer to, so that it stays as it is until it has been copied.

Two things see to that. The tensor passes for a subclass whose every use waits for the copy. And since C++ can get past
that, its storage is copy-on-write, so that such a writer would get memory of its own. That alone would not do: it can
double the memory in use, and on some versions of torch a resize then breaks the tensor.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

from ckptd_client.runtime import _torch
from ckptd_client.runtime.trials import sample_tensor, tried

_standing: dict["Loan", None] = {}


class Lent(torch.Tensor):
    """A tensor that a save has borrowed. Its first use makes it a plain one again."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.is_being_compiled():  # a graph cannot wait, so it is left to the copy-on-write, as C++ is
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        _before_use(args, kwargs)
        return function(*args, **kwargs or {})


class Loan:
    def __init__(self, finish_copy: Callable[[], None]) -> None:
        self._finish_copy, self._process, self.thread = finish_copy, os.getpid(), threading.get_ident()
        self._lent: list[weakref.ref[torch.Tensor]] = []
        self._clones: list[torch.Tensor] = []
        _standing[self] = None

    def take(self, tensors: Iterable[torch.Tensor]) -> None:
        """From now on, read them only through what `unowned` has given before."""
        for tensor in tensors:
            self._lent.append(weakref.ref(tensor))
            self._clones.append(tensor._lazy_clone())
            tensor.__class__ = Lent

    def end(self) -> None:
        """The copy is over. The rest is left to the tensors' user, since torch cannot do it beside a running kernel."""
        self._clones.clear()

    def settle(self) -> None:
        if os.getpid() == self._process:  # a forked child has its own memory, and no thread to wait for
            self._finish_copy()
        self.end()
        _give_back(each() for each in self._lent)
        self._lent = []
        _standing.pop(self, None)


def settle() -> None:
    """Wait for the copies, and make all tensors plain again."""
    for loan in list(_standing):
        loan.settle()


def settle_own() -> None:
    """The same for this thread's saves. Another thread may be using the others' tensors."""
    for loan in list(_standing):
        if loan.thread == threading.get_ident():
            loan.settle()


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, in a storage that neither keeps their memory alive nor follows the tensor to other memory."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _keeps_memory(can_lend: Callable[[torch.Tensor], bool]) -> bool:
    tensor = sample_tensor()
    alias, _clone = unowned(tensor), tensor._lazy_clone()
    return tensor.add_(1).tolist() != alias.tolist() == [0, 0] and can_lend(tensor)


@tried(_keeps_memory, lambda tensor: False)
def can_lend(tensor: torch.Tensor) -> bool:
    if tensor.is_conj() or tensor.is_neg():
        return False
    try:
        tensor._lazy_clone()
    except RuntimeError:  # some allocators, such as that of pinned memory, allow no copy-on-write
        return False
    tensor.data_ptr()  # as in `_give_back`
    return True


@_torch.uncompiled  # or a compiled function would trace the copy
def _before_use(*arguments: object) -> None:
    settle()
    _give_back(_pytree.tree_leaves(arguments))  # any that were made in the class of one that was lent


def _give_back(values: Iterable[Any]) -> None:
    with torch._C.DisableTorchFunction():
        for value in values:
            if type(value) is Lent:
                value.data_ptr()  # with no clone left, this ends the copy-on-write, and the memory stays where it is
                value.__class__ = torch.Tensor  # type: ignore[assignment]
