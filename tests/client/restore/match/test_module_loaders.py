"""Whatever a module's own loader takes from `torch.load`, it takes from ckptd."""

import io

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ckptd.errors import MismatchError
from support.jobs import run_ranks
from support.layouts import contents, lay_out, mesh, step, whole
from support.states import assert_same, frozen_copy, make_model, train

pytestmark = pytest.mark.filterwarnings("ignore")


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Queue(nn.Module):
    def __init__(self, length, kind=torch.Tensor):
        super().__init__()
        if kind is nn.Parameter:
            self.keys = nn.Parameter(torch.randn(length, 8))
        else:
            self.register_buffer("keys", None if length is None else torch.randn(length, 8))
        self.kind = kind

    def forward(self, batch):
        return batch @ self.keys.T

    def _load_from_state_dict(self, state, prefix, *rest):
        if self.keys is not None and self.keys.shape == state[f"{prefix}keys"].shape and self.kind is torch.Tensor:
            self.keys.zero_()
        else:
            self.keys = self.kind(torch.zeros_like(state[f"{prefix}keys"]))
        super()._load_from_state_dict(state, prefix, *rest)


class Turned(nn.Linear):
    """Its second version holds its weight transposed."""

    def __init__(self, version):
        super().__init__(8, 8)
        self._version = version

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < self._version:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.new = nn.Linear(8, 2)

    def load_state_dict(self, state):
        super().load_state_dict({key.replace("old", "new"): value for key, value in state.items()})


def with_hook(module):
    def drop(_, state, prefix, *rest):
        state.pop(f"{prefix}mask", None)
        state.setdefault(f"{prefix}bias", torch.ones(2))

    module.register_load_state_dict_pre_hook(drop)
    return module


def with_mask():
    (layer := nn.Linear(8, 2, bias=False)).register_buffer("mask", torch.ones(3))
    return layer


def old_norm(bias=True):
    return nn.utils.weight_norm(nn.Linear(8, 4, bias=bias))


def new_norm(bias=True):
    return nn.utils.parametrizations.weight_norm(nn.Linear(8, 4, bias=bias))


MODULES = {
    "grown": (lambda: Queue(5), lambda: Queue(2)),
    "cleared": (lambda: Queue(5), lambda: Queue(5)),
    "created": (lambda: Queue(5), lambda: Queue(None)),
    "renamed": (old_norm, new_norm),
    "all renamed": (lambda: old_norm(False), lambda: new_norm(False)),
    "converted": (lambda: Turned(1), lambda: Turned(2)),
    "dropped and filled in": (with_mask, lambda: with_hook(nn.Linear(8, 2))),
}


@pytest.mark.parametrize("wrap", [lambda each: each, nn.DataParallel, checkpoint_wrapper])
@pytest.mark.parametrize("case", MODULES)
def test_a_module_gets_what_its_own_loader_makes_of_the_snapshot(runs, case, wrap):
    old, new = MODULES[case]
    saved, control = (nn.Sequential(make_model(seed), make()) for seed, make in enumerate((old, new)))
    control.load_state_dict(through_torch(saved.state_dict()))
    for form in (saved, saved.state_dict()):
        live = nn.Sequential(make_model(7), new())
        assert runs.carry({"model": form}, {"model": wrap(nn.Sequential(live[0], wrap(live[1])))}) == ""
        assert_same(dict(live.state_dict()), dict(control.state_dict()))
    runs.carry({"model": saved[1]}, {"model": (alone := new())})
    assert_same(alone.state_dict(), control[1].state_dict())


def test_an_override_of_load_state_dict_may_rename(runs):
    saved = nn.ModuleDict({"old": nn.Linear(8, 2)})
    runs.carry({"model": saved}, {"model": (live := Renamed())})
    assert_same(live.new.state_dict(), saved.old.state_dict())


@pytest.mark.parametrize("wrap", [lambda each: each, checkpoint_wrapper])
@pytest.mark.parametrize("method", ["load_state_dict", "_load_from_state_dict"])
def test_a_loader_that_was_set_on_the_instance_gets_every_entry(runs, method, wrap):
    def load(state, *rest, **options):
        given.append(len(state))
        return stock(state, *rest, **options)

    saved, live = make_model(0), make_model(1)
    live[0], given, stock = wrap(live[0]), [], getattr(live, method)
    setattr(live, method, load)
    runs.carry({"model": saved}, {"model": live})
    assert given == [len(saved.state_dict())]
    assert_same(dict(live.state_dict()), dict(saved.state_dict()))


def test_a_wrapper_still_misses_a_weight_that_the_state_dict_hides(runs):
    def hiding():
        layer = nn.Linear(8, 2)
        layer.register_state_dict_post_hook(lambda _, state, prefix, __: state.__delitem__(f"{prefix}bias"))
        return nn.Sequential(checkpoint_wrapper(layer))

    notes = runs.restore({"model": hiding()}, runs.save({"model": hiding()}), strict=False)
    assert "not in the snapshot" in notes
    assert ("bias" in notes, "weight" in notes) == (True, False)


def test_an_old_batch_norm_needs_no_counter(runs):
    saved = {key: value + 1 for key, value in nn.BatchNorm1d(2).state_dict().items() if "batches" not in key}
    assert "num_batches_tracked" in runs.carry({"model": saved}, {"model": (live := nn.BatchNorm1d(2))})
    assert live.running_var.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("old", "new"), [(old_norm, new_norm), (lambda: Queue(5, nn.Parameter), lambda: Queue(2, nn.Parameter))]
)
def test_the_optimizer_follows_parameters_that_a_loader_renames_or_replaces(runs, old, new):
    saved, live = ({"model": (m := make()), "optimizer": optim.Adam(m.parameters())} for make in (old, new))
    train(*saved.values(), 2)
    run = runs.save(saved)
    train(*saved.values(), 2)
    runs.restore(live, run)
    train(*live.values(), 2)
    assert_same(*([each.detach() for each in state["model"].parameters()] for state in (live, saved)))


def test_a_mismatch_beside_a_loader_is_found_first_and_one_that_it_leaves_is_named(runs):
    run = runs.save({"model": nn.Sequential(nn.Linear(8, 2), Queue(5))})
    before = frozen_copy(live := {"model": nn.Sequential(nn.Linear(8, 3), Queue(2))})
    with pytest.raises(MismatchError, match=r"model/0\.weight has shape"):
        runs.restore(live, run)
    assert_same(frozen_copy(live), before)

    (live := nn.Sequential(nn.Linear(8, 2), Queue(2)))[1].register_buffer("more", torch.ones(1))
    with pytest.raises(MismatchError, match=r"restored in part.*not in the snapshot: model/1\.more"):
        runs.restore({"model": live}, run)
    assert "not in the snapshot: model/1.more" in runs.restore({"model": live}, run, strict=False)
    with pytest.raises(MismatchError, match="nothing in model matches"):
        runs.restore({"model": new_norm()}, run, strict=False)


class Operations(TorchDispatchMode):
    """Those on DTensors, for each new kind of which torch takes milliseconds."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            self.seen.add(function)
        return function(*args, **kwargs or {})


def loaders_on_ranks(rank, runs):
    runs.save({"model": DistributedDataParallel(saved := nn.Sequential(old_norm(), Queue(3)))}, "ranks")
    live = nn.Sequential(new_norm(), Queue(1))
    runs.restore({"model": DistributedDataParallel(live)}, "ranks")
    assert_same([live[0](torch.eye(8)), live[1].keys], [saved[0](torch.eye(8)), saved[1].keys])

    sharded = fully_shard(make_model(width=5), mesh=mesh())
    runs.save({"model": make_model()}, "wider")
    before = [whole(each) for each in sharded.parameters()]
    with pytest.raises(MismatchError, match="does not fit the state"):  # FSDP2's hooks are no loaders
        runs.restore({"model": sharded}, "wider")
    assert_same([whole(each) for each in sharded.parameters()], before)

    saved, live = lay_out("fsdp", 0), lay_out("fsdp", 1)
    step(saved[0])
    runs.save(saved[0], "fsdp")
    with Operations() as operations:
        runs.restore(live[0], "fsdp")
    assert operations.seen <= {torch.ops.aten.detach.default}
    for state, _ in saved, live:
        step(state)
    assert_same(contents(*live), contents(*saved))


def test_loaders_on_ranks(runs):
    run_ranks(loaders_on_ranks, 2, runs)
