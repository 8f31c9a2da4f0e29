"""What a walk keeps of an engine's stand-ins, which are new at each save."""

import pytest
import torch
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd.format.meshes import Mesh, as_runs
from ckptd_client.runtime.slices import Slice
from ckptd_client.save.walk.walker import Walker
from ckptd_client.state.placement import Grid


def sliced(local, *, shape=(4, 6), position=0, learns=True, parameter=True, span=(0, 12)):
    placement = Grid(as_runs([0, 1]), Mesh((1, 2), ((1, 0),)), position).place(shape, span)[0]
    shown = Slice(local, shape, placement, learns)
    return shown.as_parameter() if parameter else shown


def pair(first=None, second=None):
    return [sliced(torch.randn(12)) if each is None else each for each in (first, second)]


def state_with(weights):
    model = nn.Module()
    model._parameters.update(zip("ab", weights, strict=True))
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.param_groups[0]["params"] = list({id(each): each for each in weights}.values())
    for each in weights:
        moment = Slice(torch.ones_like(each.local), each.shape, each.placement)
        optimizer.state[each] = {"step": torch.ones(()), "moment": moment}
    return {"model": model, "optimizer": optimizer}


def new_walker():
    return Walker(range(2), solo=False, defer=False)


CHANGES = {
    "none": pair,
    "shape": lambda: pair(sliced(torch.randn(12), shape=(6, 4))),
    "dtype": lambda: pair(sliced(torch.randn(12).half())),
    "placement": lambda: pair(sliced(torch.randn(12), position=1)),
    "frozen": lambda: pair(sliced(torch.randn(12), learns=False)),
    "no parameter": lambda: pair(sliced(torch.randn(12), parameter=False)),
    "tied": lambda: [sliced(torch.randn(12))] * 2,
    "at one address": lambda: pair(sliced(local := torch.randn(12)), sliced(local)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_walk_after_another_finds_what_a_first_one_would(change):
    walker, state = new_walker(), state_with(CHANGES[change]())
    earlier = walker.walk(model_kept := state_with(pair()))
    model_kept["model"]._parameters.update(state["model"]._parameters)
    state["model"] = model_kept["model"]
    found, expected = walker.walk(state), new_walker().walk(state)
    assert (found.leaves, found.items, found.stepped) == (expected.leaves, expected.items, expected.stepped)
    assert list(map(id, found.tensors)) == list(map(id, expected.tensors))
    assert (list(map(id, found.leaves)) == list(map(id, earlier.leaves))) == (change == "none")


@pytest.mark.parametrize("tied", [False, True])
def test_what_this_rank_has_no_elements_of_is_kept_too_unless_it_has_become_tied(tied):
    def nothing():
        return sliced(torch.empty(0), span=(0, 0))

    walker, state = new_walker(), state_with([nothing(), nothing()])
    earlier, first = walker.walk(state), nothing()
    later = state_with([first, first.detach().as_parameter() if tied else nothing()])
    state["model"]._parameters.update(later["model"]._parameters)
    state["optimizer"] = later["optimizer"]
    found, expected = walker.walk(state), new_walker().walk(state)
    assert (found.leaves, found.items) == (expected.leaves, expected.items)
    assert ("model/b" in [leaf.name for leaf in found.leaves]) != tied
    assert (list(map(id, found.leaves)) == list(map(id, earlier.leaves))) != tied


def test_a_slice_whose_memory_has_been_freed_since_is_refused():
    walker, state = new_walker(), state_with(pair(sliced((whole := torch.randn(24))[12:])))
    walker.walk(state)
    whole.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match=r"model/a.*freed"):
        walker.walk(state)
