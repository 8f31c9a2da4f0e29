"""The folders that the Trainer and Lightning write under DeepSpeed and FSDP."""

import os

import pytest
import torch
from safetensors.torch import load_file

from ckptd.export import export
from ckptd_client.importing import import_checkpoint
from support import lightning_strategies
from support import trainer_engine_jobs as jobs
from support.jobs import run_ranks
from support.states import assert_same

pytestmark = pytest.mark.engines


def stock(rank, engine, adapter, layout):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    if layout:
        given = jobs.engine_arguments
        jobs.engine_arguments = lambda name: (it := given(name)) | {"fsdp_config": it["fsdp_config"] | layout}
        os.environ["FSDP_STATE_DICT_TYPE"] = layout["state_dict_type"]
    return jobs.train(None, engine, adapter=adapter, max_steps=4, save_strategy="steps")


def resumed(rank, store, engine, adapter):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    return jobs.train(store, engine, adapter=adapter, max_steps=4, seed=1, resume=True)


@pytest.mark.parametrize(
    ("engine", "adapter", "layout"),
    [
        ("ZeRO-3", None, None),
        ("ZeRO-2 bf16 own", "lora+", None),
        ("FSDP2", None, {"state_dict_type": "SHARDED_STATE_DICT"}),
        ("FSDP2", "lora", {"state_dict_type": "FULL_STATE_DICT"}),
    ],
    ids=str,
)
def test_the_job_goes_on_from_the_import_as_if_it_had_never_stopped(
    store, tmp_path, monkeypatch, engine, adapter, layout
):
    monkeypatch.chdir(tmp_path)
    expected = run_ranks(stock, 2, engine, adapter, layout)[0]
    import_checkpoint("plain/checkpoint-2", "run", store=store)
    for path in (tmp_path / "plain" / "checkpoint-2").glob("*.safetensors"):
        export("run", "exported", store=store, format="hf")
        weights = load_file(f"exported/{path.name}")
        assert all(torch.equal(weights[name], each) for name, each in load_file(path).items())
    assert_same(run_ranks(resumed, 2, store, engine, adapter)[0], expected | {"taken": 2})


def fit(rank, strategy, store):
    """Without a `store`, Lightning saves by itself."""
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    options = (
        {"seed": 1, "resume": "last"}
        if store
        else {"saving": {"dirpath": "old", "filename": "{step}", "save_top_k": -1}}
    )
    return lightning_strategies.fit(strategy, store, **options).losses


def test_a_fit_goes_on_from_the_folder_of_lightnings_deepspeed_strategy(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = run_ranks(fit, 2, "ZeRO-3", None)[0]
    assert import_checkpoint("old/step=3.ckpt", "run", store=store).snapshot.step == 3
    assert run_ranks(fit, 2, "ZeRO-2", store)[0] == pytest.approx(losses[3:], rel=1e-4)
