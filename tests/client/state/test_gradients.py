"""A snapshot holds the gradients that no step has used yet, and no others."""

import contextlib
import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ckptd.reading.catalog import Catalog
from ckptd_client.runtime import _torch, trials
from ckptd_client.state.gradients import left_to_caller
from support.jobs import run_ranks
from support.layouts import mesh, whole
from support.states import assert_same, frozen_copy, make_model, train, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def stored_gradients(runs, run):
    return [name for name in Catalog.open(run, runs.store).layout(0).tensors if "/gradients/" in name]


def backward(state, scale=1.0):
    (state["model"](torch.randn(6, 8)).square().mean() * scale).backward()


def gradients(state):
    return [None if each.grad is None else whole(each.grad) for each in state["model"].parameters()]


CLEARINGS = {
    "to none": lambda optimizer: optimizer.zero_grad(),
    "to zero": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "through data": lambda optimizer: [each.grad.data.zero_() for each in optimizer.param_groups[0]["params"]],
}


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
def test_a_resume_from_any_point_of_an_accumulated_step_is_exact(runs, clear, options):
    def go(state, batches, client=None):
        for batch in batches:
            backward(state)
            if batch % 3 == 2:
                state["optimizer"].step()
            if client:  # before the gradients are cleared
                client.save(state, step=batch + 1)
            if batch % 3 == 2:
                CLEARINGS[clear](state["optimizer"])
        return frozen_copy(state)

    with runs.client() as client:
        expected = go(trained(steps=0, **options), range(6), client)
        client.wait()
        for step in range(1, 6):
            live = trained(1, steps=0, **options)
            assert client.restore(live, step).notes == []
            assert bool(stored_gradients(runs, f"{client.run}@{step}")) == bool(step % 3)
            assert_same(go(live, range(step, 6)), expected)


@pytest.mark.parametrize("clear", CLEARINGS)
def test_cleared_gradients_are_not_stored(runs, clear):
    CLEARINGS[clear]((state := trained())["optimizer"])
    assert stored_gradients(runs, runs.save(state)) == []


def test_one_touched_parameter_among_many_zeroed_ones_is_seen(runs):
    model = nn.ParameterList([torch.ones(size) for size in range(1, 200)])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    sum(each.sum() for each in model).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad(set_to_none=False)
    model[-2].sum().backward()
    assert "optimizer/gradients/model/197" in stored_gradients(runs, runs.save(state))


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skipped_has_used_its_gradients(runs, fused):
    state, scaler = trained(fused=fused), torch.amp.GradScaler("cpu")
    state["optimizer"].zero_grad()
    backward(state, scaler.scale(torch.tensor(float("inf"))))
    runs.carry(state, live := trained(1))  # the overflow must still make the coming step be skipped
    assert_same(gradients(live), gradients(state))
    scaler.step(state["optimizer"])
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert stored_gradients(runs, runs.save(state)) == []


def test_what_a_generator_leaves_in_its_critic_is_not_stored(runs):
    maker, critic = make_model(), nn.Linear(4, 1)
    state = {"maker": maker, "critic": critic}
    state |= {f"for_{name}": torch.optim.Adam(model.parameters()) for name, model in state.items()}
    for name in ("for_critic", "for_maker"):
        train(nn.Sequential(maker, critic), state[name])
    assert stored_gradients(runs, runs.save(state)) == []


def test_a_compiled_step_marks_its_gradients(runs):
    state = trained(steps=0)
    step = torch.compile(state["optimizer"].step, backend=lambda graph, _: graph)
    for _ in range(2):
        state["optimizer"].zero_grad()
        backward(state)
        step()
    assert stored_gradients(runs, runs.save(state)) == []


def test_a_step_still_compiles_into_a_full_graph(runs):
    class Descent(torch.optim.Optimizer):  # torch's own break the graph themselves
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.add_(each.grad, alpha=-0.1)

    def build():
        return {"model": (model := make_model()), "optimizer": Descent(model.parameters(), {})}

    runs.carry(build(), state := build())  # a restore adds a hook too
    step = torch.compile(lambda: state["optimizer"].step(), fullgraph=True, backend=lambda graph, _: graph)
    backward(state)
    step()
    assert "may not be exact" in runs.carry(state, live := build())
    assert gradients(live) == [None] * 6
    state["optimizer"].zero_grad()
    assert not runs.carry(state, build())


def test_a_rollback_drops_the_gradients_of_the_abandoned_step(runs):
    run = runs.save(state := trained())
    state["optimizer"].zero_grad()
    backward(state)
    middle, expected = runs.save(state), gradients(state)
    runs.restore(state, run)
    assert gradients(state) == [None] * 6
    runs.restore(state, middle, exclude="optimizer/gradients")
    runs.restore({"model": state["model"]}, middle)
    assert gradients(state) == [None] * 6
    runs.restore(state, middle)
    assert_same(gradients(state), expected)


def test_a_framework_may_keep_the_gradients_itself(runs):
    backward(state := trained(steps=0))
    with left_to_caller():
        assert stored_gradients(runs, runs.save(state)) == []
        assert "gradients" not in runs.carry(state | {"optimizer": state["optimizer"].state_dict()}, trained(1))


def test_sparse_gradients(runs):
    def build():
        model = nn.Embedding(9, 2, sparse=True)
        return {"model": model, "optimizer": torch.optim.SparseAdam(model.parameters())}

    (saved := build())["model"](torch.tensor([1, 1, 4])).sum().backward()
    runs.carry(saved, live := build())
    assert_same(live["model"].weight.grad, saved["model"].weight.grad)


@pytest.mark.parametrize("ready_made", [["optimizer"], ["model", "optimizer"]])
def test_gradients_behind_a_ready_made_state_dict_are_said_to_be_missing(runs, caplog, ready_made):
    state = trained()

    def carry():
        return runs.carry(state | {name: state[name].state_dict() for name in ready_made}, trained(1))

    assert "gradients" not in carry() + caplog.text
    state["optimizer"].zero_grad()
    backward(state)
    assert "without the gradients so far" in carry()
    assert "not in the state as a live object" in caplog.text


def test_gradients_of_a_step_before_the_import_are_not_taken_for_new_ones(runs):
    script = f"""
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()
from ckptd_client import Client
with Client("late", address={runs.address!r}) as client:
    client.save({{"model": model, "optimizer": optimizer}}, step=1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "before Client was imported" in done.stderr
    assert stored_gradients(runs, "late") == []


def test_reading_and_the_integrations_leave_torch_as_it_is():
    script = """
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
step = torch.amp.GradScaler.step
import ckptd_client.integrations.common.checkpoints
from ckptd_client import Loader, load
assert not hooks and torch.amp.GradScaler.step is step
from ckptd_client import Client
assert hooks
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_torch_that_counts_no_writes_says_that_it_cannot_tell(runs, monkeypatch):
    monkeypatch.setattr(_torch, "version", trials.FALLBACKS[_torch.__name__, "version"])
    assert "may not be exact" in runs.carry(trained(), trained(1))


LAYOUTS = {
    "ddp": DistributedDataParallel,
    "ddp with views": lambda net: DistributedDataParallel(net, gradient_as_bucket_view=True),
    "fsdp": lambda net: fully_shard(net, mesh=mesh()),
    "fsdp in bf16": lambda net: fully_shard(
        net, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
}
CASES = [(layout, sync) for layout in LAYOUTS for sync in (False, True)]


def laid_out(layout, seed):
    model = LAYOUTS[layout](make_model(seed))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def accumulate(state, batches, sync):
    model = state["model"]
    for batch in batches:
        if batch % 3 == 0:
            state["optimizer"].zero_grad()
        syncs = sync or batch % 3 == 2
        getattr(model, "set_requires_gradient_sync", bool)(syncs)
        with model.no_sync() if hasattr(model, "no_sync") and not syncs else contextlib.nullcontext():
            backward(state)
        if batch % 3 == 2:
            state["optimizer"].step()


def resume_on_ranks(rank, runs):
    found = {}
    for layout, sync in CASES:
        straight, run = laid_out(layout, 0), f"{layout.replace(' ', '-')}-{sync}"
        torch.manual_seed(rank)
        with runs.client(run) as client:
            accumulate(straight, range(3), sync)
            client.save(straight, step=3)
            accumulate(straight, range(3, 5), sync)
            client.save(straight, step=5)
            found[run] = gradients(straight)
            accumulate(straight, range(5, 7), sync)
            client.wait()
            dist.barrier()
            live = laid_out(layout, 1)
            assert client.restore(live).notes == []
        gc.collect()
        accumulate(live, range(5, 7), sync)
        assert_same(
            *([whole(each) for each in state["model"].state_dict().values()] for state in (live, straight)), run
        )
        assert stored_gradients(runs, f"{run}@3") == []
    return found


def test_ranks_resume_in_mid_step_and_only_their_own_gradients_cannot_be_resharded(runs):
    for run, expected in run_ranks(resume_on_ranks, 2, runs)[0].items():
        live = {"model": (model := make_model(1)), "optimizer": torch.optim.Adam(model.parameters())}
        notes = runs.restore(live, run)
        assert ("cannot be resharded" in notes) == run.endswith("False"), run
        assert_same(gradients(live), expected if run.endswith("True") else [None] * 6)


def unreachable(rank, runs):
    model = fully_shard(make_model(), mesh=mesh(2, 1))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    model.set_requires_all_reduce(False)
    backward(state)
    runs.save(state, "half-reduced")
    assert "without the gradients so far" in runs.restore(state, "half-reduced")

    accumulate(state := laid_out("ddp", 0), range(1), sync=False)
    runs.save(state, "solo", solo=True)
    dist.barrier()
    assert "without the gradients so far" in runs.restore(state, "solo")


def test_gradients_that_cannot_be_reached_are_noted(runs):
    run_ranks(unreachable, 2, runs)
