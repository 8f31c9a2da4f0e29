"""Under each of Lightning's strategies, all ranks save live objects, and any strategy resumes from them."""

import shutil
from pathlib import Path

import pytest
import torch

import ckptd
import ckptd_client
from ckptd.export import export
from support.frameworks import call, frameworks, snapshots, steps  # noqa: F401
from support.states import assert_same

TORCH = ["DDP", "FSDP", "FSDP, flat parameters", "FSDP2", "tensor parallel"]
ZERO = ["ZeRO-1", "ZeRO-2", "ZeRO-3"]
slow = pytest.mark.engines


def fit(*args, **options):
    from support.lightning_strategies import fit

    return fit(*args, **options)


def run_of(name):
    return name.replace(", ", "-").replace(" ", "-")


def resume_exactly(name, store, options):
    straight = fit(name, None, noisy=True, **options | {"saving": ()})
    left = 6 if options.get("saving") == EVERY_STEP else 5
    resumed = fit(name, store, seed=9, resume="last", noisy=True, **options)
    assert resumed.losses == straight.losses[-left:]
    assert_same(resumed.weights, straight.weights)
    assert resumed.note[0] == 0


BETWEEN = {"accumulate_grad_batches": 2, "val_check_interval": 3, "limit_val_batches": 1}
EVERY_STEP = {"every_n_train_steps": 1}
AT_VALIDATION = {"saving": {"every_n_train_steps": None}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FSDP", {}),
        *[pytest.param(name, {}, marks=slow) for name in [*TORCH[2:], "ZeRO-1"]],
        pytest.param("ZeRO-2", {"accumulate_grad_batches": 2, "saving": EVERY_STEP}, marks=slow),
        pytest.param("ZeRO-3", {"precision": "bf16-mixed", "how": {"load_full_weights": True}}, marks=slow),
        pytest.param("FSDP2", BETWEEN | AT_VALIDATION, marks=slow),
        pytest.param("FSDP", {"gpu": True, "precision": "16-mixed"}, marks=pytest.mark.cuda),
        pytest.param("FSDP2", {"gpu": True}, marks=pytest.mark.cuda),
        pytest.param("ZeRO-3", {"gpu": True, "precision": "bf16-mixed"}, marks=[pytest.mark.cuda, slow]),
    ],
    ids=str,
)
def test_a_killed_fit_equals_one_that_never_stopped(store, name, options):
    if options.get("gpu") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert call(fit, 2, name, store, kill=3, noisy=True, **options)[0] == [None, None]
    _, said = call(resume_exactly, 2, name, store, options)
    assert "resumed run@" in said and "exact" not in said


def save_under_each(names, store):
    found = {}
    for name in names:
        model = fit(name, store, run_of(name), max_steps=5, saving={"save_last": False}, default_root_dir=run_of(name))
        found[name] = model.losses, model.weights
    return found


def resume_under_each(names, store, expected):
    for saved, (losses, weights) in expected.items():
        for name in names:
            path = f"{run_of(saved)}/epoch=0-step=3.ckpt"
            model = fit(name, store, "other", seed=9, resume=path, max_steps=5, saving={"save_top_k": 0})
            assert model.losses == pytest.approx(losses[3:], rel=1e-4), f"{saved} into {name}"
            torch.testing.assert_close(model.weights, weights, msg=f"{saved} into {name}", rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("sources", "targets"),
    [
        (["FSDP"], ["one device"]),
        pytest.param(TORCH + ZERO, ["DDP", "FSDP", "FSDP2", "ZeRO-3"], marks=slow),
    ],
    ids=["sample", "all"],
)
def test_a_fit_goes_on_under_another_strategy_and_world_size(store, sources, targets):
    alone = targets == ["one device"]
    expected = call(save_under_each, 2 if alone else 3, sources, store)[0][0]
    call(resume_under_each, None if alone else 2, targets, store, expected)


def save_wide(names, store):
    from torch.distributed.tensor.debug import CommDebugMode

    from support.lightning_strategies import Model, pl

    class Save(pl.Callback):
        def on_train_end(self, trainer, model):
            with CommDebugMode() as collectives:
                trainer.save_checkpoint(f"{trainer.default_root_dir}/wide.ckpt")
            counts.append(collectives.get_total_counts())
            deferred = trainer.strategy.checkpoint_io._checkpoints.opened._saver._schedule.deferred
            assert bool(deferred) == hasattr(torch._C, "_storage_Use_Count"), name

    counts = []
    for name in names:
        options = {"max_steps": 1, "more": [Save()], "saving": {"save_top_k": 0, "save_last": False}}
        fit(name, store, run_of(name), model=lambda: Model(width=24000), default_root_dir=run_of(name), **options)
    # Those of the position, the verdict and the barrier. Gathering would take some for each layer.
    assert max(counts) <= counts[0], counts


@pytest.mark.parametrize(
    "names",
    [["DDP"], *[pytest.param(["DDP", *each], marks=slow) for each in (["FSDP", "FSDP2"], ZERO[1:])]],
    ids="+".join,
)
def test_the_ranks_share_the_writing_and_defer_optimizer_state(store, names):
    call(save_wide, 2, names, store)
    for name in names:
        (snapshot,) = snapshots(store, run_of(name))
        folders = sorted(Path(store, snapshot.run, snapshot.id).glob("rank-*"))
        sizes = [sum(each.stat().st_size for each in folder.glob("*/c.*")) for folder in folders]
        state = ckptd_client.load(str(snapshot), store=store)
        moments = [each for entry in state["optimizer"]["state"].values() for each in entry.values()]
        needed = sum(each.nbytes for each in [*state["model"].values(), *moments])
        assert len(sizes) == 2 and max(sizes) < 0.7 * needed, name


def use_the_best(name, store):
    from ckptd_client.integrations.lightning import load_from_checkpoint
    from support.lightning_strategies import Model, trainer_for

    saving = {"every_n_train_steps": None, "monitor": "score", "mode": "max", "save_top_k": 2, "save_last": False}
    trainer = trainer_for(name, store, saving=saving, max_epochs=3, limit_val_batches=1)
    torch.manual_seed(0)
    trainer.fit(Model())
    best = trainer.checkpoint_callback
    assert best.best_model_path.endswith("epoch=0-step=4.ckpt")
    loaded = load_from_checkpoint(Model, best.best_model_path)
    assert loaded.net(torch.arange(5).view(1, 5)).item() == pytest.approx(best.best_model_score.item())
    if not name.startswith("ZeRO"):  # whose own state_dict is hollow
        assert loaded.note == (0, {key: tuple(each.shape) for key, each in loaded.state_dict().items()})
    (scores,) = trainer.validate(Model(), ckpt_path="best", verbose=False)
    assert scores["score"] == best.best_model_score.item()


def resume_in_stock_lightning(path):
    from support.lightning_strategies import Model

    assert Model.load_from_checkpoint(path).note[0] == 0
    resumed, straight = (fit("one device", None, max_epochs=1, **each) for each in ({"seed": 9, "resume": path}, {}))
    assert not resumed.losses
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict())
    torch.testing.assert_close(*(each.trainer.optimizers[0].state_dict()["state"] for each in (resumed, straight)))


@pytest.mark.parametrize("name", [pytest.param(each, marks=slow) for each in ("FSDP", "FSDP2", "ZeRO-3")])
def test_the_best_is_kept_loaded_and_exported(store, name):
    call(use_the_best, 2, name, store)
    assert steps(store) == [4, 8] and len(list(Path("run").iterdir())) == 2
    if not name.startswith("ZeRO"):  # which leaves frozen parameters out of its optimizer
        export("run@4", "left.ckpt", store=store)
        call(resume_in_stock_lightning, None, "left.ckpt")


def with_hooks(name, store):
    from support.lightning_strategies import Model

    class Lean(Model):
        def __init__(self):
            super().__init__()
            self.strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            for key in list(checkpoint["state_dict"]) if self.trainer.is_global_zero else ():
                if "blocks.1" in key:
                    del checkpoint["state_dict"][key]

    class Odd(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.gain"] = torch.ones(1)

    first = fit(name, store, model=Lean, max_steps=5)
    assert fit(name, store, model=Lean, max_steps=5, resume="last").losses == first.losses[3:]
    assert not [key for key in ckptd_client.load("run", store=store)["model"] if "blocks.1" in key]
    if name == "DDP":
        fit(name, store, "odd", model=Odd, max_steps=3)
        assert ckptd_client.load("odd", store=store)["model"]["net.gain"] == 1
    else:
        with pytest.raises(ckptd.UnsupportedError, match="on_save_checkpoint hook has replaced"):
            fit(name, store, "odd", model=Odd, max_steps=3)


@pytest.mark.parametrize("name", ["DDP", pytest.param("FSDP", marks=slow), pytest.param("FSDP2", marks=slow)])
def test_what_a_hook_does_to_the_weights_is_saved_or_refused(store, name):
    call(with_hooks, 2, name, store)


def compiled(store):
    from ckptd_client.integrations.lightning import load_from_checkpoint
    from support.lightning_strategies import Model

    class Compiled(Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.net.blocks[0] = torch.compile(self.net.blocks[0], disable=False, backend="eager")

    with torch.compiler.set_stance("force_eager"):
        first = fit("one device", store, model=Compiled, max_steps=5)
        assert fit("one device", store, model=Compiled, seed=9, max_steps=5, resume="last").losses == first.losses[3:]
    assert list(load_from_checkpoint(Compiled, "run/last.ckpt").state_dict()) == list(first.state_dict())
    return "net.blocks.0._orig_mod.up.bias" in first.state_dict()


def test_the_keys_of_a_compiled_layer_come_back(store):
    assert call(compiled, None, store)[0] == [True]


def split_optimizer(store):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    from support.lightning_strategies import Model

    class Split(Model):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)

    class Edited(Split):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint["state_dict"] = {key: each.clone() for key, each in checkpoint["state_dict"].items()}

    for run, kind in [("live", Split), ("edited", Edited)]:
        first = fit("DDP", store, run, model=kind, max_steps=6, saving={"every_n_train_steps": 4})
        resumed = fit("DDP", store, run, model=kind, seed=9, max_steps=6, resume="last")
        assert_same(resumed.weights, first.weights)


@slow
def test_an_optimizer_that_ddp_splits(store):
    call(split_optimizer, 2, store)


def move_over(name, how, store):
    from support.lightning_strategies import Model

    saving = {"save_last": True, "enable_version_counter": False}
    straight = fit(name, None, max_epochs=3, how=how)
    fit(name, None, max_epochs=1, how=how, saving=saving | {"every_n_train_steps": None})
    assert Path("run/last.ckpt").is_dir()
    resumed = fit(name, store, max_epochs=3, how=how, resume="last", saving=saving | {"every_n_train_steps": None})
    assert len(resumed.losses) == 8 and resumed.losses[-1] < straight.losses[3]

    class Careless(Model):
        def on_train_end(self):
            self.trainer.save_checkpoint("run")

    with pytest.raises(ckptd.UsageError, match="run is a folder"):
        fit(name, store, "careless", model=Careless, max_steps=1)


@slow
@pytest.mark.parametrize(("name", "how"), [("FSDP2", {}), ("ZeRO-2", {})])
def test_a_strategys_own_folders_resume_and_give_way_to_pointers(store, name, how):
    call(move_over, 2, name, how, store)
    assert {each.name: each.is_file() for each in Path("run").iterdir()} == {
        "epoch=2-step=12.ckpt": True,
        "last.ckpt": True,
    }


def same_job(names, store):
    seen = []
    for name, limit in zip(names, (3, 6, 8), strict=True):
        shutil.rmtree("checkpoints", ignore_errors=True)
        how = {"activation_checkpointing_policy": {torch.nn.LayerNorm}} if name == "FSDP" else {}
        seen += [len(fit(name, store, resume="last", max_steps=limit, how=how, saving={"dirpath": None}).losses)]
        torch.distributed.barrier()
    return seen


@slow
def test_a_job_knows_its_snapshots_under_any_strategy(store):
    assert call(same_job, 2, ["FSDP", "ZeRO-3", "DDP"], store)[0][0] == [3, 3, 2]
