"""`ckptd.open_zarr`: every tensor by name, at its full shape."""

import pickle
import random

import numpy as np
import pytest
import torch
import zarr

import ckptd
from ckptd.stores.local import LocalStore
from ckptd_client import load
from support import cli
from support.samples import NARROW, odd_values, sample_copy, samples, sharded_tensor, wide_tensors


def arrays_in(group):
    return {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}


def test_a_model_and_its_optimizer_read_as_load_gives_them():
    group, state = ckptd.open_zarr("train@best", store=samples()), load("train@30", store=samples())
    assert isinstance(group, zarr.Group) and group.attrs["step"] == 30
    assert sorted(group) == ["model", "optimizer"]
    assert sorted(group["model"]) == sorted(state["model"])
    for index, (name, tensor) in enumerate(state["model"].items()):
        np.testing.assert_array_equal(group[f"model/{name}"][...], tensor.numpy(), strict=True)
        for key, value in state["optimizer"]["state"][index].items():
            np.testing.assert_array_equal(group[f"optimizer/state/model/{name}/{key}"][...], value.numpy())
    assert "model/nothing" not in group
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(group))["model/0.bias"][:], state["model"]["0.bias"])


@pytest.mark.parametrize("run", ["wide", "packed"])
def test_slices_are_right_and_read_only_the_chunks_that_they_need(run, monkeypatch):
    reads, read_into = [], LocalStore.read_into
    monkeypatch.setattr(LocalStore, "read_into", lambda *call: reads.append(call[1:3]) or read_into(*call))
    group, expected, pick = ckptd.open_zarr(f"{run}@1", store=samples()), wide_tensors(), random.Random(0)
    assert group["w/across"].shape == (3, 1_200_000) and not reads
    np.testing.assert_array_equal(group["w/across"][1, 5:9], expected["across"][1, 5:9])
    assert 1 <= len(reads) <= 2
    for name, tensor in expected.items():
        np.testing.assert_array_equal(group[f"w/{name}"][...], tensor.numpy(), strict=True)
        for _ in range(3):
            index = tuple(slice(*sorted(pick.sample(range(n + 1), 2)), pick.randint(1, 3)) for n in tensor.shape)
            np.testing.assert_array_equal(group[f"w/{name}"][index], tensor[index])
    assert len(reads) == len(set(reads)) == 6


def test_types_that_zarr_lacks_read_as_their_values_or_on_request_as_bits():
    odd = odd_values()
    group, raw = (ckptd.open_zarr("odd@1", store=samples(), bits=bits)["odd"] for bits in (False, True))
    for name in NARROW:
        tensor, array = odd["narrow"][name], group[f"narrow/{name}"]
        assert array.attrs["dtype"] == name
        np.testing.assert_array_equal(array[:], tensor.float().numpy(), strict=True)
        assert raw[f"narrow/{name}"][:].tobytes() == bytes(range(256))
    np.testing.assert_array_equal(group["halves"][:], [1.5 - 2j, 0.25 + 8j])
    for name in ("complex", "mask", "counter", "flags", "empty", "array"):
        np.testing.assert_array_equal(group[name][...], np.asarray(odd[name]), strict=True)


def test_every_tensor_has_a_name_of_its_own():
    group = ckptd.open_zarr("odd@1", store=samples())["odd"]
    found = {name: array[0] for name, array in arrays_in(group["names"]).items()}
    assert found == {"%2E%2E": 0, "%": 1, "a%5Cb": 2, "zarr%2Ejson": 3, "x": 4, "x~/y": 5}
    assert (group["keys/1"][()], group["keys/1~"][()]) == (1, 2)
    assert list(group["tied/0"][:]) == list(group["tied/1"][:]) == [0, 1, 2]
    assert group["array"].nchunks_initialized == 1


def test_shards_are_joined_and_ranks_that_differ_are_never_passed_off_as_one(caplog):
    group = ckptd.open_zarr("three@1", store=samples())
    np.testing.assert_array_equal(group["sharded"][...], sharded_tensor())
    np.testing.assert_array_equal(group["sharded"][2:5, 3:9], sharded_tensor()[2:5, 3:9])
    np.testing.assert_array_equal(group["mine/same"][:], torch.ones(3))
    with pytest.raises(ckptd.MismatchError, match=r"different values of mine/own.*rank=0"):
        group["mine/own"][:]
    ragged = {name: array.shape for name, array in arrays_in(group["mine/ragged"]).items()}
    assert ragged == {"rank-0": (1,), "rank-1": (2,), "rank-2": (3,)}
    assert not caplog.text
    assert list(group["model/1.running_mean"][:]) == [0] * 4
    assert "different values of model/1.running_mean, and this is rank 0's" in caplog.text

    own = ckptd.open_zarr("three@1", store=samples(), rank=2)
    assert (own["mine/own"][0], own["mine/ragged"].shape, own["model/1.running_mean"][0]) == (2, (3,), 2)
    np.testing.assert_array_equal(own["sharded"][...], sharded_tensor())
    with pytest.raises(ckptd.UsageError, match="no rank 3"):
        ckptd.open_zarr("three", store=samples(), rank=3)


def test_replicas_that_drifted_come_whole_from_one_rank(caplog):
    for rank, value in [(None, 0), (1, 3)]:
        assert (ckptd.open_zarr("drifted", store=samples(), rank=rank)["model/0.weight"][...] == value).all()
    assert "drifted apart" in caplog.text and caplog.text.count("this is rank 0's") == 1


def test_damage_is_an_error_and_never_a_fill_value(store):
    array = cli.folder_of("wide@1", sample_copy(store, "wide")) / "rank-00000/float32"
    cli.flip(array / "c.0", 5000)
    (array / "c.2").unlink()
    group = ckptd.open_zarr("wide@1", store=store)
    with pytest.raises(ckptd.DamageError, match=r"c\.0 does not match"):
        group["w/first"][0]
    with pytest.raises(ckptd.DamageError, match=r"c\.2 is missing"):
        group["w/last"][0]


def test_it_cannot_be_written_and_a_missing_snapshot_is_an_error():
    group = ckptd.open_zarr("train", store=samples())
    with pytest.raises(ValueError, match="cannot be changed"):
        group["model/0.bias"][0] = 1
    with pytest.raises(ckptd.NotFoundError, match="no step 7"):
        ckptd.open_zarr("train@7", store=samples())
