"""Restored optimizer state lies where its optimizer needs it. The meta device stands in for a second one."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from ckptd_client import Client
from ckptd_client.restore.match.state_devices import counts_on_device
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model, train, trained


class Custom(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "group", "saved_on", "live_on", "expected"),
    [
        (Custom, {}, "cuda", None, True),
        (Custom, {}, "cpu", None, False),
        (Custom, {}, "cpu", "meta", True),
        (Custom, {}, "cuda", "cpu", False),
        (torch.optim.AdamW, {}, "cuda", None, False),
        (torch.optim.AdamW, {"capturable": True}, "cpu", None, True),
        (torch.optim.AdamW, {"fused": True}, "cpu", None, True),
        (torch.optim.ASGD, {}, "cpu", None, True),
    ],
)
def test_a_step_counts_where_its_optimizer_keeps_it(kind, group, saved_on, live_on, expected):
    optimizer, live = kind(make_model().parameters()), live_on and torch.zeros((), device=live_on)
    assert counts_on_device(optimizer, group, saved_on, live) is expected


@pytest.mark.parametrize(("kind", "on_host"), [("AdamW", {"step"}), ("NAdam", {"step", "mu_product"}), ("ASGD", set())])
def test_restored_state_follows_a_model_that_is_moved_afterwards(store, kind, on_host):
    old, new = ({"model": (m := make_model()), "optimizer": getattr(torch.optim, kind)(m.parameters())} for _ in "12")
    train(old["model"], old["optimizer"])
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
        client.restore(new)
    moved, stayed = new["model"][0].weight, new["model"][0].bias
    torch.utils.swap_tensors(moved, torch.nn.Parameter(moved.detach().to("meta")))  # as `cuda()` does, in place
    new["optimizer"].step()
    state = new["optimizer"].state
    assert {name for name, value in state[moved].items() if value.is_cpu} == on_host
    assert_same(state[stayed], old["optimizer"].state[old["model"][0].bias])


def test_a_restored_optimizer_steps_alike_when_compiled(store):
    old, new = trained(), trained(1)
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
    for ours, theirs in zip(new["model"].parameters(), old["model"].parameters(), strict=True):
        ours.grad = theirs.grad
    for state in (old, new):
        step = torch.compile(state["optimizer"].step, backend="eager")
        step()
        step()
    assert_same(frozen_copy(new), frozen_copy(old))


def offloaded(rank, store):
    def build():
        model = fully_shard(make_model())
        return {"model": model, "optimizer": torch.optim.Adafactor(model.parameters())}

    old, new = build(), build()
    weight = old["model"][3].weight
    rows = DTensor.from_local(torch.arange(16.0).view(16, 1), weight.device_mesh)
    old["optimizer"].state[weight] = {"step": torch.tensor(1.0), "row_var": rows}
    # With CPU offload the mesh's device is not the parameters', and `from_local` copies to the former.
    real = DTensor.from_local
    DTensor.from_local = lambda local, *rest, **options: real(local.clone(), *rest, **options)
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
    restored = new["optimizer"].state[new["model"][3].weight]["row_var"]
    assert_same(restored.to_local(), rows.to_local())
    assert restored.is_cpu and restored.placements == rows.placements


def test_offloaded_state_of_another_shape_than_its_parameter_is_filled(store):
    run_ranks(offloaded, 2, store)
