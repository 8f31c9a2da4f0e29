"""A tensor's attributes and its subclass are part of its value."""

import threading

import pytest
import safetensors.torch
import torch
from torch import nn

from ckptd.errors import MismatchError, UnsupportedError
from ckptd.export import export
from ckptd.reading.catalog import Catalog
from ckptd.tools.diff import compare
from ckptd_client import load
from ckptd_client.importing import import_checkpoint
from support.states import assert_same


class Statistics:
    def __init__(self, seed):
        self.offset, self.block = torch.tensor(seed + 0.5), 32 << seed


class Codes(nn.Parameter):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("scale",)


def quantized(seed):
    layer = nn.Linear(2, 2)
    layer.weight = Codes(torch.full((2, 2), seed, dtype=torch.int8), requires_grad=False)
    layer.weight.scale, layer.weight.bits = torch.full((2,), seed + 0.25), 4 << seed
    layer.weight.statistics, layer.weight.module, layer.weight.hooks = Statistics(seed), layer, [print]
    layer.weight.statistics.weight = layer.weight
    layer.register_buffer("table", torch.full((2,), seed).as_subclass(Slotted))
    layer.table.scale = seed + 0.75
    return layer


def data_of(layer):
    weight, statistics = layer.weight, layer.weight.statistics
    return [weight.tolist(), weight.scale, weight.bits, statistics.offset, statistics.block, layer.table.scale]


def test_a_subclass_in_a_module_gets_its_attributes_back_in_place(runs):
    saved, live = quantized(0), quantized(1)
    weight, scale, statistics = live.weight, live.weight.scale, live.weight.statistics
    with runs.client() as client:
        client.save({"model": saved}, step=1)
        saved.weight.bits = 3
        client.save({"model": saved}, step=2)
        assert client.restore({"model": live}).notes == []
    assert_same(data_of(live), data_of(saved))
    assert live.weight is weight and weight.scale is scale and weight.statistics is statistics and weight.module is live


def test_an_attribute_may_appear_change_shape_or_become_none(runs):
    saved, live = quantized(0), quantized(1)
    saved.weight.scale, saved.weight.bits, saved.weight.zero = None, torch.ones(5), torch.ones(1)
    runs.carry({"model": saved}, {"model": live})
    assert_same([*data_of(live), live.weight.zero], [*data_of(saved), saved.weight.zero])


def test_attributes_that_cannot_be_saved_or_restored_are_named(runs):
    saved, live = quantized(0), quantized(1)
    assert "stay as they are: weight.scale, weight.bits" in runs.carry({"model": saved.state_dict()}, {"model": live})
    (live := quantized(1)).weight.statistics = None
    with pytest.raises(MismatchError, match=r"saved with a .*Statistics as its statistics, and has a NoneType"):
        runs.carry({"model": saved}, {"model": live})
    assert live.weight.bits == 8
    saved.weight.lock = threading.Lock()
    with pytest.raises(UnsupportedError, match=r"model/weight/attributes/lock"):
        runs.save({"model": saved})


def test_tensors_in_values_and_optimizer_state_keep_their_attributes_and_classes(runs):
    def build():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "values": None}

    saved, live = build(), build()
    plain, moment, parameter = torch.ones(2), torch.ones(2), nn.Parameter(torch.ones(2))
    saved["optimizer"].state[saved["model"].bias]["moment"] = moment
    saved["values"] = [plain, plain.detach(), parameter, quantized(0).table]
    with runs.client() as client:
        client.save(saved, step=1)
        plain.scale, plain.lock, parameter.tags, moment.scale = torch.tensor(2.0), threading.Lock(), {"a"}, 3
        client.save(saved, step=2)
        client.restore(live)
    assert vars(live["optimizer"].state[live["model"].bias]["moment"]) == {"scale": 3}
    for values in (live["values"], runs.load(client.run)["values"]):
        assert [type(each) for each in values] == [torch.Tensor, torch.Tensor, nn.Parameter, Slotted]
        assert_same([vars(each) for each in values[:3]], [{"scale": plain.scale}, {}, {"tags": {"a"}}])
        assert (values[3].scale, values[0].data_ptr()) == (0.75, values[1].data_ptr())


@pytest.mark.filterwarnings("ignore")
def test_an_import_and_an_export_carry_what_torch_load_does(store, tmp_path):
    dense, parameter = torch.randn(2, 6), nn.Parameter(torch.ones(2))
    dense.scale, parameter.bits, parameter.statistics = torch.ones(1), 4, Statistics(0)
    quantized = [torch.quantize_per_tensor(dense, 0.1, 3, kind) for kind in (torch.qint8, torch.quint4x2)]
    quantized += [torch.quantize_per_channel(dense.T, torch.tensor([0.1, 0.3]), torch.tensor([1, 2]), 1, torch.quint8)]
    nested, constants = torch.nested.nested_tensor([dense, dense[:1]]), [torch.strided, torch.per_tensor_affine]
    torch.save([dense, parameter, nested, constants, *quantized], tmp_path / "in.pt")
    assert "statistics is not plain data" in " ".join(import_checkpoint(tmp_path / "in.pt", "run", store=store).notes)
    export("run", tmp_path / "out.pt", store=store)
    for loaded in (load("run", store=store)["value"], torch.load(tmp_path / "out.pt", weights_only=True)["value"]):
        assert_same(
            [loaded[0].scale, vars(loaded[1]), tuple(loaded[2][i] for i in (0, 1))],
            [dense.scale, {"bits": 4}, nested.unbind()],
        )
        assert_same([loaded[3], [t.dequantize() for t in loaded[4:]]], [constants, [t.dequantize() for t in quantized]])


def test_a_pt_export_keeps_attributes_and_a_diff_sees_them(runs, tmp_path):
    first = runs.save({"model": (layer := quantized(0)), "table": layer.table})
    export(first, tmp_path / "model.pt", store=runs.store)
    loaded = torch.load(tmp_path / "model.pt", weights_only=True)
    assert_same(loaded["model"]["weight"].statistics, {"offset": torch.tensor(0.5), "block": 32})
    assert (type(loaded["table"]), loaded["table"].scale) == (torch.Tensor, 0.75)
    left_out = export(first, tmp_path / "model.safetensors", store=runs.store, items=["model"]).left_out
    assert sorted(safetensors.torch.load_file(tmp_path / "model.safetensors")) == ["bias", "table", "weight"]
    assert "model/weight/attributes" in " ".join(left_out)
    layer.weight.scale += 1
    second = runs.save({"model": layer, "table": layer.table})
    changes = compare(*(Catalog.open(run, runs.store) for run in (first, second))).changes
    assert [change.name for change in changes] == ["model/weight/attributes/scale"]
