"""Importing what torch.save wrote."""

import argparse
import collections
import datetime
import decimal
import gzip
import io
import os
import pathlib
import pickle
import random
import uuid
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptd import CkptdError, DamageError, NotFoundError, UnsupportedError, UsageError
from ckptd_client import Client, load, load_into
from ckptd_client.importing import import_checkpoint
from support.files import MakesAFolder, read
from support.states import assert_same, assert_train_alike, frozen_copy, make_model, train, trained

FORMS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 5": {"pickle_protocol": 5},
    "legacy, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


@pytest.fixture
def file(tmp_path):
    def save(value, name="checkpoint.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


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


@pytest.mark.parametrize("form", FORMS)
def test_generators_go_on_where_they_were(file, form):
    generators = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3), torch.Generator()]
    generators[2].random()
    python, legacy, modern, torchs = read(file(generators, **FORMS[form]))
    assert [python.random(), legacy.random(), modern.random()] == [each.random() for each in generators[:3]]
    assert torch.equal(torchs.get_state(), generators[3].get_state())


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


def test_training_goes_on_from_a_hand_rolled_checkpoint(file, store, tmp_path):
    def make(seed):
        state = trained(seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [1, 3])}

    old, new = make(0), make(1)
    train(old["model"], old["optimizer"])
    old["scheduler"].step()
    saved = {f"{name}_state_dict": value.state_dict() for name, value in old.items()}
    saved["model_state_dict"] = nn.DataParallel(old["model"]).state_dict()
    seen = []
    path = file(saved | {"epoch": np.int64(4), "global_step": torch.tensor(1200), "loss": 0.5})
    imported = import_checkpoint(path, "run", store=store, progress=lambda *counts: seen.append(counts))
    assert (imported.snapshot.step, imported.snapshot.epoch) == (1200, 4)
    assert seen[0] == (0, path.stat().st_size) and seen[-1] == (path.stat().st_size,) * 2
    notes = "\n".join(imported.notes)
    for said in ("model_state_dict -> model", "module.0.weight -> 0.weight", "by position", "--epoch 5"):
        assert said in notes

    streams = torch.get_rng_state()
    with Client("run", store=store) as client:
        resumed = client.restore(new)
    assert "no RNG streams" in "\n".join(resumed.notes) and "not restored" not in "\n".join(resumed.notes)
    assert resumed.metrics == {"loss": 0.5}
    assert torch.equal(torch.get_rng_state(), streams)
    assert_train_alike(new, old)


class Net(nn.Module):
    def __init__(self, order=("module", "attn_module")):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))


def test_only_wrapper_names_are_dropped(file, store):
    net = Net()
    bare = net.state_dict()

    def renamed(change):
        return {change(name): tensor for name, tensor in bare.items()}

    saved = {
        "plain": bare,
        "parallel": nn.DataParallel(net).state_dict(),
        "compiled": renamed(lambda name: f"_orig_mod.module.{name}"),
        "inner": renamed(lambda name: "module._orig_mod." + name.replace(".0.", ".0._checkpoint_wrapped_module.")),
        "average": AveragedModel(net).state_dict(),
        "average_of_parallel": AveragedModel(nn.DataParallel(net)).state_dict(),
    }
    import_checkpoint(file(saved), "run", store=store)
    loaded = load("run", store=store)
    for name, weights in loaded.items():
        assert_same(dict(weights), dict(saved["average"] if name.startswith("average") else bare), name)
    assert loaded["parallel"]._metadata == bare._metadata

    assert not [n for n in import_checkpoint(file(saved), "run", store=store, keep_names=True).notes if "->" in n]
    assert_same(load("run", store=store), saved)


def test_names_that_would_become_one_are_refused(file, store):
    one = torch.ones(1)
    for saved in ({"a._orig_mod.w": one, "a.w": one + 1}, {"model": {"w": one}, "model_state_dict": {"w": one + 1}}):
        with pytest.raises(UnsupportedError, match=r"would both be.*--keep-names"):
            import_checkpoint(file(saved), "run", store=store)
    assert not os.path.exists(store)


def test_items_steps_and_epochs_of_other_layouts(file, store):
    state = frozen_copy(trained(steps=3))
    weights = state["model"]
    cases = [
        (weights, {}, ["model"], 0, None),
        (weights, {"item": "ema", "step": 7, "epoch": 2}, ["ema"], 7, 2),
        (dict(weights, epoch=3), {}, ["model"], 0, 3),
        (dict(weights, epoch=3), {"keep_names": True}, ["model", "epoch"], 0, 3),
        (dict(weights, epoch=2.5), {}, ["model", "epoch"], 0, 2),
        (dict(weights, epoch=3, steps=900), {"step": 7, "epoch": 4}, ["model", "steps"], 7, 4),
        ({"step": 5, "loss": 0.5}, {}, ["step", "loss"], 5, None),
        (state["optimizer"], {}, ["optimizer"], 3, None),
        ({"state_dict": weights, "meta": {"iter": 9, "epoch": -1}}, {}, ["model", "meta"], 9, None),
        ({"state": state | {"iter_num": 8}}, {}, ["model", "optimizer"], 8, None),
        ({"val/acc": 0.1, 3: weights, "\x1b[2J": 1, "step": True}, {}, ["val_acc", "3", "\\x1b[2J", "step"], 0, None),
        ([weights, 5], {}, ["value"], 0, None),
    ]
    for number, (saved, options, items, step, epoch) in enumerate(cases):
        imported = import_checkpoint(file(saved), f"run{number}", store=store, **options)
        assert list(load(f"run{number}", store=store)) == items
        assert (imported.snapshot.step, imported.snapshot.epoch) == (step, epoch)
        assert all(note.isprintable() for note in imported.notes)


def test_moments_follow_the_parameter_names_in_a_file(file, store):
    def make(order):
        net = Net(order)
        return {"model": net, "optimizer": torch.optim.Adam(net.named_parameters())}

    old, new = make(("module", "attn_module")), make(("attn_module", "module"))
    for parameter in old["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    old["optimizer"].step()
    assert "by name" in "\n".join(import_checkpoint(file(frozen_copy(old)), "run", store=store).notes)
    load_into(new, "run", store=store)
    for name, parameter in old["model"].named_parameters():
        assert_same(new["optimizer"].state[new["model"].get_parameter(name)], old["optimizer"].state[parameter])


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


@pytest.mark.filterwarnings("ignore")
def test_other_files_are_told_apart(file, tmp_path):
    arrays, script = io.BytesIO(), io.BytesIO()
    np.savez(arrays, a=np.ones(2))
    cases = {
        "is empty": b"",
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
        "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
        "compressed": gzip.compress(file({"a": 1}).read_bytes()),
        "plain pickle": pickle.dumps({"a": 1}),
        "a.npy": arrays.getvalue(),
        "begins with zeros": bytes(4096),
        "no weight_map": b'{"architectures": ["GPT2"]}',
        "begins with b'Entry not found'": b"Entry not found",
    }
    if hasattr(torch.jit, "save"):  # torch 2.16 has dropped it
        torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), script)
        cases["TorchScript"] = script.getvalue()
    for cause, data in cases.items():
        (tmp_path / "model.pt").write_bytes(data)
        with pytest.raises(CkptdError, match=cause):
            read(tmp_path / "model.pt")
    with pytest.raises(NotFoundError, match="no file"):
        read(tmp_path / "absent.pt")
    with pytest.raises(UsageError, match=r"one at a time: checkpoint\.pt, model\.pt"):
        read(tmp_path)
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(UsageError, match="not a regular file"):
        read(tmp_path / "pipe.pt")
    with pytest.raises(UsageError, match="not a local path"):
        import_checkpoint("s3://bucket/model.pt", "run", store=tmp_path / "store")


def test_an_import_does_not_disturb_a_job(file, store):
    state = trained()
    path = file(frozen_copy(state) | {"step": 1000})
    with Client("run", store=store) as client:
        for step in (1, 2):  # the first time, the job has not saved yet
            with pytest.raises(UsageError, match=r"a job has used run 'run'.*--force"):
                import_checkpoint(path, "run", store=store)
            client.save(state, step=step).wait()
        assert client.restore(state).step == 2
    import_checkpoint(path, "run", store=store, force=True)
    assert load_into(state, "run", store=store).step == 1000


def test_a_run_takes_many_imports_in_order(file, store):
    path = file(make_model().state_dict())
    with pytest.raises(UsageError, match="not an item name"):  # a failed one is not taken for a job
        import_checkpoint(path, "run", store=store, item="a/b")
    for step in (200, 1000):
        import_checkpoint(path, "run", store=store, step=step)
    with pytest.raises(UsageError, match=r"step 300.*further along \(step 1000\)"):
        import_checkpoint(path, "run", store=store, step=300)
    assert load_into({"model": make_model()}, "run", store=store).step == 1000


def test_a_file_that_is_saved_again_meanwhile_leaves_no_snapshot(file, store):
    path = file(make_model(0).state_dict())
    os.utime(path, (0, 0))
    with pytest.raises(DamageError, match="changed while it was being imported"):
        import_checkpoint(
            path, "run", store=store, progress=lambda *_: path.stat().st_mtime or file(make_model(1).state_dict())
        )
    with pytest.raises(NotFoundError):
        load("run", store=store)
