"""Importing what torch.save wrote."""

import argparse
import collections
import datetime
import decimal
import pathlib
import random
import uuid
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from ckptd import CkptdError, DamageError
from ckptd_client import load
from ckptd_client.importing import import_checkpoint
from support.files import FORMS, read
from support.states import assert_same, frozen_copy, make_model, trained


def usual_values():
    base, empty = torch.arange(24.0).view(4, 6), torch.zeros(0, 3)
    with_attribute = torch.ones(2)
    with_attribute.label = "kept by torch.load"
    return {
        "views": [base, base.t(), base[1:3, ::2], base[0].expand(3, 6), torch.tensor(7), empty, with_attribute],
        "dtypes": [base.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool, torch.uint16, torch.int8)],
        "more dtypes": [base.to(torch.float8_e4m3fn), (base * 1j).conj(), (base * 1j).conj().imag],
        "sparse": [base.to_sparse(), base.to_sparse_csr()],
        "temperature": nn.Parameter(torch.tensor(0.07)),
        "torch": [torch.Size([2, 3]), torch.float16, torch.device("cuda", 3), torch.get_rng_state()],
        "numpy": [np.float64(0.91), np.int64(3), np.bool_(True), np.str_("é"), np.str_(""), np.dtype("float32")],
        "arrays": [np.arange(6, dtype=">i2"), np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.array(["a", "bc"])],
        "more arrays": [np.zeros((0, 2)), np.arange(3000.0), np.array(["2020-01-02"], "M8[D]"), np.array(1.5)],
        "rng": {"numpy": np.random.RandomState(1).get_state(), "python": random.Random(1).getstate()},
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data/é"), sizes=(1, 2), name="naïve"),
        "containers": [collections.Counter({30: 1}), collections.defaultdict(int, a=1), collections.deque([1], 5)],
        "python": [{1, 2}, frozenset({3}), b"", b"\xff\0", bytearray(b"a"), 1j, range(3), 2**70, float("nan"), None],
        "more python": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), decimal.Decimal("1.50"), uuid.UUID(int=5)],
    }


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_form_gives_what_torch_load_gives(file, store, monkeypatch):
    values = usual_values()
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        paths = [file(values, f"{number}.pt", **options) for number, options in enumerate(FORMS.values())]
    for path in paths:
        assert b"cuda:3" in path.read_bytes()
        import_checkpoint(path, "run", store=store)
        assert_same(load("run", store=store), values)


def test_an_archive_that_was_packed_again_or_has_no_checksums(file, tmp_path):
    weights = make_model().state_dict()
    with (
        zipfile.ZipFile(file(weights)) as old,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(read(tmp_path / "packed.pt"), weights)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        assert_same(read(file(weights)), weights)


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_a_file_cut_anywhere_says_so(file, form):
    path = file(frozen_copy(trained()), **FORMS[form])
    whole = path.read_bytes()
    for length in [*range(4, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(DamageError, match="cut short"):
            read(path)


def test_a_flipped_bit_is_found_or_harmless(file):
    state = frozen_copy(trained(width=4))
    path, chance = file(state), random.Random(0)
    whole, found = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.unlink()
        path.write_bytes(damaged)
        try:
            assert_same(read(path), state)
        except CkptdError:
            found += 1
    assert found > 60
