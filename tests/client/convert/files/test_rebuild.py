"""A pickle's data comes back, and its code is never run."""

import random

import numpy as np
import pytest
import torch

from ckptd import UnsupportedError, UsageError
from ckptd_client import load
from ckptd_client.importing import import_checkpoint
from support.files import FORMS, MakesAFolder, read
from support.states import assert_same, make_model


@pytest.mark.parametrize("form", FORMS)
def test_generators_go_on_where_they_were(file, form):
    generators = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3), torch.Generator()]
    generators[2].random()
    python, legacy, modern, torchs = read(file(generators, **FORMS[form]))
    assert [python.random(), legacy.random(), modern.random()] == [each.random() for each in generators[:3]]
    assert torch.equal(torchs.get_state(), generators[3].get_state())


def test_an_exclusion_leaves_the_same_dict_whole_in_another_place(file):
    weights = {"body": 1, "head": 2}
    path = file({"last": weights, "best": weights})
    assert read(path, "last/head") == {"last": {"body": 1}, "best": weights}
    assert read(path, "best/head") == {"last": weights, "best": {"body": 1}}


def test_tied_weights_stay_tied(file, store):
    weight = torch.randn(300, 300)
    snapshot = import_checkpoint(
        file({"in.weight": weight, "out.weight": weight.detach()}), "run", store=store
    ).snapshot
    loaded = load("run", store=store)["model"]
    assert loaded["in.weight"] is loaded["out.weight"] and snapshot.bytes < 1.5 * weight.nbytes


@pytest.mark.parametrize("form", FORMS)
def test_code_is_named_and_never_run(file, tmp_path, form):
    path = file({"model": {"w": torch.ones(2)}, "hparams": {"hook": MakesAFolder(tmp_path / "ran")}}, **FORMS[form])
    with pytest.raises(UnsupportedError, match=r"posix\.mkdir at hparams/hook.*--exclude hparams/hook"):
        read(path)
    assert_same(read(path, "hparams/hook"), {"model": {"w": torch.ones(2)}, "hparams": {}})
    with pytest.raises(UnsupportedError, match=r"pickled torch\.nn\.modules\.container\.Sequential.*state_dict"):
        read(file(make_model(), **FORMS[form]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_what_a_snapshot_cannot_hold_is_named(file, store):
    cycle, doubled = [], [0]
    cycle.append(cycle)
    for _ in range(40):
        doubled = [doubled, doubled]
    cases = {
        "meta device": torch.ones(2, device="meta"),
        "array of objects": np.array([{}, []], dtype=object),
        "contains itself": cycle,
        "values that are not in tensors": doubled,
        "repeats": torch.ones(1).expand(10**6, 10**6),
    }
    for cause, value in cases.items():
        with pytest.raises(UnsupportedError, match=cause):
            read(file({"it": value}))
    with pytest.raises(UsageError, match="'typo' matches nothing"):
        import_checkpoint(file({"it": 1}), "run", store=store, exclude="typo")
    with pytest.raises(UsageError, match="holds nothing"):
        import_checkpoint(file({}), "run", store=store)
