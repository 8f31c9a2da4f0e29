"""`make test-cuda` runs these. They are skipped where there is no GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, load
from support.jobs import run_alone, run_ranks
from support.states import assert_same, frozen_copy, make_model, seed_all, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

OPTIONS = [{"foreach": True}, {"fused": True}, {"capturable": True}]


def state_on(device, seed=0, steps=2, width=2048, **options):
    model = make_model(seed, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    return {"model": state["model"], "optimizer": state["optimizer"]["state"]}


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_copy_comes_after_the_queued_step_and_before_the_next(store, overlap, options):
    state, twin = state_on("cuda", **options), state_on("cuda", **options)
    with Client("run", store=store, overlap=overlap) as client, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in range(4):
            torch.cuda._sleep(10**8)  # so that the step is still queued when save is called
            state["optimizer"].step()
            client.save(state, step=step)
    torch.cuda.synchronize()
    for step in range(4):
        twin["optimizer"].step()
        assert_same(load(f"run@{step}", store=store), frozen_copy(twin))


def mixed_precision(rank, store, seed, steps, wrapper, options):
    seed_all(seed + rank)
    torch.cuda.set_device(rank)
    model = net = make_model(seed, 1024).cuda()
    if wrapper == "DataParallel":
        model = nn.DataParallel(net)
    elif wrapper == "DDP":
        model = DistributedDataParallel(net, device_ids=[rank], process_group=dist.new_group(backend="nccl"))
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


@pytest.mark.parametrize("wrapper", [None, "DataParallel", "DDP"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_resumed_fp16_run_equals_an_uninterrupted_one(tmp_path, store, wrapper, options):
    ranks = min(torch.cuda.device_count(), 2) if wrapper == "DDP" else None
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


def test_a_graph_can_be_captured_while_a_save_goes_on(store):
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
