"""Publishing a transformers model from its snapshot, against what `save_pretrained` writes."""

import json
import os
from pathlib import Path

import pytest
import torch

from ckptd.errors import UnsupportedError, UsageError
from ckptd.export import export
from ckptd_client import Client, load
from support.cli import ckptd
from support.frameworks import call, frameworks  # noqa: F401
from support.jobs import run_ranks


def publish_each_family(store):
    from support.pretrained import FAMILIES, assert_as_stock, logits, tiny, tokenizer

    with Client("run", store=store) as client:
        for family in FAMILIES:
            model, words = tiny(family), tokenizer()
            client.save({"model": model, "tokenizer": words}, step=1).wait()
            assert not export("run", family, store=store, format="hf", max_shard_bytes=8000).notes
            assert_as_stock(family, model, words)
            assert torch.equal(logits(type(model).from_pretrained(family)), logits(model)), family


def test_each_family_has_the_files_of_save_pretrained_and_its_logits(store):
    call(publish_each_family, None, store)
    names = json.loads(Path("MixtralForCausalLM/model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in names and len(set(names.values())) > 1


def change_between_saves(store):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from support.pretrained import assert_as_stock, logits, tiny, tokenizer

    model, words, written = tiny(), tokenizer(), []
    stock = words.save_pretrained
    words.save_pretrained = lambda folder: written.append(stock(folder))
    state, before = {"model": model, "tokenizer": words}, model.config.to_dict()
    with Client("run", store=store) as client:
        for step in range(3):
            client.save(state, step=step)
        assert len(written) == 1 and model.config.to_dict() == before
        assert all("non-persistent" in note for note in client.restore(state).notes) and state["tokenizer"] is words
        words.add_tokens(["c"])
        model.resize_token_embeddings(40, mean_resizing=False)
        client.save(state, step=3)
        model.generation_config.max_new_tokens, words.chat_template = 7, "{{ messages }}"
        client.save(state, step=4)
        with pytest.raises(UnsupportedError, match=r"tokenizer.*no such module"):
            client.save({"model": model.state_dict(), "tokenizer": words}, step=5)
    assert list(load("run", store=store)) == ["model"]
    ckptd("cp", "run", "copy", store=store)
    ckptd("verify", "copy", store=store)
    ckptd("export", "copy", "out", "--format", "hf", store=store)
    assert_as_stock("out", model, words)
    assert AutoTokenizer.from_pretrained("out")("b c")["input_ids"] == [2, 3]
    export("run", "half", store=store, format="hf", dtype="bf16")
    assert_as_stock("half", model.bfloat16(), words)
    assert AutoModelForCausalLM.from_pretrained("half", dtype="auto").dtype == torch.bfloat16
    return logits(model).shape


def test_the_files_are_made_once_follow_changes_and_stay_out_of_a_restore(store):
    assert call(change_between_saves, None, store)[0] == [(1, 6, 40)]


def publish_an_average(store):
    from support.pretrained import assert_as_stock, tiny, tokenizer

    model, words = tiny("MixtralForCausalLM"), tokenizer()
    with Client("run", store=store) as client:
        for step in (1, 3):
            scaled = tiny("MixtralForCausalLM").bfloat16().float()
            for parameter in scaled.parameters():
                parameter.data *= step
            client.save({"model": scaled, "tokenizer": words}, step=step)
    ckptd("average", "run", "--last", "2", "--into", "soup", store=store)
    export("soup", "out", store=store, format="hf")
    for parameter in model.bfloat16().float().parameters():
        parameter.data *= 2
    assert_as_stock("out", model, words)


def test_an_average_is_published_like_any_snapshot(store):
    call(publish_an_average, None, store)


def publish_wrapped(store):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from torch.optim.swa_utils import AveragedModel

    from support.pretrained import assert_as_stock, tiny

    family = "MixtralForCausalLM"
    sharded, mesh = tiny(family), init_device_mesh("cpu", (2,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    ddp = torch.compile(torch.nn.parallel.DistributedDataParallel(tiny(family)))
    cpu, layers = torch.device("cpu"), ModuleWrapPolicy([type(tiny(family).model.layers[0])])
    flat = FullyShardedDataParallel(tiny(family), auto_wrap_policy=layers, device_id=cpu)
    state = {"ddp": ddp, "fsdp": sharded, "flat": flat, "ema": AveragedModel(tiny(family))}
    with Client("run", store=store) as client:
        client.save(state, step=1).wait()
        assert all("non-persistent" in note for note in client.restore(state).notes)
    if dist.get_rank() == 0:
        with pytest.raises(UsageError, match=r"several models.*ddp, fsdp, flat, ema"):
            export("run", "out", store=store, format="hf")
        for item in state:
            export("run", item, store=store, format="hf", items=item)
    dist.barrier()
    dist.destroy_process_group()
    for item in state if os.environ["RANK"] == "0" else ():
        assert_as_stock(item, tiny(family))


def test_wrappers_and_shards_make_no_difference(store):
    call(publish_wrapped, 2, store)


def publish_from_deepspeed(rank, store):
    from support.engines import Zero
    from support.pretrained import TOKENS, contents, tiny

    for stage in (2, 3):
        job = Zero(0, stage, config={"bf16": {"enabled": True}}, net=tiny())
        job.model.backward(job.model(TOKENS, labels=TOKENS).loss)
        job.model.step()
        with Client(run := f"stage{stage}", store=store) as client:
            client.save(job.state, step=1)
        from deepspeed.utils import safe_get_full_fp32_param

        masters = {name: safe_get_full_fp32_param(each) for name, each in job.net.named_parameters()}
        assert any(not torch.equal(each, each.bfloat16().float()) for each in masters.values())
        for dtype in ("bfloat16", "float32") if rank == 0 else ():
            expected = {name: each.to(getattr(torch, dtype)) for name, each in masters.items()}
            export(run, "out", store=store, format="hf", dtype=dtype, force=True)
            export(run, "out.pt", store=store, items="model", dtype=dtype, force=True)
            for found in ({name: each for (_, name), each in contents("out")[0].items()}, torch.load("out.pt")):
                torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


@pytest.mark.engines
def test_a_wider_dtype_takes_deepspeeds_master_weights(store):
    run_ranks(publish_from_deepspeed, 2, store)


def publish_the_unpublishable(store):
    from support.pretrained import tiny, tokenizer

    model, words = tiny(), tokenizer()
    words.save_pretrained = lambda folder: 1 / 0
    (sparse := tiny()).register_buffer("table", torch.eye(2).to_sparse())
    with Client("run", store=store) as client:
        for step, (state, reason) in enumerate(
            [
                ({"model": model, "tokenizer": words}, "ZeroDivisionError.*load_into"),
                ({"model": sparse}, "no form for table"),
                ({"model": model.state_dict()}, "no configuration"),
            ]
        ):
            client.save(state, step=step).wait()
            with pytest.raises(UsageError, match=reason):
                export("run", "out", store=store, format="hf")


def test_what_cannot_be_published_is_saved_all_the_same(store):
    _, said = call(publish_the_unpublishable, None, store)
    assert "will refuse tokenizer: ZeroDivisionError" in said and not os.path.exists("out")
