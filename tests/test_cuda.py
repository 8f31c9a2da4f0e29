"""`make test-cuda` runs these. They are skipped where there is no GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, copier, load
from ckptd_client.gate import Gate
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

    def slow(*arguments, send=copier._send):
        torch.cuda._sleep(10**7)
        send(*arguments)

    monkeypatch.setattr(copier, "_send", slow)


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
    assert any(gated) == (overlap != "none" and "capturable" not in options)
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


def mixed_precision(rank, store, seed, steps, wrapper, options):
    torch.cuda.set_device(device := rank % torch.cuda.device_count())
    model = net = make_model(seed, 1024).cuda()
    seed_all(seed + rank)
    if wrapper == "DataParallel":
        model = nn.DataParallel(net)
    elif wrapper:
        model = DistributedDataParallel(net, device_ids=[device], process_group=dist.new_group(backend=wrapper))
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**24, growth_interval=3)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    with Client("run", store=store) as client:
        resumed = client.restore(state)
        for _ in range(resumed.step if resumed else 0, steps):
            with torch.autocast("cuda", torch.float16):
                loss = model(torch.randn(16, 8, device="cuda")).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        client.save(state, step=steps)
    assert scaler.get_scale() < 2.0**24 and optimizer.state
    return load("run", store=store, rank=rank)


@pytest.mark.parametrize("wrapper", [None, "DataParallel", "nccl", "gloo"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_resumed_fp16_run_equals_an_uninterrupted_one(tmp_path, store, wrapper, options):
    ranks = {"nccl": min(torch.cuda.device_count(), 2), "gloo": 2}.get(wrapper)  # gloo's ranks can share a GPU
    straight = run_ranks(mixed_precision, ranks, str(tmp_path / "straight"), 0, 30, wrapper, options)
    run_ranks(mixed_precision, ranks, store, 0, 20, wrapper, options)
    assert_same(run_ranks(mixed_precision, ranks, store, 9, 30, wrapper, options), straight)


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


def peak_growth(rank, store):
    def growth(action):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        client.wait()
        return torch.cuda.max_memory_allocated() - before

    state, fresh = state_on("cuda", width=4096), state_on("cuda", width=4096, steps=0)
    moments = 2 * sum(parameter.nbytes for parameter in fresh["model"].parameters())
    with Client("run", store=store) as client:
        saving = growth(lambda: client.save(state, step=1))
        return saving, growth(lambda: client.restore(state)), growth(lambda: client.restore(fresh)) - moments


def test_saving_and_restoring_make_no_second_copy_on_the_gpu(store):
    assert max(run_alone(peak_growth, store)) < 4 << 20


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
