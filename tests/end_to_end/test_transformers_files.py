"""Files that transformers really writes, and exports that it really loads."""

import pytest
import torch
import transformers

from ckptd.export import export
from ckptd_client import Client, load_into
from ckptd_client.importing import import_checkpoint
from support.states import assert_same


def make_gpt2(seed):
    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 40, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize("shard_bytes", [10**9, 2000])
def test_transformers_loads_an_export_and_its_own_files_import(store, tmp_path, shard_bytes):
    model = make_gpt2(0)
    with Client("run", store=store) as client:
        client.save({"model": model}, step=1)
    model.config.save_pretrained(tmp_path / "ours")
    export("run", tmp_path / "ours", store=store, max_shard_bytes=shard_bytes)
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded.state_dict(), model.state_dict())

    model.save_pretrained(tmp_path / "theirs", max_shard_size=shard_bytes)
    import_checkpoint(tmp_path / "theirs", "imported", store=store)
    load_into({"model": (other := make_gpt2(1))}, "imported", store=store)
    assert_same(other.state_dict(), model.state_dict())
