"""The entries of a state, and what kind of thing each is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import SWALR

from ckptd.errors import UnsupportedError, UsageError
from ckptd.format import limits
from ckptd.format.metadata import Kind
from ckptd_client.runtime import _torch
from ckptd_client.state import rng
from ckptd_client.state.adapters import transformers


@dataclass
class Replicated:
    """Declares that every rank holds the same item, so that it is stored once.

    A restore fills the object inside in place, or replaces `value` if that is plain data.
    """

    value: Any


_Named = Literal["first", "mean", "sum", "share", "reset"]
Merge = _Named | Callable[[list[Any]], Any]


@dataclass
class PerRank:
    """Says what becomes of a value that each rank has for itself, such as a running loss, on another world size.

    Every rank then gets the "first" rank's value, the "mean", the "sum", its "share" of the sum, or what a function
    makes of the list of saved values. With "reset" it keeps what it has. A restore fills the object inside in place, or
    replaces `value` if that is plain data.
    """

    value: Any
    merge: Merge

    def __post_init__(self) -> None:
        if not callable(self.merge) and self.merge not in get_args(_Named):
            raise UsageError(f"merge is one of {get_args(_Named)} or a function, not {self.merge!r:.100}")


class Reference(NamedTuple):
    """Stands in a tree for an object that is saved as the item `name`, or for that object's state_dict."""

    name: str
    attribute: tuple[str, ...] | None = None
    own: frozenset[str] = frozenset()
    """For a state_dict: where the wrapper keeps the object, and the entries that are the object's."""


class LiveItem(NamedTuple):
    name: str
    kind: Kind
    value: Any
    replicated: bool
    entry: Any = None
    """As the state has it, with its wrapper."""
    within: str = ""
    """Its path, if it lies inside another item."""
    objects: Mapping[tuple[str, ...], Any] = {}
    """In a restore, those that lie inside it, by their paths."""
    references: Mapping[tuple[str, int], Reference] = {}
    state: Any = None
    """In a save: the same by path and `id`, and its state_dict if that had to be called to find them."""

    @property
    def per_rank(self) -> bool:
        return type(self.entry) is PerRank

    @property
    def may_draw(self) -> bool:
        """Whether its `state_dict` might take a random number."""
        return self.kind == "stateful" and not type(self.value).__module__.startswith("torch.")


_EPOCH = "accelerate_iteration"
"""A prepared loader sets its sampler's epoch from this count, and leaves it out of its state_dict."""
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
_ORDER = ("module", "value", "scaler", "stateful", "optimizer")


def live_items(state: Mapping[str, Any]) -> list[LiveItem]:
    if not isinstance(state, Mapping):
        raise UsageError(f"the state must be a dict, like {{'model': model}}, not {type(state).__name__}")
    items = []
    for name, entry in state.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= limits.NAME) or "/" in name:
            raise UsageError(f"{name!r:.200} is not an item name: use up to {limits.NAME} bytes of text, without '/'")
        if not transformers.is_processor((item := live_item(name, entry)).value):
            items.append(item)
    return in_order(items)


def live_item(name: str, entry: Any) -> LiveItem:
    value = _torch.without_accelerate(entry.value if isinstance(entry, Replicated | PerRank) else entry)
    return LiveItem(name, _kind_of(value), value, isinstance(entry, Replicated), entry)


def in_order(items: list[LiveItem]) -> list[LiveItem]:
    """Modules first and optimizers last, since an optimizer's parameters take their names from the other items."""
    return sorted(items, key=lambda item: _ORDER.index(item.kind))


def processors_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """Tokenizers and the like are no items. Their files go with the models, and a restore leaves them alone."""
    values = {name: entry.value if isinstance(entry, Replicated) else entry for name, entry in state.items()}
    return {name: value for name, value in values.items() if transformers.is_processor(value)}


def _kind_of(value: Any) -> Kind:
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(value, torch.amp.GradScaler):
        return "scaler"
    return "stateful" if is_stateful(value) else "value"


def state_of(item: LiveItem) -> Any:
    """The state_dict of an item that is neither a module nor an optimizer."""
    if item.state is not None:
        return item.state
    check_has_state(item)
    try:
        state = item.value.state_dict()
    except (AttributeError, NotImplementedError) as error:
        raise UnsupportedError(
            f"cannot save {item.name}: {type(item.value).__name__}.state_dict() raised {error!r}"
        ) from error
    if isinstance(item.value, SWALR):  # older torch leaves a function in it, which the constructor sets
        return {name: value for name, value in state.items() if name != "anneal_func"}
    return state | {_EPOCH: epoch_of(item.value)} if _is_prepared_loader(item.value) else state


def epoch_of(prepared: Any) -> int:
    """On its last batch a prepared loader has not counted the epoch yet, but a resume begins the next."""
    is_running = any(each is prepared for each in prepared.gradient_state.dataloader_references)
    return int(prepared.iteration + (is_running and prepared.end_of_dataloader))


def _for_groups(scheduler: LRScheduler, state: Any) -> Any:
    """DeepSpeed drops empty groups, so under another engine a schedule that all groups share has more or fewer."""
    count = len(getattr(getattr(scheduler, "optimizer", None), "param_groups", ()))
    if not (count and isinstance(state, dict) and (saved := len(state.get("base_lrs", ()))) and saved != count):
        return state
    lists = {name: state[name] for name in _PER_GROUP if isinstance(state.get(name), list)}
    if any(each != each[:1] * saved for each in lists.values()):
        return state
    return state | {name: each[:1] * count for name, each in lists.items()}


def load_state(item: LiveItem, state: Any) -> None:
    if isinstance(item.value, LRScheduler):
        state = _for_groups(item.value, state)
    if _is_prepared_loader(item.value):
        state = dict(state)
        item.value.iteration = state.pop(_EPOCH, item.value.iteration)
        item.value.dl_state_dict = state  # which its state_dict gives until the next batch
    item.value.load_state_dict(state)
    loader = item.value.base_dataloader if _is_prepared_loader(item.value) else item.value
    if isinstance(loader, _torch.loaded("torchdata.stateful_dataloader", "StatefulDataLoader")) and state:
        # Each new iterator draws a seed, but the one that is being resumed had drawn its own before the save.
        _torch.around_next_iterator(loader, rng.undisturbed)


def check_has_state(item: LiveItem) -> None:
    if _is_prepared_loader(item.value) and not hasattr(item.value.base_dataloader, "state_dict"):
        raise UnsupportedError(
            f"{item.name} is a DataLoader prepared by accelerate, which does not know its position. Give the "
            "Accelerator DataLoaderConfiguration(use_stateful_dataloader=True), or use ckptd_client.Loader unprepared"
        )


def _is_prepared_loader(value: Any) -> bool:
    return issubclass(type(value), _torch.loaded("accelerate.data_loader", "DataLoaderAdapter"))


def is_stateful(value: Any) -> bool:
    # A mapping may look its attributes up among its keys, and raise anything.
    owner = type(value) if isinstance(value, Mapping) else value
    return not isinstance(value, type) and callable(getattr(owner, "state_dict", None))
