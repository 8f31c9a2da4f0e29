"""An average is the mean of the weights, whatever their layouts, and otherwise the newest input."""

import functools
import subprocess
import sys
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils import _pytree as pytree

import ckptd
from ckptd import MismatchError, NotFoundError, UsageError
from ckptd.format.pretrained import Pretrained, Weight
from ckptd.reading import batches
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository, removal
from ckptd.repository.retention import Policy
from ckptd.stores import open_store
from ckptd.system import memory
from ckptd.tools.average.matching import weight_items
from ckptd_client import Client, PerRank, load, load_into
from ckptd_client.save.plan import Plan
from support.cli import ckptd as command
from support.cli import flip, folder_of
from support.described import save_described
from support.jobs import run_ranks
from support.states import assert_same
from support.subclasses import Scaled, taken_apart


def model_at(step, width=9):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, width), nn.BatchNorm1d(width), nn.Linear(width, 7))
    model[2].weight = model[0].weight
    model.register_buffer("constant", torch.cat([torch.randn(50), torch.tensor([-torch.inf, -0.0, 3e38])]))
    torch.manual_seed(step)
    for tensor in *model.parameters(), model[1].running_mean:
        tensor.data.normal_()
    model[1].num_batches_tracked.fill_(step)
    return model


def mean(states, weights):
    def of(name, newest):
        if not (newest.is_floating_point() or newest.is_complex()):
            return newest
        wide = torch.complex128 if newest.is_complex() else torch.float64
        return (sum(w * each[name].to(wide) for each, w in zip(states, weights, strict=True)) / sum(weights)).to(
            newest.dtype
        )

    return {name: of(name, tensor) for name, tensor in states[-1].items()}


def save(runs, run, *states):
    with runs.client(run) as client:
        return [client.save(state, step=step).wait() for step, state in enumerate(states, 1)]


def _sharded_and_replicated(rank, runs):
    with runs.client("layouts") as client:
        model = fully_shard(model_at(1))
        client.save({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, step=1)
        client.save({"model": nn.parallel.DistributedDataParallel(model_at(2))}, step=2)

    with runs.client("per-rank") as client:
        for step in 1, 2:
            own = {"loss": PerRank({"sum": torch.tensor(rank / 2)}, "mean"), "rng": {"cpu": torch.get_rng_state()}}
            client.save({"model": model, "seen": {"counts": torch.ones(3) * rank}} | own, step=step)


def test_snapshots_of_any_layout_give_their_mean_with_its_ties_and_sources(runs):
    run_ranks(_sharded_and_replicated, 2, runs)
    with pytest.raises(MismatchError, match=r"different values of seen/counts, so that has no one mean.*--item"):
        ckptd.average("per-rank", last=2, store=runs.store)
    assert weight_items(Catalog.open("per-rank", runs.store)) == ["model", "seen"]
    with runs.client("layouts", compress=True) as client:
        client.save(
            {"model": (model := model_at(3)), "optimizer": torch.optim.Adam(model.parameters())}, step=3, epoch=1
        )
    script = "import sys; sys.modules['torch'] = None; from ckptd.cli import main; sys.exit(main())"
    words = ["average", "layouts@3", "layouts@1", "layouts@2", "--weights", "4,1,3", "--store", runs.store]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    command("verify", "layouts-average", store=runs.store)
    (result,), found = ckptd.snapshots("layouts-average", store=runs.store), runs.load("layouts-average")
    assert (result.step, result.epoch, list(found)) == (3, 1, ["model", "averaged_from"])
    assert found["averaged_from"] == [
        {"ref": str(each), "step": each.step, "weight": weight / 8}
        for each, weight in zip(ckptd.snapshots("layouts", store=runs.store), (1, 3, 4), strict=True)
    ]
    assert found["model"]["0.weight"].data_ptr() == found["model"]["2.weight"].data_ptr()
    load_into({"model": (live := model_at(0))}, result, store=runs.store)
    expected = mean([model_at(step).state_dict() for step in (1, 2, 3)], (1, 3, 4))
    assert_same(dict(live.state_dict()), expected | {"constant": model.constant})


def test_every_dtype_is_summed_widely_and_rounded_once_across_shards_and_batches(store, serve, monkeypatch):
    def state(seed):
        torch.manual_seed(seed)
        dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64
        tensors = {f"{kind}{i}": torch.randn(131, 7 + 500 * i).to(kind) for kind in dtypes for i in range(3)}
        odd = {"one": torch.randn(()), "none": torch.ones(0, 3), "turned": torch.randn(5, 9).T}
        return tensors | odd | {"large": torch.full((3,), 60000.0).half(), "ids": torch.arange(40000) + seed}

    daemon = serve(store, "--budget", "2m")
    monkeypatch.setattr(batches, "BYTES", 100000)
    with Client("run", store=store) as client:
        for step in range(3):
            client.save({"ema": state(step), "note": "text"}, step=step)
    found = load(ckptd.average("run", last=3, store=store), store=store)
    assert "note" not in found and daemon.status().commits == 4
    for name, expected in mean([state(step) for step in range(3)], (1, 1, 1)).items():
        error = 1e-15 * (expected.dtype == torch.float64)
        torch.testing.assert_close(found["ema"][name], expected, rtol=0, atol=error)


def test_it_takes_a_few_slots_however_large_the_budget_and_leases_its_inputs(store, serve):
    with Client("run", address=(daemon := serve(store)).address) as client:
        for step in range(2):
            client.save({"model": {"w": torch.full((15 << 20,), float(step))}}, step=step)
    daemon.kill()
    daemon = serve(store)

    def prune(_):
        seen.append(daemon.status().slot_bytes)
        if seen[1:] == []:
            removal.prune(Repository(open_store(store)), "run", Policy(keep_last=1))

    seen = []
    result = ckptd.average("run", last=2, store=store, progress=prune)
    assert len(seen) > 6 and max(seen) <= 6 * ((8 << 20) + 4096)
    assert (load(result, store=store)["model"]["w"] == 0.5).all()


def test_more_inputs_take_no_more_memory(runs, monkeypatch):
    save(runs, "many", *({"model": {"w": torch.full((9,), float(step))}} for step in range(8)))
    monkeypatch.setattr(memory, "aligned_buffer", made := mock.Mock(wraps=memory.aligned_buffer))
    ckptd.average("many", last=8, store=runs.store)
    assert made.call_count == 2  # for the sums, and for a chunk


def test_last_means_those_that_led_up_to_it(runs):
    def at(step):
        return {"model": {"w": torch.tensor([float(step)])}}

    save(runs, "line", at(100))
    save(runs, "line", at(1), at(2), at(300))
    with runs.client("line") as client:
        client.restore({"model": {}}, 2)
        client.save(at(6), step=4)
    assert (
        "averaged 3 snapshots as mean@"
        in command("average", "line", "--last", 3, "--into", "mean", store=runs.store).out
    )
    assert runs.load("mean")["model"]["w"] == 3
    assert runs.load(ckptd.average("line@2", last=2, weights=[3, 1], store=runs.store))["model"]["w"] == 1.25
    with pytest.raises(NotFoundError, match="only 3 of 4"):
        ckptd.average("line", last=4, store=runs.store)


def test_it_begins_from_master_weights(runs, monkeypatch):
    def marked(plan, index, row):
        tensor = described(plan, index, row)
        tensor.master = "exact" if tensor.dtype == "bfloat16" else ""
        return tensor

    described = Plan._tensor
    monkeypatch.setattr(Plan, "_tensor", marked)
    masters = [torch.randn(500, generator=torch.manual_seed(seed)) for seed in (1, 2)]
    found = save(runs, "masters", *({"model": {"w": each.bfloat16()}, "exact": each} for each in masters))
    averaged = runs.load(ckptd.average(found, store=runs.store))["model"]["w"]
    assert torch.equal(averaged, (sum(masters) / 2).bfloat16())
    assert not torch.equal(averaged, (sum(each.bfloat16().float() for each in masters) / 2).bfloat16())


def test_the_components_of_a_sparse_tensor_are_not_averaged_however_deep_it_lies(runs):
    states = (
        {"nest": {"in": [torch.ones(3) * step, torch.eye(3).roll(step // 2, 0).to_sparse()]}} for step in range(3)
    )
    found = save(runs, "sparse", *states)
    dense, sparse = runs.load(ckptd.average(found[:2], items="nest", store=runs.store))["nest"]["in"]
    assert dense.tolist() == [0.5] * 3 and torch.equal(sparse.to_dense(), torch.eye(3))
    with pytest.raises(MismatchError, match="cannot be averaged"):
        ckptd.average(found, items="nest", store=runs.store)


def _packed(kind, seed):
    """A quantized layer as a library keeps it, with floats that are part of it."""
    torch.manual_seed(seed)
    codes, scale = torch.randint(2**30, (4, 4), dtype=torch.int32), torch.rand(4, 1)
    if kind == "subclass":
        return {"weight": Scaled(codes, scale)}
    if kind == "gptq":
        return {"qweight": codes, "scales": scale}
    codes[0, 0] = 0x7FC1FF81  # as bfloat16, two NaNs
    return {"weight": codes.view(torch.bfloat16), "weight.absmax": scale}


class Layer(nn.Module):
    def __init__(self, entries):
        super().__init__()
        self.entries = entries

    def state_dict(self, *_, **__):
        return OrderedDict(self.entries)


@pytest.mark.parametrize("kind", ["subclass", "gptq", "bitsandbytes"])
def test_quantized_layers_are_kept_bit_for_bit_if_they_are_frozen_and_refused_if_not(runs, kind):
    states = ({"model": Layer(_packed(kind, step // 2) | {"lora": torch.ones(2) * step})} for step in range(3))
    found = save(runs, kind, *states)
    with torch.serialization.safe_globals([Scaled]):
        averaged = runs.load(ckptd.average(found[:2], store=runs.store))["model"]
    assert averaged.pop("lora").tolist() == [0.5, 0.5]
    bits = functools.partial(pytree.tree_map_only, torch.Tensor, lambda each: each.view(torch.uint8))
    assert_same(bits(taken_apart(dict(averaged))), bits(taken_apart(_packed(kind, 0))))
    with pytest.raises(MismatchError, match="cannot be averaged"):
        ckptd.average(found, store=runs.store)


def test_a_model_inside_another_item_is_averaged_under_its_own_name(runs):
    def state(step):
        model = model_at(step)
        return {"job": {"model": model, "optimizer": torch.optim.Adam(model.parameters())}}

    found = save(runs, "inner", state(1), state(2))
    averaged = runs.load(ckptd.average(found, store=runs.store))
    assert list(averaged) == ["job.model", "averaged_from"]
    assert torch.equal(averaged["job.model"]["2.bias"], (model_at(1)[2].bias + model_at(2)[2].bias) / 2)
    with pytest.raises(UsageError, match=r"holds other items.*job\.model"):
        ckptd.average(found, items="job", store=runs.store)


def test_a_model_that_tells_of_a_schedule_free_optimizer_is_refused(store):
    refs = save_described(store, {"w": torch.ones(2)}, Pretrained("", optimizers=[""]), Pretrained(""))
    with pytest.raises(UsageError, match="schedule-free"):
        ckptd.average(refs, store=store)


def test_an_average_keeps_what_publishing_needs(store, tmp_path):
    document = Pretrained("", {"config.json": b"{}"}, {"model.safetensors": {"v": Weight((2,), "w")}})
    refs = save_described(store, {"w": torch.tensor([1.0, 2.0])}, document, document)
    command("export", ckptd.average(refs, store=store), tmp_path / "out", "--format", "hf", store=store)
    assert load_file(tmp_path / "out/model.safetensors")["v"].tolist() == [1, 2]


def untied():
    model = model_at(1)
    model[2].weight = nn.Parameter(model[0].weight.clone())
    return model


def with_codes(model, code):
    model.codes = nn.Parameter(torch.full((4,), code, dtype=torch.uint8), requires_grad=False)
    return model


def poisoned():
    (model := model_at(1))[2].bias.data[0] = torch.nan
    return model


UNFIT = {
    "shape": (lambda: with_codes(model_at(1, 8), 0), MismatchError, r"float32 \[7, 8\] in shape@"),
    "dtype": (lambda: with_codes(model_at(1).half(), 0), MismatchError, "is float16"),
    "names": (lambda: model_at(1), MismatchError, "only one of .* has model/codes"),
    "ties": (lambda: with_codes(untied(), 0), MismatchError, "2.weight is tied to model/0.weight"),
    "codes": (lambda: with_codes(model_at(1), 1), MismatchError, "cannot be averaged, and these differ: model/codes"),
    "nan": (lambda: with_codes(poisoned(), 0), UsageError, "unhealthy: NaN in model/2.bias"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_unfit_inputs_are_refused_before_anything_is_written(runs, case):
    make, error, text = UNFIT[case]
    found = save(runs, case, {"model": make()}, *({"model": with_codes(model_at(step), 0)} for step in (2, 3)))
    with pytest.raises(error, match=text):
        ckptd.average(found, into=f"no-{case}", store=runs.store)
    assert not Repository(open_store(runs.store)).launches(f"no-{case}")
    assert not runs.load(ckptd.average(found[1:], store=runs.store))["model"]["codes"].any()


def test_a_tie_that_only_an_older_input_has_is_refused_too(runs):
    with pytest.raises(MismatchError, match=r"2\.weight is tied to model/0\.weight"):
        ckptd.average(save(runs, "untied", {"model": model_at(2)}, {"model": untied()}), store=runs.store)


def test_misuse_and_damage_leave_no_snapshot(runs):
    model = model_at(1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "train_mode": True}])
    save(runs, "job", {"model": model}, {"model": model_at(2)}, {"model": model, "optimizer": optimizer})
    for words, text in [
        (["job@1"], "two or more"),
        (["job@3", "job"], "two or more different"),
        (["job@1", "job@2", "--last", 2], "one run"),
        (["job@1", "job@2", "--weights", "1"], "for each of the 2"),
        (["job@1", "job@2", "--weights", "1,nan"], "above 0"),
        (["job@1", "job@2", "--weights", "a,b"], "not a list"),
        (["job@1", "job@2", "--into", "job"], "a job has used"),
        (["job@2", "job@3"], "schedule-free"),
    ]:
        assert text in command("average", *words, store=runs.store, code=2).err
    flip(folder_of("job@1", runs.store) / "rank-00000/float32/c.0", 4100)
    assert "does not match its digest" in command("average", "job@1", "job@2", store=runs.store, code=4).err
    assert ckptd.snapshots("job-average", store=runs.store) == []
    assert (
        ckptd.average(["job@2", *save(runs, "other", {"model": model})], into="job-average", store=runs.store).step == 1
    )
