"""What only a real GPU can show of streams, graphs and pinning. They are skipped where there is none."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, Loader, load
from ckptd_client.runtime import _torch, devices
from ckptd_client.runtime.devices.cuda import Cuda
from ckptd_client.save.gate import Gate
from ckptd_client.state.optimizers import is_replayable
from support.jobs import run_alone, run_ranks
from support.states import assert_same, frozen_copy, make_model, seed_all, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

OPTIONS = [{"foreach": True}, {"fused": True}, {"capturable": True}]
OVERLAPS = ["none", "optimizer", "all"]


def state_on(device, seed=0, steps=2, width=2048, **options):
    model = make_model(seed, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    return {"model": state["model"], "optimizer": state["optimizer"]["state"]}


@pytest.fixture
def slow_copies(monkeypatch):
    """Each copy first keeps the side stream busy, so that whatever does not wait for it overtakes it."""

    def slow(self, *arguments, copy=Cuda._copy):
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(10**7)
        copy(self, *arguments)

    monkeypatch.setattr(Cuda, "_copy", slow)


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_copy_comes_after_the_queued_step_and_before_the_next(store, slow_copies, overlap, options):
    state, twin, gated = state_on("cuda", **options), state_on("cuda", **options), []
    with Client("run", store=store, overlap=overlap) as client, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in range(4):
            torch.cuda._sleep(10**8)  # so that the step is still queued when save is called
            state["optimizer"].step()
            client.save(state, step=step)
            gated.append(type(state["optimizer"].state) is Gate)
            state["optimizer"].step()
    torch.cuda.synchronize()
    assert any(gated) == (overlap != "none" and not is_replayable(state["optimizer"]))
    for step in range(4):
        twin["optimizer"].step()
        assert_same(load(f"run@{step}", store=store), frozen_copy(twin))
        twin["optimizer"].step()


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_a_step_replayed_from_a_graph_leaves_the_snapshot_intact(store, slow_copies, overlap, kind):
    model, graph = make_model(width=2048).cuda(), torch.cuda.CUDAGraph()
    options = {"SGD": {"momentum": 0.9}, "AdamW": {"capturable": True}}[kind]
    state = {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters(), **options)}
    train(model, state["optimizer"], 2)
    with torch.cuda.graph(graph):
        state["optimizer"].step()
    with Client("run", store=store, overlap=overlap) as client:
        for step in range(3):
            expected = frozen_copy(state)
            pending = client.save(state, step=step)
            graph.replay()
            assert_same(load(str(pending.wait()), store=store), expected)
            assert not torch.equal(model[3].weight, expected["model"]["3.weight"])


@pytest.mark.parametrize("bypass", [False, True])
def test_a_kept_state_dict_is_deferred_and_cannot_reach_the_snapshot(store, slow_copies, bypass):
    state = state_on("cuda")
    expected, kept = frozen_copy(state), state["optimizer"].state_dict()
    with Client("run", store=store) as client:
        pending = client.save(state, step=1)
        with torch._C.DisableTorchFunction() if bypass else contextlib.nullcontext():
            kept["state"][2]["exp_avg"].zero_()
    assert pending.deferred_bytes
    assert_same(load("run", store=store), expected)
    assert not state["optimizer"].state_dict()["state"][2]["exp_avg"].any()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_from_the_gpu_to_the_cpu_and_back(store, options):
    first = state_on("cuda", **options)
    expected = tensors_of(frozen_copy(first))
    with Client("run", store=store) as client:
        client.save(first, step=0)
        for step, state in enumerate([state_on("cpu", 1, 0), state_on("cuda", 2, 0, **options)], 1):
            client.restore(state)
            assert_same(tensors_of(frozen_copy(state)), expected)
            client.save(state, step=step)
            train(state["model"], state["optimizer"])


def test_strided_and_narrow_tensors_come_back_on_their_devices(store):
    def tensors(fill):
        wide = fill(3000, 2000, device="cuda")
        return {"t": wide.t(), "half": wide[::3, 5:].bfloat16(), "cpu": fill(5), "flag": wide[0] > 0.5}

    saved, live = {"data": tensors(torch.rand)}, {"data": tensors(torch.zeros)}
    with Client("run", store=store) as client:
        client.save(saved, step=1)
        client.restore(live)
    assert_same(live, saved)
    assert [tensor.is_cuda for tensor in live["data"].values()] == [True, True, False, True]


def test_a_conjugate_view_keeps_its_sign(store, slow_copies):
    plain = torch.randn(1000, 1000, dtype=torch.complex64, device="cuda")
    state = {"data": {"whole": plain.conj(), "strided": plain.clone().conj().t(), "negative": plain.conj().imag}}
    with Client("run", store=store) as client:
        client.save(state, step=1)
    assert_same(load("run", store=store), state)


def test_a_channels_last_module_is_filled_in_place(store):
    saved, live = ({"model": nn.Conv2d(512, 512, 3).cuda().to(memory_format=torch.channels_last)} for _ in range(2))
    with Client("run", store=store) as client:
        client.save(saved, step=1)
        client.restore(live)
    assert_same(frozen_copy(live), frozen_copy(saved))
    assert live["model"].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_graph_can_be_captured_while_a_save_goes_on(store, slow_copies):
    state, counter = state_on("cuda", width=8192), torch.zeros(1, device="cuda")
    expected, graph = frozen_copy(state), torch.cuda.CUDAGraph()
    with Client("run", store=store) as client:
        client.save(state, step=0).wait()
        pending = client.save(state, step=1)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counter += 1
            pending.wait_staged()
            graph.capture_end()
    graph.replay()
    assert counter.item() == 1
    assert_same(load("run", store=store), expected)


def test_a_restore_comes_after_the_queued_step_and_before_the_next(store, slow_copies):
    saved, live = state_on("cuda"), state_on("cuda", 1)
    with Client("run", store=store) as client:
        client.save(saved, step=1).wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            live["optimizer"].step()
        client.restore(live)
    assert_same(frozen_copy(live), frozen_copy(saved))


def test_the_stream_is_ckptds_own_and_slots_are_pinned(store):
    gpu = devices.of(torch.device("cuda", 0))
    theirs = {torch.cuda.Stream(priority=priority).cuda_stream for priority in (0, -1) for _ in range(64)}
    assert torch.version.hip or gpu._stream.cuda_stream not in theirs | {torch.cuda.default_stream().cuda_stream}
    with Client("run", store=store) as client:
        client.save(state_on("cuda"), step=1).wait()
        client._open.link.courier.join()  # which may still be warming slots
        views = [mapping.view for mapping in client._open.link.attachment._mappings.values()]
        assert views and all(torch.frombuffer(view, dtype=torch.uint8).is_pinned() for view in views)


def test_a_save_leaves_cudnns_rnn_dropout_alone(store):
    def outputs(saving):
        seed_all(0)
        rnn, found = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), []
        for step in range(3):
            found.append(rnn(torch.ones(5, 2, 8, device="cuda"))[0])
            if saving:
                client.save({"model": rnn, "loader": Loader(torch.arange(4), 2)}, step=step)
        return found

    with Client("run", store=store) as client:
        assert_same(outputs(True), outputs(False))


def test_a_custom_optimizers_step_stays_on_the_gpu(store):
    class Custom(torch.optim.SGD):
        pass

    old, new = ({"model": (m := nn.Linear(4, 4).cuda()), "optimizer": Custom(m.parameters())} for _ in range(2))
    old["optimizer"].state[old["model"].weight]["step"] = torch.ones((), device="cuda")
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
    assert new["optimizer"].state[new["model"].weight]["step"].is_cuda


def with_cuda_as_the_default(rank, store):
    data = torch.arange(8)
    torch.set_default_device("cuda")
    state = state_on("cuda")
    expected = frozen_copy(state)
    for workers in (0, 1):
        assert len(list(Loader(data, 2, shuffle=True, num_workers=workers))) == 4
    with Client("run", store=store) as client:
        client.save(state, step=1)
        client.restore(state := state_on("cuda", 1, 0))
    torch.set_default_device("cpu")
    assert_same(frozen_copy(state), expected)


def test_everything_works_with_cuda_as_the_default_device(store):
    run_alone(with_cuda_as_the_default, store)


def offloaded(rank, store):
    def build(seed):
        model = fully_shard(make_model(seed), mesh=mesh, offload_policy=CPUOffloadPolicy())
        return {"model": model, "optimizer": torch.optim.Adafactor(model.parameters())}

    def rows_of(state):
        return state["optimizer"].state[state["model"][3].weight]

    mesh = init_device_mesh("cuda", (1,))
    old, new = build(0), build(1)
    rows = DTensor.from_local(torch.arange(16.0).view(16, 1), mesh).cpu()
    rows_of(old).update(step=torch.tensor(1.0), row_var=rows)
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
    assert rows_of(new)["row_var"].device == new["model"][3].weight.device == torch.device("cpu")
    assert_same(_torch.local_tensor(rows_of(new)["row_var"]), _torch.local_tensor(rows))


def test_state_under_fsdp2s_cpu_offload_is_filled_and_stays_on_the_host(store):
    run_ranks(offloaded, 1, store)


def drift(rank, store):
    model = DistributedDataParallel(make_model(width=1001).cuda().bfloat16())
    with Client("run", store=store) as client:
        assert not client.save({"model": model}, step=1).wait().commit.drifted
        model.module[3].weight.data.view(torch.int16)[700, 3] += rank
        assert client.save({"model": model}, step=2).wait().commit.drifted == ["model/3.weight"]


def test_replicas_that_differ_in_one_bit_are_found(store):
    run_ranks(drift, 2, store)
