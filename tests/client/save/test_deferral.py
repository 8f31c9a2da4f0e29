"""What is deferred beyond the plain case, what is said of the rest, and what a save tells of its cost."""

import copy
import ctypes
import gc
import importlib.util
import io
import os
import pickle
import time

import pytest
import schedulefree
import torch

from ckptd_client import Client
from ckptd_client.runtime import graphs
from ckptd_client.save import deferral
from ckptd_client.save.capture import Capture
from ckptd_client.save.gate import Gate
from support.copies import needs_the_gate, unused_graph
from support.states import assert_same, frozen_copy, make_model, train, trained
from support.subclasses import taken_apart

pytestmark = needs_the_gate

WIDTH = 300
MOMENT = 4 * WIDTH * WIDTH
"""The bytes of each state tensor of the one parameter that is large enough."""


def with_optimizer(make):
    model = make_model(width=WIDTH)
    optimizer = make(model.parameters())
    getattr(optimizer, "train", tuple)()
    train(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def moment(state):
    return state["optimizer"].state[state["model"][3].weight]["exp_avg"]


def in_cpp(tensor):
    """As an extension does, which knows nothing of `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)


def through_data(tensor):
    (other := torch.empty(0)).data = tensor
    other.zero_()


WRITES = {
    "in place": lambda tensor: tensor.zero_(),
    "in a list": lambda tensor: torch._foreach_zero_([tensor]),
    "as out": lambda tensor: torch.zeros(tensor.shape, out=tensor),
    "numpy": lambda tensor: tensor.numpy().fill(0),
    "resized": lambda tensor: tensor.resize_(2 * WIDTH, WIDTH).zero_(),
    "storage": lambda tensor: tensor.untyped_storage().resize_(2 * MOMENT).fill_(0),
    "in C++": in_cpp,
    "as another's data": through_data,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_kept_state_dict_is_deferred_and_cannot_reach_the_snapshot(runs, release, write):
    state = trained(width=WIDTH)
    expected, kept = frozen_copy(state), state["optimizer"].state_dict()
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes == 2 * MOMENT
        WRITES[write](kept["state"][2]["exp_avg"])
        release.set()
    assert_same(runs.load(client.run), expected)
    assert moment(state) is kept["state"][2]["exp_avg"]
    assert type(moment(state)) is torch.Tensor and not moment(state).any()


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_borrowed_tensors_serve_as_ever_and_stay_where_they_are(runs, release):
    state = trained(width=WIDTH)
    expected, kept = frozen_copy(state)["optimizer"], state["optimizer"].state_dict()
    address = moment(state).data_ptr()
    with runs.client() as client:
        for use in copy.deepcopy, reloaded, lambda value: runs.load(runs.save({"kept": value}))["kept"]:
            assert client.save(state, step=1).deferred_bytes
            assert_same(use(kept), expected)
        release.set()
        client.save(state, step=1).wait()
        assert_same(kept, expected)
        assert moment(state).data_ptr() == address


class Cached(torch.optim.Optimizer):
    """As some fused optimizers, its step goes by a table of addresses, and never looks at its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.state.update({each: {"sums": [torch.ones_like(each)]} for each in self.param_groups[0]["params"]})
        self.table = [(each["sums"][0].data_ptr(), each["sums"][0].nbytes) for each in self.state.values()]
        self.steps = 0

    def step(self, closure=None):
        loss, self.steps = closure and closure(), self.steps + 1
        for address, nbytes in self.table:
            ctypes.memset(address, self.steps, nbytes)
        return loss


class Keeping(torch.optim.AdamW):
    def state_dict(self):
        self.last = super().state_dict()
        return self.last


class Sharing(torch.optim.Optimizer):
    """As SAM and Lookahead."""

    def __init__(self, parameters):
        self.base = torch.optim.AdamW(parameters)
        super().__init__(self.base.param_groups, self.base.defaults)
        self.state = self.base.state

    def step(self):
        self.base.step()


def muon(parameters):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    return torch.optim.Muon([each for each in parameters if each.ndim == 2], ns_steps=1)


OPTIMIZERS = {
    "Muon": (muon, 1, lambda optimizer: optimizer.step()),
    "schedule-free": (schedulefree.AdamWScheduleFree, 2, lambda optimizer: optimizer.step()),
    "addresses": (Cached, 1, lambda optimizer: optimizer.step()),
    "addresses, after a closure": (Cached, 1, lambda optimizer: optimizer.step(closure=int)),
    "keeps its state_dict": (Keeping, 2, lambda optimizer: optimizer.last["state"][2]["exp_avg"].zero_()),
    "shares its state": (Sharing, 2, lambda optimizer: optimizer.base.step()),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_other_optimizers_are_deferred_and_cannot_reach_the_snapshot(runs, release, kind):
    make, moments, write = OPTIMIZERS[kind]
    state = with_optimizer(make)
    expected = frozen_copy(state)
    vars(state["optimizer"]).pop("last", None)
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes == moments * MOMENT
        write(state["optimizer"])
        release.set()
    assert_same(runs.load(client.run), expected)


def torchao_8_bits(parameters):
    import torchao.optim

    return torchao.optim.AdamW8bit(parameters)


def bitsandbytes_8_bits(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters)


@pytest.mark.engines
@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="torchao is not installed")
@pytest.mark.parametrize("make", [torchao_8_bits, bitsandbytes_8_bits])
@pytest.mark.parametrize("keep", [False, True])
def test_quantized_state_is_deferred(runs, release, make, keep):
    def built(seed):
        model = make_model(seed, width=512)
        return {"model": model, "optimizer": make(model.parameters())}

    def contents(state):
        return copy.deepcopy(taken_apart([state["optimizer"].state[each] for each in state["model"].parameters()]))

    with torch.compiler.set_stance("force_eager"), runs.client() as client:
        state, fresh = built(0), built(1)
        train(state["model"], state["optimizer"])
        for step in range(2):  # with the state that a step has made, and with that of a restore
            expected, _kept = contents(state), keep and state["optimizer"].state_dict()
            assert client.save(state, step=step).deferred_bytes == 2 * 512 * 512
            train(state["model"], state["optimizer"])
            client.restore(fresh)
            assert_same(contents(fresh), expected)
            state, fresh = fresh, built(2)
        release.set()


def test_the_copy_goes_on_beside_a_closure(runs, release):
    state = with_optimizer(Cached)
    with runs.client() as client:
        pending = client.save(state, step=1)
        blocked = pending.blocked_seconds
        assert state["optimizer"].step(closure=lambda: pending.blocked_seconds) == blocked < pending.blocked_seconds
        release.set()


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.state.update({each: {"sum": torch.ones_like(each)} for each in self.param_groups[0]["params"]})

    def step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["sum"].add_(1)


@pytest.mark.parametrize(("base", "whole", "moments"), [(Plain, False, 1), (Plain, True, 0), (None, False, 2)])
def test_a_compiled_step_cannot_reach_the_snapshot(runs, release, monkeypatch, base, whole, moments):
    monkeypatch.setattr(deferral, "_NOTEWORTHY", MOMENT)  # from which on the compiler's garbage is collected
    torch.compiler.reset()
    state = with_optimizer(type("Own", (base,), {}) if base else torch.optim.AdamW)
    step, deferred = torch.compile(lambda: state["optimizer"].step(), backend="eager", fullgraph=whole), []
    step()
    with runs.client() as client:
        for number in range(3):
            expected = frozen_copy(state)
            deferred.append((pending := client.save(state, step=number)).deferred_bytes)
            step()
            assert_same(runs.load(pending.wait()), expected)
        release.set()
    if moments == 1 and torch.__version__ < "2.12":  # its compiler keeps a weak reference to that state
        moments = 0
    assert deferred[-1] == moments * MOMENT


@pytest.mark.parametrize("meets", ["a gate", "a loan"])
def test_a_full_graph_outside_the_step_runs_and_cannot_reach_the_snapshot(runs, release, meets):
    def halve(tensor):
        return tensor.mul_(0.5)

    def halve_in_state(parameter):
        return halve(optimizer.state[parameter]["sum"])

    torch.compiler.reset()
    state = with_optimizer(type("Own", (Plain,), {}))
    optimizer, weight, expected = state["optimizer"], state["model"][3].weight, frozen_copy(state)
    function, argument = (halve_in_state, weight) if meets == "a gate" else (halve, optimizer.state[weight]["sum"])
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes == MOMENT
        torch.compile(function, backend="eager", fullgraph=True)(argument)
        release.set()
    assert_same(runs.load(client.run), expected)
    assert_same(optimizer.state[weight]["sum"], expected["optimizer"]["state"][2]["sum"] / 2)


class Whole(Plain):
    def __getstate__(self):
        return vars(self)


def test_an_optimizer_that_pickles_its_hooks_still_can(runs):
    state = with_optimizer(Whole)
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes
        twins = copy.deepcopy(state["optimizer"]), pickle.loads(pickle.dumps(state["optimizer"]))
        for each in (state["optimizer"], *twins):
            each.step()
            assert_same(each.state_dict(), state["optimizer"].state_dict())


def test_state_that_was_handed_on_through_a_gate_is_known_to_be_shared(runs, release):
    state = trained(width=WIDTH)
    old, new = state["optimizer"], torch.optim.AdamW(state["model"].parameters())
    with runs.client() as client:
        client.save(state, step=1)
        new.state, state["optimizer"] = old.state, new
        expected = frozen_copy(state)
        assert client.save(state, step=2).deferred_bytes
        old.state[state["model"][3].weight]["exp_avg"].zero_()
        release.set()
    assert_same(runs.load(client.run), expected)
    assert new.state is old.state


def test_a_save_that_is_interrupted_among_its_gates_leaves_no_copy_to_do(runs, monkeypatch):
    def interrupted(gate, *arguments, make=Gate.__init__):
        make(gate, *arguments)
        raise KeyboardInterrupt

    state = trained(width=WIDTH)
    with runs.client() as client, monkeypatch.context() as patch:
        patch.setattr(Gate, "__init__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            client.save(state, step=1)
        patch.setattr(Capture, "_start", lambda *_: pytest.fail("it copies into slots that it has given up"))
        train(state["model"], state["optimizer"])


def test_a_forked_child_steps_without_waiting_for_the_copy(runs, release):
    state = with_optimizer(Cached)
    expected, kept = frozen_copy(state), state["optimizer"].state_dict()
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes
        if not (child := os.fork()):
            try:
                state["optimizer"].step()
                os._exit(type(kept["state"][2]["sums"][0]) is not torch.Tensor)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        release.set()
    assert_same(runs.load(client.run), expected)


def test_on_a_gpu_any_optimizer_is_deferred_until_there_is_a_graph(runs, monkeypatch):
    state = with_optimizer(lambda parameters: torch.optim.SGD(parameters, momentum=0.9))
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True)
    monkeypatch.setattr(gc, "get_objects", lambda: [torch.cuda.CUDAGraph, *visible])
    graphs._search.cache_clear()
    visible = []
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes == MOMENT
        visible.append(unused_graph())
        assert client.save(state, step=2).deferred_bytes == 0
        visible.clear()
        assert client.save(state, step=3).deferred_bytes == MOMENT
    monkeypatch.undo()
    hidden = unused_graph()
    gc.freeze()
    try:
        assert graphs.may_exist(), hidden
    finally:
        gc.unfreeze()
        graphs._search.cache_clear()


class Copying(torch.optim.AdamW):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


OBSTACLES = {
    "a view": lambda state: moment(state)[1:],
    "a ready-made state_dict": lambda state: state.update(optimizer=state["optimizer"].state_dict()),
    "return no copies": lambda state: state.update(with_optimizer(Copying)),
    "differentiable": lambda state: state["optimizer"].param_groups[0].update(differentiable=True),
    "CUDA graph": lambda state: state["optimizer"].param_groups[0].update(capturable=True),
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_what_keeps_a_large_state_in_the_call_is_said_once(runs, caplog, monkeypatch, words):
    state = trained(width=WIDTH)
    _held = OBSTACLES[words](state)
    with runs.client() as client:
        assert client.save(state, step=1).deferred_bytes < 2 * MOMENT
        assert not caplog.messages, "it is too small to matter"
        monkeypatch.setattr(deferral, "_NOTEWORTHY", MOMENT)
        client.save(state, step=2)
        client.save(state, step=3)
    [message] = caplog.messages
    assert words in message and "of optimizer was copied" in message


def test_a_budget_that_keeps_it_in_the_call_is_named(store, caplog, monkeypatch):
    monkeypatch.setattr(deferral, "_NOTEWORTHY", MOMENT)
    monkeypatch.setenv("CKPTD_BUDGET", "4MiB")
    with Client("run", store=store) as client:
        for step in range(3):
            assert not caplog.messages, "the first saves lack warm slots under any budget"
            assert client.save(trained(width=1024), step=step).deferred_bytes <= 4 << 20
    [message] = caplog.messages
    assert "CKPTD_BUDGET" in message


def test_a_save_tells_its_wait_and_its_bytes(runs, release, monkeypatch):
    def slow(capture, finish=Capture.finish_copy):
        time.sleep(0.05)
        finish(capture)

    state = trained(width=WIDTH) | {"table": torch.ones(1 << 20, dtype=torch.int64)}
    with runs.client(keep_last=1) as client:
        first = client.save(state, step=1)
        in_call = first.blocked_seconds
        assert in_call > 0 and (first.written_bytes, first.reused_bytes) == (None, None)
        with monkeypatch.context() as patch:
            patch.setattr(Capture, "finish_copy", slow)
            train(state["model"], state["optimizer"])
        assert first.blocked_seconds >= in_call + 0.05
        release.set()
        assert first.wait().bytes >= first.written_bytes > (8 << 20) + 3 * MOMENT and first.reused_bytes == 0
        (second := client.save(state, step=2)).wait()
        assert 8 << 20 <= second.reused_bytes == first.written_bytes - second.written_bytes < first.written_bytes
        (hold := client.save(state, step=3, commit=False)).wait()
        assert (hold.written_bytes, hold.reused_bytes, hold.deferred_bytes) == (0, 0, 2 * MOMENT)
