"""Exports for Zarr."""

import safetensors
import safetensors.torch
import torch
import zarr

import ckptd
from ckptd.export import export
from support.exports import arrays_of, save
from support.states import assert_same


def test_names_stay_inside_the_export(store, tmp_path):
    names = [
        "../../../up",
        "/etc/root",
        "a",
        "a/b",
        "..",
        "",
        "zarr.json",
        "c.0",
        "x" * 300,
        "n\0l",
        "b\\s",
        "é\x1b[2J",
    ]
    weights = {name: torch.full((2,), float(number)) for number, name in enumerate([*names, "__metadata__"])}
    save(store, {"..": weights})
    folder = tmp_path / "deep" / "er" / "out"
    exported = export("run", folder / "run.zarr", store=store)
    assert all(note.isprintable() for note in exported.notes)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "deep"}
    assert all(path.is_relative_to(folder / "run.zarr") for path in (tmp_path / "deep").rglob("*") if path.is_file())
    arrays = arrays_of(zarr.open_group(folder / "run.zarr", mode="r"))
    assert sorted(array[0] for array in arrays.values()) == list(range(len(weights)))
    assert_same(arrays, arrays_of(ckptd.open_zarr("run", store=store)))

    export("run", folder / "run.safetensors", store=store)
    weights["__metadata__~"] = weights.pop("__metadata__")
    assert_same(safetensors.torch.load_file(folder / "run.safetensors"), weights)
