"""Compression, which random data says nothing about. This row downloads a pretrained model."""

import pydoc_data.topics
from typing import Any

import torch
from torch.utils._pytree import tree_map

import ckptd_client
from benchmarks.measure import CPU, DURABLE, Settings, now, settle, timed
from benchmarks.ours import RUN, Daemon
from benchmarks.table import Table

_MODEL, _STEPS, _TOKENS = "distilbert/distilgpt2", 30, 128


def compression(settings: Settings) -> Table:
    """compress=True on pretrained weights, and on Adam's state after fine-tuning them"""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL).train()
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    text = " ".join(pydoc_data.topics.topics.values())[:30_000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(_MODEL)(text, verbose=False)["input_ids"])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for batch in tokens.split(_TOKENS)[: 1 if settings.quick else _STEPS]:
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    states = {
        "float32 weights": weights,
        "bfloat16 weights": {name: tensor.bfloat16() for name, tensor in weights.items()},
        "Adam state": optimizer.state_dict()["state"],
    }
    table = Table(f"{_MODEL}, and its AdamW state after {_STEPS} steps")
    for step in settings.steps:
        for name, state in states.items():
            for compress in False, True:
                for metric, value in _round_trip(settings, state, compress).items() if step > 1 else ():
                    table.add(name + ", compressed" * compress, metric, value)
    return table


def _round_trip(settings: Settings, state: Any, compress: bool) -> dict[str, float]:
    daemon = Daemon(str(settings.root / "store"), settings.root / "store")
    process = daemon.start()
    with ckptd_client.Client(RUN, store=daemon.store, keep_last=1, compress=compress) as client:
        client.save({"state": tree_map(torch.ones_like, state)}, step=0).wait()  # warms the slots
        settle()
        cpu, start = sum(process.cpu_times()[:2]), now()
        snapshot = (pending := client.save({"state": state}, step=1)).wait()
        figures = {DURABLE: now() - start, CPU: (sum(process.cpu_times()[:2]) - cpu) * 1000}
    assert not pending.reused_bytes, "the timed save shared shards with the one before"
    figures["load (ms)"] = timed(lambda: ckptd_client.load(str(snapshot), store=daemon.store))
    return {"stored (MB)": snapshot.bytes / 1e6, **figures}
