"""The real DeepSpeed, on the CPU. `make test-engines` installs it."""

import importlib.util
import os

import pytest
import torch

from ckptd.errors import MismatchError, UnsupportedError
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model

pytestmark = pytest.mark.engines


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


def engine_for(seed, stage, bf16=False, accumulate=1, **zero):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK=str(torch.distributed.get_rank()), WORLD_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = make_model(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": accumulate,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], {
        "model": model,
        "optimizer": optimizer,
    }


def advance(engine, steps):
    for _ in range(steps):
        engine.backward(engine(torch.randn(6, 8).to(next(engine.parameters()).dtype)).square().mean())
        engine.step()


def under_deepspeed(rank, runs):
    for stage, bf16 in ((1, False), (2, False), (1, True), (2, True), (0, True), (0, False)):
        (engine, saved), (fresh, live), run = (
            engine_for(0, stage, bf16),
            engine_for(1, stage, bf16),
            f"zero{stage}{bf16}",
        )
        advance(engine, 2)
        runs.save(saved, run)
        advance(engine, 2)
        before = frozen_copy(live)
        partial = [({"model": live["model"]}, ()), (live, "optimizer"), (live, "model/0.*")]
        for state, exclude in partial if stage or bf16 else ():
            for restore in (runs.restore, runs.load_into):
                with pytest.raises(MismatchError, match="DeepSpeed keeps fp32 masters"):
                    restore(state, run, exclude=exclude)
        assert_same(frozen_copy(live), before)
        runs.load_into({"model": make_model(5)}, run)  # a model that is no engine's
        assert "gradients" not in runs.restore(live, run)
        advance(fresh, 2)
        assert_same(frozen_copy(live), frozen_copy(saved), run)

    for threshold in (0, 10**5):
        engine, state = engine_for(0, 3, stage3_param_persistence_threshold=threshold)
        advance(engine, 1)
        model = state["model"]
        forms = [model, engine, state["optimizer"], engine.optimizer, dict(model.named_parameters())]
        hollow = [model.state_dict(), {key: each.clone() for key, each in model.state_dict().items()}]
        for form in forms + (hollow if not threshold else []):
            with pytest.raises(UnsupportedError, match="belongs to DeepSpeed ZeRO-3"):
                runs.save({"item": form}, "zero3")
        with pytest.raises(UnsupportedError, match="belongs to DeepSpeed ZeRO-3"):
            runs.restore({"model": model}, "zero0False")
    runs.save({"model": make_model(), "empty": torch.zeros(0)}, "beside")

    engine, state = engine_for(0, 2, accumulate=2)
    advance(engine, 3)
    runs.save(state, "middle")
    assert "without the gradients so far" in runs.restore(state, "middle")


@needs("deepspeed")
def test_deepspeed_resumes_exactly_or_is_refused_by_name(runs):
    run_ranks(under_deepspeed, 2, runs)
