"""Walking and matching a state take as many more calls as it has more groups, modules or optimizers."""

import sys

import pytest
import torch
from torch import nn, optim

from ckptd.reading.catalog import Catalog
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.match.state import match_state
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.save.walk.walker import Walker


def parameters(count):
    return nn.ParameterList(torch.ones(1) for _ in range(count))


def groups(count, live):
    model = parameters(count)
    return {"model": model, "optimizer": optim.SGD([{"params": [each]} for each in model])}


def one_named_group_split(count, live):
    model = parameters(count)
    named = [{"params": [each]} for each in model.named_parameters()] if live else model.named_parameters()
    return {"model": model, "optimizer": optim.SGD(named)}


def optimizers_with_schedulers(count, live):
    state = {"model": parameters(count).to(torch.float64 if live else torch.float32)}
    for index, each in enumerate(state["model"]):
        state[f"o{index}"] = optimizer = optim.SGD([each])
        state[f"s{index}"] = optim.lr_scheduler.StepLR(optimizer, 1)
    return state


def optimizers_of_loose_parameters(count, live):
    loose = list(parameters(count))
    return {"loose": loose} | {f"o{index}": optim.SGD([each]) for index, each in enumerate(loose)}


@collection_paused()  # or the finalizers of what other tests have left would count
def counting(work, *args, **options):
    calls, earlier = [], sys.getprofile()
    sys.setprofile(lambda *_: calls.append(None))
    try:
        return work(*args, **options), len(calls)
    finally:
        sys.setprofile(earlier)


@pytest.mark.parametrize(
    "build", [groups, one_named_group_split, optimizers_with_schedulers, optimizers_of_loose_parameters]
)
def test_calls_grow_in_step_with_the_state(runs, build):
    def calls(count):
        catalog, live = Catalog.open(runs.save(build(count, False)), runs.store, 0), build(count, True)
        match, matching = counting(match_state, catalog, live, Options((), True, False), (0, 1), collective=False)
        assert not match.filler.problems
        return matching, counting(Walker([0], solo=False, defer=False).walk, live)[1]

    for few, many in zip(calls(40), calls(200), strict=True):
        assert many < 5.2 * few
