"""Nothing that training does after `save` has returned changes the snapshot, however late the copy runs."""

import copy
import ctypes
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from ckptd import SaveError
from ckptd_client import Client, load
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.save.capture import Capture
from ckptd_client.save.copier import Copier
from ckptd_client.save.gate import Gate
from ckptd_client.save.saver import Saver
from support.copies import needs_the_gate, unused_graph
from support.states import assert_same, frozen_copy, train, trained


def big(optimizer):
    return optimizer.param_groups[0]["params"][2]


def overwrite_everything(state):
    for tensor in state["model"].state_dict().values():
        tensor.fill_(7)
    for entry in state["optimizer"].state.values():
        for tensor in entry.values():
            tensor.fill_(7)
    state["optimizer"].param_groups[0]["lr"] = 7
    state["log"]["losses"].append(7)
    state["log"]["array"][:] = 7
    state["log"]["tensor"].fill_(7)


LATER = {
    "overwrite": overwrite_everything,
    "step": lambda state: train(state["model"], state["optimizer"]),
    "compiled step": lambda state: torch.compile(state["optimizer"].step, backend="eager")(),
    "data": lambda state: state["optimizer"].state[big(state["optimizer"])]["exp_avg"].data.zero_(),
    "resize": lambda state: (
        state["optimizer"].state.get(big(state["optimizer"]))["exp_avg"].untyped_storage().resize_(0)
    ),
    "state_dict": lambda state: state["optimizer"].state_dict()["state"][2]["exp_avg"].zero_(),
    "load_state_dict": lambda state: state["optimizer"].load_state_dict(trained(1, 1024)["optimizer"].state_dict()),
    "clear": lambda state: state["optimizer"].state.clear(),
    "replace": lambda state: setattr(state["optimizer"], "state", {}),
    "shallow copy": lambda state: copy.copy(state["optimizer"]).step(),
    "dict": lambda state: dict(state["optimizer"].state)[big(state["optimizer"])]["exp_avg"].zero_(),
    "drop": lambda state: state.clear(),
}


@needs_the_gate
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_later_writes_leave_the_snapshot_intact(store, release, options):
    with Client("run", store=store) as client:
        for step, (name, write) in enumerate(LATER.items()):
            if name == "compiled step" and "foreach" in options:
                continue  # slow, and the fused one passes the same gate
            state = trained(width=1024, steps=1, **options)
            state["log"] = {"losses": [1.0], "array": np.arange(9000.0), "tensor": torch.ones(9000)}
            expected = frozen_copy(state)
            release.clear()
            pending = client.save(state, step=step)
            assert "captured" in repr(pending), "the optimizer state was not deferred"
            write(state)
            release.set()
            assert_same(load(str(pending.wait()), store=store), expected, name)


ALIASES = {
    "tensor": (lambda state, p: state[p]["exp_avg"], torch.Tensor.zero_),
    "view": (lambda state, p: state[p]["exp_avg"][3:], torch.Tensor.zero_),
    "detached": (lambda state, p: state[p]["exp_avg"].detach(), torch.Tensor.zero_),
    "numpy": (lambda state, p: state[p]["exp_avg"].numpy(), lambda array: array.fill(0)),
    "dlpack": (lambda state, p: torch.from_dlpack(state[p]["exp_avg"]), torch.Tensor.zero_),
    "storage": (lambda state, p: state[p]["exp_avg"].untyped_storage(), lambda storage: storage.fill_(0)),
    "weak": (lambda state, p: weakref.ref(state[p]["exp_avg"]), lambda weak: weak().zero_()),
    "weak storage": (lambda state, p: weakref.ref(state[p]["exp_avg"].untyped_storage()), lambda weak: weak().fill_(0)),
    "proxy": (lambda state, p: weakref.proxy(state[p]["exp_avg"]), lambda proxy: proxy.zero_()),
    "entry": (lambda state, p: state[p], lambda entry: entry["exp_avg"].zero_()),
    "mapping": (lambda state, p: state, lambda state: [entry["exp_avg"].zero_() for entry in state.values()]),
    "values": (lambda state, p: state.values(), lambda entries: [entry["exp_avg"].zero_() for entry in entries]),
}


def test_aliases_taken_before_the_save_cannot_reach_the_snapshot(store, release):
    with Client("run", store=store) as client:
        for step, (name, (take, write)) in enumerate(ALIASES.items()):
            state = trained(width=1024, steps=1)
            expected = frozen_copy(state)
            alias = take(state["optimizer"].state, big(state["optimizer"]))
            release.clear()
            pending = client.save(state, step=step)
            write(alias)
            release.set()
            assert_same(load(str(pending.wait()), store=store), expected, name)


@needs_the_gate
def test_an_optimizer_behind_the_gate_copies_and_pickles_as_ever(store, release):
    state = trained(width=1024)
    optimizer, expected = state["optimizer"], frozen_copy(state)["optimizer"]
    kind = type(optimizer.state)
    with Client("run", store=store) as client:
        for step, duplicate in enumerate([copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]):
            client.save(state, step=step)
            assert type(optimizer.state) is not kind and isinstance(optimizer.state, kind)
            twin = duplicate(optimizer)
            assert type(twin.state) is type(optimizer.state) is kind
            assert_same(twin.state_dict(), expected)
        release.set()


@needs_the_gate
def test_a_restore_leaves_nothing_behind_that_keeps_a_save_from_deferring(store, release):
    release.set()
    with Client("run", store=store) as client, collection_paused():
        client.save(trained(width=1024), step=1)
        client.restore(state := trained(1, width=1024, steps=0))
        release.clear()
        client.save(state, step=2)
        assert type(state["optimizer"].state) is Gate
        release.set()


def test_overlap_none_defers_nothing(store, release):
    with Client("run", store=store, overlap="none") as client:
        pending = client.save(state := trained(width=1024), step=1)
        assert type(state["optimizer"].state) is not Gate
        assert (pending.wait().step, pending.deferred_bytes) == (1, 0)


@pytest.mark.parametrize("overlap", ["optimizer", "all"])
@pytest.mark.parametrize("kind", ["capturable", "SGD on a GPU"])
def test_a_step_that_a_graph_may_replay_cannot_reach_the_snapshot(store, release, monkeypatch, overlap, kind):
    state = trained(width=1024)
    if kind == "capturable":
        state["optimizer"].param_groups[0]["capturable"] = True
    else:
        state["optimizer"] = torch.optim.SGD(state["model"].parameters(), momentum=0.9)
        train(state["model"], state["optimizer"])
        monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True)
        _graph = unused_graph()
    expected, weight = frozen_copy(state), big(state["optimizer"])
    addresses = [each.data_ptr() for each in (weight, *state["optimizer"].state[weight].values()) if each.ndim]
    with Client("run", store=store, overlap=overlap) as client:
        client.save(state, step=1)
        for address in addresses:  # as a replay writes: with no hook, no version count and no use of the state
            ctypes.memset(address, 0, weight.nbytes)
        release.set()
    assert_same(load("run", store=store), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_overlap_all_holds_the_next_step_until_the_parameters_are_copied(store, release, fused):
    state = trained(width=1024, fused=fused)
    state["model"][0].requires_grad_(False)
    with Client("run", store=store, overlap="all") as client:
        for step in range(2):
            expected = frozen_copy(state)
            pending = client.save(state, step=step)
            train(state["model"], state["optimizer"])
            assert_same(load(str(pending.wait()), store=store), expected)
        release.set()


def test_a_compiled_step_does_not_trace_into_the_copy(store, release):
    def backend(graph, inputs):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph.forward

    state, traced = trained(width=1024), []
    step = torch.compile(state["optimizer"].step, backend=backend)
    with Client("run", store=store, overlap="all") as client:
        for number in range(2):
            expected = frozen_copy(state)
            pending = client.save(state, step=number)
            step()
            assert_same(load(str(pending.wait()), store=store), expected)
        release.set()
    assert any("adam" in each for each in traced)
    for function in (Capture.finish_copy, Copier.copy, Saver.finish_copy):
        assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__), function


def test_overlap_all_fails_a_save_whose_parameters_were_written_to(store, release):
    state = trained(width=1024)
    with Client("run", store=store, overlap="all") as client:
        pending = client.save(state, step=1)
        with torch.no_grad():
            state["model"][3].weight.zero_()
        release.set()
        with pytest.raises(SaveError, match=r"model/3\.weight changed outside an optimizer step"):
            pending.wait()
        assert client.restore(state) is None


def test_saves_that_race_with_steps_each_hold_their_own(store):
    state, expected = trained(width=1024, fused=True), {}
    with Client("run", store=store) as client:
        for step in range(12):
            expected[step] = frozen_copy(state)
            client.save(state, step=step)
            state["optimizer"].step()
    for step, saved in expected.items():
        assert_same(load(f"run@{step}", store=store), saved)


def tie(state):
    state["model"][4].bias = state["model"][0].bias


def reshape_in_place(state):
    weight = state["model"][3].weight
    weight.data = weight.data.view(8, 32)


def rename_state(state):
    entry = state["optimizer"].state[big(state["optimizer"])]
    entry["renamed"] = entry.pop("exp_avg_sq")


def swap_state(state):
    entry = state["optimizer"].state[big(state["optimizer"])]
    entry["exp_avg"], entry["renamed"] = entry["renamed"], entry["exp_avg"]


CHANGES = [
    lambda state: train(state["model"], state["optimizer"]),
    lambda state: state["model"][3].weight.data.t_(),
    lambda state: setattr(state["model"][3].weight, "data", state["model"][3].weight.data.t()),
    lambda state: setattr(state["model"][3].weight, "data", state["model"][3].weight.data.t()),
    lambda state: state["model"][0].half(),
    lambda state: state["model"].register_buffer("added", torch.ones(3)),
    lambda state: setattr(state["model"], "added", state["model"].added.view(torch.int32)),
    lambda state: state.update(alias=state["model"].added, moment=state["optimizer"].state_dict()["state"][2]),
    rename_state,
    swap_state,
    lambda state: state.update(alias=None, moment=None),
    lambda state: state["optimizer"].state.pop(state["model"][4].weight),
    reshape_in_place,
    lambda state: state["optimizer"].param_groups[0]["params"].pop() is state["optimizer"].state.popitem(),
    tie,
]


def test_what_is_kept_between_saves_follows_every_change_of_structure(store):
    state = trained()
    with Client("run", store=store) as client:
        for step, change in enumerate(CHANGES):
            client.save(state, step=step)
            change(state)
            saved = load(str(client.save(state, step=step).wait()), store=store)
            assert_same(saved, frozen_copy(state), f"change {step}")
    assert saved["model"]["4.bias"] is saved["model"]["0.bias"]


def test_a_weight_that_a_forward_pass_rescales_is_never_deferred(runs):
    model = nn.Sequential(*(nn.Embedding(1 << 16, 64, max_norm=1) for _ in range(2)))
    model[1].requires_grad_(False)
    state = {"model": model, "optimizer": torch.optim.SGD(model[0].parameters())}
    expected = frozen_copy(state)
    with runs.client(overlap="all") as client:
        client.save(state, step=1)
        assert not client._open._saver._schedule.deferred
        for layer in model:
            layer(torch.arange(1 << 16))
    assert_same(runs.load(client.run), expected)
