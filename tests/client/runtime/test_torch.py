"""A torch whose private parts are missing, or behave otherwise, costs speed and nothing else."""

import importlib
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from ckptd_client import Client, load
from ckptd_client.runtime import _torch, owners
from ckptd_client.runtime.trials import FALLBACKS
from ckptd_client.save.gate import Gate
from support.jobs import run_alone, run_ranks
from support.states import assert_same, frozen_copy, make_model, train, trained


def in_use():
    return {name for (module, name), slower in FALLBACKS.items() if getattr(sys.modules[module], name) is slower}


def test_this_torch_needs_no_slower_way():
    """Except for the CPU builds of 2.7, which cannot count a storage's owners."""
    assert in_use() == (set() if hasattr(torch._C, "_storage_Use_Count") else {"is_alone"})


CHANGES = {
    "no storage count": (lambda: vars(torch._C).pop("_storage_Use_Count", None), "is_alone"),
    "a storage count that stands still": (lambda: setattr(torch._C, "_storage_Use_Count", lambda _: 1), "is_alone"),
    "a storage count with other arguments": (lambda: setattr(torch._C, "_storage_Use_Count", lambda: 1), "is_alone"),
    "no tensor count": (lambda: setattr(torch.Tensor, "_use_count", None), "is_alone"),
    "a version that stands still": (lambda: setattr(torch.Tensor, "_version", 0), "version"),
    "storages with one identity": (lambda: setattr(torch.UntypedStorage, "_cdata", None), "storage_identity"),
}


def save_on_changed_torch(rank, store, change):
    state = trained(width=1024)
    expected, (alter, lost) = frozen_copy(state), CHANGES[change]
    alter()
    importlib.reload(_torch)
    importlib.reload(owners)
    assert lost in in_use()
    view = state["optimizer"].state[state["model"][3].weight]["exp_avg"][1:]
    with Client("run", store=store, overlap="all" if lost == "version" else "optimizer") as client:
        client.save(state, step=1)
        assert lost != "is_alone" or type(state["optimizer"].state) is not Gate
        view.zero_()
        if lost == "version":
            state["model"][3].weight.detach().zero_()
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_what_cannot_be_proved_safe_is_copied_in_the_call(store, change):
    expected = run_alone(save_on_changed_torch, store, change)
    assert_same(load("run", store=store), expected)


def resume_by_public_calls(rank, store):
    def build(seed):
        model = make_model(seed)
        model.append(torch.nn.BatchNorm1d(4)).register_buffer("unsaved", torch.ones(2), persistent=False)
        model.append(model[1])
        fully_shard(model)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def local(state):
        moments = [each for entry in state["optimizer"].state.values() for each in entry.values()]
        return [_torch.local_tensor(each).detach() for each in (*state["model"].state_dict().values(), *moments)]

    for (module, name), fallback in FALLBACKS.items():
        if name != "rendezvous_store" or hasattr(dist.ProcessGroup, "get_group_store"):
            setattr(sys.modules[module], name, fallback)
    old, new = build(0) | {"sparse": torch.eye(3).to_sparse()}, build(1) | {"sparse": None}
    train(old["model"], old["optimizer"], 2)
    with Client("run", store=store) as client:
        client.save(old, step=2)
        notes = client.restore(new).notes
    assert_same([local(new), new["sparse"]], [local(old), old["sparse"]])
    assert any("non-persistent" in note and "unsaved" in note for note in notes)


def test_a_sharded_job_resumes_with_every_slower_way(store):
    run_ranks(resume_by_public_calls, 2, store)


def test_the_trials_draw_no_random_number_and_work_in_any_mode():
    script = """
import sys, torch
before = torch.get_rng_state()
with torch.inference_mode(), torch.device("meta"):
    from ckptd_client.runtime import _torch, load_hooks, owners, trials
assert torch.equal(torch.get_rng_state(), before)
print(*sorted(name for (at, name), slower in trials.FALLBACKS.items() if getattr(sys.modules[at], name) is slower))
"""
    assert set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == in_use()


def test_every_optimizer_of_torchs_counts_as_its_own_and_no_subclass_does():
    kinds = [each for each in vars(torch.optim).values() if isinstance(each, type)]
    assert torch.optim.Adafactor in kinds
    for kind in kinds:
        assert _torch.is_stock(object.__new__(kind)), kind
        assert not _torch.is_stock(object.__new__(type("Own", (kind,), {"__module__": "torch.optimum"})))
