"""The real torchao, on the CPU. `make test-engines` installs it."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import MismatchError
from ckptd_client.runtime.subclasses import dtensor_like
from support.jobs import run_alone, run_ranks
from support.states import assert_same
from support.subclasses import taken_apart

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="torchao is not installed"),
]

OPTIMIZERS = ("AdamW8bit", "AdamW4bit", "AdamWFp8")


_compile = torch.compile


def built(kind, seed, wrap=None, shape=(96, 256), backend=None):
    """Its steps are not compiled to machine code, which would take minutes."""
    import torchao.optim

    torch.compile = lambda function, **options: _compile(function, backend=backend, **options) if backend else function
    torch.manual_seed(seed)
    model = nn.Linear(shape[1], shape[0])
    model = wrap(model) if wrap else model
    return {"model": model, "optimizer": getattr(torchao.optim, kind)(model.parameters())}


def advance(state, *seeds):
    """With gradients that do not depend on the layout."""
    for seed in seeds:
        for parameter in state["model"].parameters():
            gradient = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
            if hasattr(parameter, "device_mesh"):
                gradient = torch.distributed.tensor.distribute_tensor(gradient, parameter.device_mesh)
            parameter.grad = gradient
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def contents(state):
    return taken_apart([[each, state["optimizer"].state[each]] for each in state["model"].parameters()])


def optimizers(rank, runs, sources):
    size = torch.distributed.get_world_size()
    for kind in OPTIMIZERS:
        for name, wrap in {"ddp": DistributedDataParallel, "fsdp": fully_shard}.items():
            steady = advance(built(kind, 0, wrap), 1, 2)
            assert "OptimState" in contents(steady)[0][1]["exp_avg"][0]
            runs.save(steady, f"{kind}-{name}{size}")
            at_save, later = contents(steady), contents(advance(steady, 3))
            live = built(kind, 1, wrap)  # fresh, and then one that has stepped
            for source in sources:
                runs.restore(live, f"{kind}-{source}")
                assert_same(contents(live), at_save, f"{kind} from {source} to {name}")
                assert_same(contents(advance(live, 3)), later)
    if size == 3:
        # Of 64, 64 and 63 rows, the last shard is too small to be quantized.
        steady, live = (
            advance(built("AdamW8bit", 0, fully_shard, (191, 64)), 1),
            built("AdamW8bit", 1, fully_shard, (191, 64)),
        )
        assert isinstance(contents(steady)[0][1]["exp_avg"], list) == (rank < 2)
        runs.restore(live, runs.save(steady, "mixed"))
        assert_same(contents(advance(live, 2)), contents(advance(steady, 2)))
        runs.save(advance(built("AdamW8bit", 0, fully_shard, (204, 64)), 1), "odd")
        return
    for run, shape, reason in (
        ("mixed", (191, 64), "blocks of 256|some ranks had"),
        ("odd", (204, 64), "blocks of 256"),
    ):
        before = contents(live := built("AdamW8bit", 1, fully_shard, shape))
        with pytest.raises(
            MismatchError, match=f"optimizer/state/model/weight/exp_avg .*without dequantizing.*({reason})"
        ):
            runs.restore(live, run)
        assert_same(contents(live), before)


def alone(rank, runs):
    for kind in OPTIMIZERS:
        steady = advance(built(kind, 0), 1, 2)
        assert_same(taken_apart(runs.load(f"{kind}-fsdp3")["optimizer"]), taken_apart(steady["optimizer"].state_dict()))
        runs.restore(live := built(kind, 1), f"{kind}-fsdp2")
        assert_same(contents(advance(live, 3)), contents(advance(steady, 3)))
    with pytest.raises(MismatchError, match="AdamW cannot step it"):
        runs.restore(live | {"optimizer": torch.optim.AdamW(live["model"].parameters())}, "AdamW8bit-ddp2")
    assert runs.load("mixed", rank=0)["optimizer"]["state"][0]["exp_avg"].shape == (64, 64)


def test_low_bit_optimizers_resume_exactly_on_any_layout_whose_blocks_line_up(runs):
    run_ranks(optimizers, 3, runs, ["ddp3"])
    run_ranks(optimizers, 2, runs, ["fsdp3", "ddp3"])
    run_alone(alone, runs)


def traced(rank, runs):
    steady, live = (built("AdamW8bit", seed, fully_shard, backend="aot_eager") for seed in (0, 1))
    runs.restore(live, runs.save(advance(steady, 1), "traced"))
    assert_same(contents(advance(live, 2)), contents(advance(steady, 2)))


def test_a_compiled_step_takes_restored_state(runs):
    run_ranks(traced, 1, runs)


def quantized(seed, how):
    from torchao import quantization as ao
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 384, dtype=torch.bfloat16))
    if how == "nf4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach()), requires_grad=False)
    elif how == "training":
        convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    else:
        configs = {
            "int8": ao.Int8WeightOnlyConfig(),
            "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
            "float8": ao.Float8WeightOnlyConfig(),
            "intx": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
        }
        ao.quantize_(model, configs[how])
    assert hasattr(model[0].weight, "__tensor_flatten__")
    return model


def weights(rank, runs):
    batch = torch.randn(2, 256, dtype=torch.bfloat16)
    for how in ("int8", "dynamic", "float8", "intx", "nf4", "training"):
        saved, live = quantized(0, how), quantized(1, how)
        runs.restore({"model": live}, runs.save({"model": saved}, how))
        assert_same(taken_apart(live[0].weight), taken_apart(saved[0].weight), how)
        assert_same(taken_apart(runs.load(how)["model"]["0.weight"])[4], taken_apart(saved[0].weight)[4], how)
        if how != "training":
            assert_same(live(batch), saved(batch), how)


def cut_by_rows(model):
    """These classes lack the operations that `fully_shard` and `from_local` need."""
    pattern = fully_shard(nn.Linear(256, 384)).weight
    rank, rows = torch.distributed.get_rank(), len(pattern.to_local())
    model[0].weight = nn.Parameter(dtensor_like(pattern, model[0].weight[rank * rows : (rank + 1) * rows]), False)
    return model


def sharded_weights(rank, runs, source):
    size = torch.distributed.get_world_size()
    for how, wrap in (("int8", cut_by_rows), ("float8", cut_by_rows), ("nf4", fully_shard), ("training", fully_shard)):
        saved, live = (wrap(quantized(seed, how)) for seed in (0, 1))
        runs.save({"model": saved}, f"{how}{size}")
        runs.restore({"model": live}, f"{how}{source}")
        assert_same(taken_apart(live[0].weight), taken_apart(saved[0].weight), how)
        assert_same(
            taken_apart(runs.load(f"{how}{size}")["model"]["0.weight"]), taken_apart(quantized(0, how)[0].weight)
        )


def test_quantized_weights_come_back_bit_for_bit(runs):
    run_alone(weights, runs)
    run_ranks(sharded_weights, 2, runs, "")
    run_ranks(sharded_weights, 3, runs, 2)
