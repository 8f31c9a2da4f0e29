"""The training state that is saved and resumed, in several shapes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Tensors = dict[str, Tensor]
Digests = dict[str, int]
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Job:
    """A model with random weights and, unless `adam` is off, random AdamW state for its trainable parameters."""

    def __init__(self, model: nn.Module, *, adam: bool = True, filled: bool = True) -> None:
        """Unless `filled`, the job has just started, and its optimizer has no state yet."""
        self.model = model
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.with_state = self.trainable if adam else {}
        self._smallest = min(self.trainable.values(), key=Tensor.numel)
        self.optimizer = self._new_optimizer()
        for parameter in model.parameters():
            weights = local(parameter.detach())
            weights.uniform_(-0.05, 0.05) if filled else weights.fill_(7)
        for parameter in self.with_state.values() if filled else ():
            state = self.optimizer.state[parameter] = _empty_state(parameter)
            state["step"].fill_(100)
            for key in _MOMENTS:
                local(state[key]).uniform_(1, 2)
        tensors = self.tensors()
        self.count, self.bytes = len(tensors), sum(t.numel() * t.element_size() for t in tensors.values())

    def _new_optimizer(self) -> torch.optim.Optimizer:
        if self.with_state:
            return torch.optim.AdamW(self.trainable.values(), lr=1e-4, fused=True)
        return torch.optim.SGD(self.trainable.values())

    def items(self) -> dict[str, object]:
        """The state as ckptd takes it."""
        return {"model": self.model, "optimizer": self.optimizer}

    def tensors(self) -> Tensors:
        """The state as the peers take it: one flat dict, which is the least work for them."""
        tensors = dict(self.model.state_dict())
        for name, parameter in self.with_state.items():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"{name}:{key}"] = tensor
        return tensors

    def digests(self) -> Digests:
        import xxhash  # late, since it is a part of ckptd's import

        found = {}
        for name, tensor in self.tensors().items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            # A copy, since torch marks for good the memory that NumPy has seen, and ckptd would not defer that.
            pieces, hashed = whole.reshape(-1).view(torch.uint8).split(4 << 20), xxhash.xxh3_64()
            for piece in pieces:
                hashed.update(piece.to("cpu", copy=True).numpy().data)
            found[name] = hashed.intdigest()
        return found

    def change(self) -> None:
        """Alter all that training would, so that no save can skip it."""
        for parameter in self.trainable.values():
            for tensor in parameter.detach(), *self.optimizer.state.get(parameter, {}).values():
                local(tensor).mul_(1.01)

    def small_step(self) -> None:
        """A real optimizer step on one parameter. It takes little time but for any wait that a save causes."""
        if self.with_state:
            self._smallest.grad = torch.ones_like(self._smallest)
        self.optimizer.step()
        self._smallest.grad = None

    def backward(self, tokens: int) -> None:
        self.optimizer.zero_grad()
        self.model(torch.randint(100, (1, tokens))).logsumexp(-1).mean().backward()

    def forget(self) -> None:
        """Become a job that has just started: other weights, and a new optimizer with no state."""
        self.optimizer = self._new_optimizer()
        for tensor in self.model.state_dict().values():
            local(tensor).fill_(7)

    def blank(self) -> Tensors:
        """The live weights and new, unfilled optimizer state, for a peer to load into."""
        tensors = dict(self.model.state_dict())
        for name, parameter in self.with_state.items():
            tensors.update({f"{name}:{key}": tensor for key, tensor in _empty_state(parameter).items()})
        return tensors

    def adopt(self, loaded: Tensors, *, mapped: bool = False) -> None:
        """Take on what a peer loaded. `mapped` tensors are views of a file and not yet read, so they are copied."""
        for name, live in self.model.state_dict().items():
            if local(live).data_ptr() != local(loaded[name]).data_ptr():
                live.copy_(loaded[name])
        own: Callable[[Tensor], Tensor] = Tensor.clone if mapped else lambda tensor: tensor
        state = {
            index: {key: own(loaded[f"{name}:{key}"]) for key in ("step", *_MOMENTS)}
            for index, name in enumerate(self.with_state)
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


@dataclass(frozen=True)
class Shape:
    """How to build a job, in any process: `model` is called with `arguments`."""

    model: Callable[..., nn.Module]
    arguments: tuple[object, ...]
    adam: bool = True
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def __call__(self, *, filled: bool = True) -> Job:
        with torch.device(self.device) if self.device != "cpu" else contextlib.nullcontext():
            model = self.model(*self.arguments).to(self.dtype)
        return Job(model, adam=self.adam, filled=filled)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _empty_state(parameter: Tensor) -> Tensors:
    return {"step": torch.empty((), device=parameter.device)} | {key: torch.empty_like(parameter) for key in _MOMENTS}
