"""Tensors have the bare model's names, whatever wraps it."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ckptd.errors import MismatchError, UnsupportedError
from support.jobs import run_ranks
from support.states import assert_same, compiled, frozen_copy, make_model, with_adam

pytestmark = pytest.mark.filterwarnings("ignore")
WRAPPERS = [
    lambda net: net,
    nn.DataParallel,
    DistributedDataParallel,
    compiled,
    lambda net: DistributedDataParallel(compiled(net)),
    lambda net: compiled(DistributedDataParallel(net)),
]


def every_pair(rank, runs, saving):
    with runs.client("pairs") as client:
        expected = [frozen_copy(with_adam(make_model(step))) for step in range(len(WRAPPERS))]
        for step, wrap in enumerate(WRAPPERS if saving else ()):
            client.save(with_adam(wrap(make_model(step))), step=step)
        # Before wrapping, the restore is the same for every wrapper, so those take turns.
        pairs = [(step, wrap, True) for step, wrap in enumerate(reversed(WRAPPERS))]
        targets = WRAPPERS if torch.distributed.get_world_size() < 3 else WRAPPERS[-1:]
        for step, wrap, before in [*pairs, *itertools.product(range(len(WRAPPERS)), targets, [False])]:
            net = make_model(99)
            state = with_adam(net if before else wrap(net), steps=0)
            notes = client.restore(state, step, rng=False).notes
            if before:
                wrap(net)
            assert_same((frozen_copy(state | {"model": net}), notes), (expected[step], []))


def test_every_wrapper_restores_into_every_other_from_two_ranks_to_one_and_three(runs):
    run_ranks(every_pair, 2, runs, True)
    for world_size in (1, 3):
        run_ranks(every_pair, world_size, runs, False)
    for step in range(len(WRAPPERS)):
        assert_same(runs.load(f"pairs@{step}"), frozen_copy(with_adam(make_model(step))))


def test_wrappers_at_any_depth(runs):
    def wrapped(seed, *wraps):
        blocks = [make_model(seed + index) for index in range(3)]
        model = nn.Sequential(*(wrap(block) for wrap, block in zip(wraps, blocks, strict=True)))
        return with_adam(checkpoint_wrapper(model) if seed else model), nn.Sequential(*blocks)

    saved, bare = wrapped(0, checkpoint_wrapper, compiled, lambda block: compiled(checkpoint_wrapper(block)))
    live, net = wrapped(7, nn.DataParallel, lambda block: checkpoint_wrapper(compiled(block)), checkpoint_wrapper)
    run, expected = runs.save(saved), frozen_copy(saved | {"model": bare})
    assert runs.restore(live, run) == ""
    assert_same(frozen_copy(live | {"model": net}), expected)
    assert_same(runs.load(run), expected)


def children_named_module(rank, runs):
    def build(seed):
        return nn.ModuleDict({"module": make_model(seed), "attn_module": make_model(seed + 1)})

    net = build(0)
    average = AveragedModel(model := DistributedDataParallel(net))
    for _ in range(3):
        average.update_parameters(with_adam(model)["model"])
    runs.save({"model": model, "average": average, "ready": model.state_dict()}, "named")
    live = {"model": build(5), "average": AveragedModel(build(6)), "ready": build(7)}
    assert "module.module.0.weight -> module.0.weight" in runs.restore(live, "named")
    assert_same([live["model"].state_dict(), live["ready"].state_dict()], [net.state_dict()] * 2)
    assert_same(live["average"].module.state_dict(), average.module.module.state_dict())
    assert live["average"].n_averaged == 3


def test_only_true_wrappers_vanish(runs):
    run_ranks(children_named_module, 2, runs)


def test_names_never_collapse_into_one(runs):
    model = nn.DataParallel(nn.Linear(2, 2))
    model.weight = nn.Parameter(torch.ones(1))
    with pytest.raises(UnsupportedError, match="two tensors that are both weight"):
        runs.save({"model": model})
    ready = {"module.weight": torch.ones(2, 2), "weight": torch.zeros(2, 2)}
    with pytest.raises(MismatchError, match=r"not here: model/module\.weight"):
        runs.carry({"model": ready}, {"model": nn.Linear(2, 2, bias=False)})
