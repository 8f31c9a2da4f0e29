"""The cases that ckptd exists for. They run on a GPU where there is one, and otherwise on the CPU."""

import importlib.util
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, load
from support import engines
from support.jobs import run_alone, run_ranks
from support.states import assert_same, frozen_copy, make_model, seed_all, train
from support.subclasses import Scaled, scaled, taken_apart

pytestmark = pytest.mark.cuda

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
needs_deepspeed = [pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]
needs_deepspeed += [] if GPUS else [pytest.mark.engines]


def wrapped(model, wrapper):
    if wrapper == "DataParallel":
        return nn.DataParallel(model)
    return DistributedDataParallel(model, process_group=dist.new_group(backend=wrapper)) if wrapper else model


def ranks_for(wrapper):
    return {"nccl": min(GPUS, 2), "gloo": 2}.get(wrapper)  # gloo's ranks can share a GPU


def choose_gpu(rank):
    if GPUS:
        torch.cuda.set_device(rank % GPUS)


def mixed_precision(rank, store, seed, steps, wrapper, options):
    choose_gpu(rank)
    model = wrapped(make_model(seed, 512).to(DEVICE), wrapper)
    seed_all(seed + rank)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**24, growth_interval=3)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    with Client("run", store=store) as client:
        resumed = client.restore(state)
        for _ in range(resumed.step if resumed else 0, steps):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(torch.randn(4, 8, device=DEVICE)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        client.save(state, step=steps)
    assert scaler.get_scale() < 2.0**24 and optimizer.state, "there must be both skipped and taken steps"
    return load("run", store=store, rank=rank)


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        (None, {"foreach": True}),
        ("DataParallel", {"fused": True}),
        ("gloo", {}),
        pytest.param(None, {"capturable": True}, marks=needs_a_gpu),
        pytest.param("nccl", {"fused": True}, marks=needs_a_gpu),
    ],
    ids=str,
)
def test_fp16_with_a_grad_scaler_resumes_exactly(tmp_path, store, wrapper, options):
    ranks = ranks_for(wrapper)
    straight = run_ranks(mixed_precision, ranks, str(tmp_path / "straight"), 0, 24, wrapper, options)
    run_ranks(mixed_precision, ranks, store, 0, 16, wrapper, options)
    assert_same(run_ranks(mixed_precision, ranks, store, 9, 24, wrapper, options), straight)


def in_every_order(rank, store):
    def start(seed):
        model = make_model(seed)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def go_on(state):
        seed_all(5)
        train(state["model"], state["optimizer"])

    actions = {
        "move": lambda state: state["model"].to(DEVICE),
        "wrap": lambda state: state.update(model=nn.DataParallel(state["model"], device_ids=[0] if GPUS else None)),
        "restore": lambda state: client.restore(state, 1),
    }
    for saved_on in {"cpu", DEVICE}:
        with Client(saved_on, store=store) as client:
            old = start(0)
            train(old["model"].to(saved_on), old["optimizer"], 2)
            client.save(old, step=1)
            outcomes = []
            for order in itertools.permutations(actions):
                state = start(1)
                for name in order:
                    actions[name](state)
                go_on(state)
                for parameter, entry in state["optimizer"].state.items():
                    assert entry["exp_avg"].device == entry["exp_avg_sq"].device == parameter.device, order
                    assert parameter.device.type == DEVICE and entry["step"].is_cpu and entry["step"] == 3, order
                outcomes.append(frozen_copy(state))
            for outcome in outcomes[1:]:
                assert_same(outcome, outcomes[0])


def test_optimizer_state_lands_on_its_parameters_device_in_any_order_of_moving_wrapping_and_restoring(store):
    run_alone(in_every_order, store)


def pass_on(rank, store, wrapper, step, expected):
    choose_gpu(rank)
    net = make_model(step).to(DEVICE)
    model = wrapped(net, wrapper)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with Client("run", store=store) as client:
        if client.restore(state):
            assert_same(frozen_copy(state | {"model": net}), expected)
        train(model, state["optimizer"])
        client.save(state, step=step)
    return load("run", store=store, rank=rank)


def test_ddp_data_parallel_and_plain_models_exchange_snapshots(store):
    ddp, saved = "nccl" if GPUS else "gloo", None
    for step, wrapper in enumerate([None, ddp, "DataParallel", None, "DataParallel", "gloo", None]):
        saved = run_ranks(pass_on, ranks_for(wrapper), store, wrapper, step, saved)[0]
        assert list(saved["model"]) == list(make_model().state_dict())
    assert saved["optimizer"]["state"][0]["step"] == 7


def peak_growth(rank, store):
    """On the last GPU, which is never made the current one."""

    def build(steps):
        model = make_model(width=4096).to(device)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loose": None}
        with torch.cuda.device(device):
            train(model, state["optimizer"], steps)
        return state

    def growth(action):
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        client.wait()
        return torch.cuda.max_memory_allocated(device) - before

    device = torch.device("cuda", GPUS - 1)
    state, fresh = build(2) | {"loose": torch.ones(3, device=device)}, build(0)
    moments = 2 * sum(parameter.nbytes for parameter in fresh["model"].parameters())
    others = [torch._C._cuda_hasPrimaryContext(index) for index in range(GPUS - 1)]
    with Client("run", store=store) as client:
        saving = growth(lambda: client.save(state, step=1))
        grown = saving, growth(lambda: client.restore(state)), growth(lambda: client.restore(fresh)) - moments
    assert max(grown) < 4 << 20, grown
    assert fresh["loose"].device == device
    assert not any(torch.cuda.max_memory_reserved(index) for index in range(GPUS - 1))
    assert [torch._C._cuda_hasPrimaryContext(index) for index in range(GPUS - 1)] == others


@needs_a_gpu
def test_a_restore_takes_no_gpu_memory_beyond_the_state_and_none_on_another_gpu(store):
    run_alone(peak_growth, store)


@pytest.mark.parametrize("masters", [False, True])
def test_adams_eps_and_dtypes_survive_under_fp16(store, masters):
    """1e-8 is 0 in fp16, and torch's own loader rounds fp32 moments to their parameter's dtype."""

    def build(seed, eps):
        model = make_model(seed).to(DEVICE, torch.float16)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), eps=eps)}

    old, new = build(0, 1e-8), build(1, 1e-3)
    for parameter in old["model"].parameters():
        moment = torch.rand_like(parameter, dtype=torch.float32 if masters else torch.float16)
        tiny = moment * (1e-12 if masters else 1e-4)
        old["optimizer"].state[parameter] = {"step": torch.tensor(4097.0), "exp_avg": moment, "exp_avg_sq": tiny}
    with Client("run", store=store) as client:
        client.save(old, step=1)
        client.restore(new)
    assert_same(frozen_copy(new), frozen_copy(old))
    assert new["optimizer"].param_groups[0]["eps"] == 1e-8
    assert {entry["exp_avg_sq"].device.type for entry in new["optimizer"].state.values()} == {DEVICE}


def test_quantized_weights_and_state_come_back_on_their_device(store):
    def build(seed):
        model = nn.ParameterList(
            [nn.Parameter(scaled(seed, context=torch.empty(0, device=DEVICE).device, device=DEVICE))]
        )
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    old, new = build(0), build(1)
    old["optimizer"].state[old["model"][0]] = {"momentum_buffer": scaled(2, device=DEVICE)}
    with Client("run", store=store) as client, torch.serialization.safe_globals([Scaled]):
        client.save(old, step=1)
        client.restore(new)
        assert load("run", store=store)["model"]["0"].context == torch.device("cpu")
    both = [[each["model"][0], each["optimizer"].state[each["model"][0]]["momentum_buffer"]] for each in (new, old)]
    assert_same(*map(taken_apart, both))
    assert {each.codes.device.type for each in both[0]} == {DEVICE}


def flat_buffers(rank, runs, engine, offload, folder):
    choose_gpu(rank)
    if GPUS:
        size = dist.get_world_size()
        dist.destroy_process_group()
        dist.init_process_group("nccl", f"file://{folder}/rendezvous", world_size=size, rank=rank)
    device = torch.empty(0, device=DEVICE).device
    options = {"device_id": device, "cpu_offload": CPUOffload(offload)}
    if engine != "FSDP1":
        engines.import_deepspeed(DEVICE)
        options = {"config": {"bf16": {"enabled": True}}}
    saved, live = (engines.start(engine, seed, **options) for seed in (0, 1))
    saved.train(range(2))
    runs.restore(live.state, runs.save(saved.state, f"{engine}-{offload}"))
    moments = [each["exp_avg"] for each in getattr(live, "given", live.optimizer).state.values()]
    assert {each.device for each in moments} == {torch.device("cpu") if offload else device}
    assert live.train(range(2, 5)) == saved.train(range(2, 5))


@pytest.mark.parametrize(
    ("engine", "offload"),
    [
        ("FSDP1", False),
        pytest.param("FSDP1", True, marks=needs_a_gpu),
        pytest.param("ZeRO-3", False, marks=needs_deepspeed),
    ],
)
def test_flat_buffers_resume_on_their_device(runs, tmp_path, engine, offload):
    run_ranks(flat_buffers, ranks_for("nccl" if GPUS else "gloo"), runs, engine, offload, tmp_path)
