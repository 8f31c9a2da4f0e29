"""Tensors from the parts of their pickles."""

import pytest
import torch

from ckptd import DamageError
from ckptd_client import load
from ckptd_client.importing import import_checkpoint
from support.files import FORMS, read
from support.states import assert_same

pytest_plugins = ["support.files"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_each_class_of_storage_gives_its_dtype(file, form):
    dense = torch.arange(12.0).view(3, 4)
    names = "bool uint8 int8 int16 int32 int64 half bfloat16 float double cfloat cdouble"
    plain = [dense.to(getattr(torch, name)) for name in names.split()]
    assert_same(read(file(plain, **FORMS[form])), plain)
    quantized = [torch.quantize_per_tensor(dense - 5, 0.5, 3, kind)[1:, ::2] for kind in (torch.qint8, torch.qint32)]
    quantized += [
        torch.quantize_per_tensor(dense, 1, 0, kind) for kind in (torch.quint8, torch.quint4x2, torch.quint2x4)
    ]
    for found, saved in zip(read(file(quantized, **FORMS[form])), quantized, strict=True):
        assert_same([found.dtype, found.dequantize()], [saved.dtype, saved.dequantize()])


def test_a_quantized_dtype_without_a_scale_is_damage(file):
    class Unscaled:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v3, (torch.UntypedStorage(4), 0, (4,), (1,), False, {}, torch.qint8)

    with pytest.raises(DamageError, match="qint8 without a scale"):
        read(file(Unscaled()))


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_a_storage_that_was_saved_by_itself_stays_a_storage(file, store, form):
    tensor, raw = torch.arange(6.0), torch.arange(5, dtype=torch.uint8)
    saved = {
        "raw": raw.untyped_storage(),
        "empty": torch.UntypedStorage(0),
        "typed": tensor.storage(),
        "of": tensor[2:],
    }
    import_checkpoint(file(saved, **FORMS[form]), "run", store=store, item="all")
    found = load("run", store=store)["all"]
    assert {name: type(each) for name, each in found.items()} == {name: type(each) for name, each in saved.items()}
    assert {name: each.tolist() for name, each in found.items()} == {
        name: each.tolist() for name, each in saved.items()
    }
    assert found["typed"].dtype == torch.float32
