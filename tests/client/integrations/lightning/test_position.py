"""A resumed fit goes on from the very point where its checkpoint was made."""

import shutil
from pathlib import Path

import pytest

from support.frameworks import call, frameworks  # noqa: F401
from support.lightning_calls import BETWEEN, EVERY_3, assert_continues, files, fit

PLATEAU = {"net": {"plateau": True}, "limit_val_batches": 1}
RESUMES = {
    # The options, the batch before which the job is killed, and how many batches are left after the last checkpoint.
    "epoch end, DataLoader": ({"net": {"loader": "torch"}, "limit_val_batches": 1}, 6, 8),
    "epoch end": ({}, 6, 8),
    "mid-epoch, last is a link": ({"saving": EVERY_3 | {"save_last": "link"}}, 7, 6),
    "last batch of an epoch": ({"saving": {"every_n_train_steps": 4}}, 6, 8),
    "after validation, EMA": ({"ema": True, "limit_val_batches": 1, "val_check_interval": 2}, 7, 6),
    "after the last validation": ({"limit_val_batches": 1, "val_check_interval": 2}, 5, 8),
    "accumulating": ({"saving": EVERY_3, "accumulate_grad_batches": 2}, 7, 6),
    "first epoch, DataLoader with workers": ({"net": {"loader": "workers"}, "saving": EVERY_3}, 3, 9),
    "mid-epoch, DataLoader": ({"net": {"loader": "torch"}, "saving": EVERY_3, "max_steps": 11}, 7, 5),
    "mid-epoch, DataLoader with a generator": ({"net": {"loader": "seeded"}, "saving": EVERY_3}, 7, 6),
    "before validation": ({"saving": EVERY_3, "limit_val_batches": 1, "val_check_interval": 2}, 7, 6),
    "between accumulated batches": (BETWEEN, 7, 5),
    "accumulating by hand, across epochs": ({"manual": True}, 9, 4),
    "epoch end, plateau": (PLATEAU | {"max_steps": 12}, 9, 4),
    "last batch of an epoch, plateau": (PLATEAU | {"saving": {"every_n_train_steps": 4}}, 9, 4),
    "after the last validation, plateau": (PLATEAU | {"saving": {"save_on_train_epoch_end": False}}, 9, 4),
    "a layer has been unfrozen": ({"schedule": "thaw"}, 9, 4),
    "mid-epoch, accumulating by schedule": ({"schedule": "accumulation", "saving": {"every_n_train_steps": 5}}, 7, 6),
}


@pytest.mark.parametrize(
    ("world_size", "numbers"),
    [(None, range(len(RESUMES))), (2, (8, 11)), pytest.param(2, (0, 2, 4, 6, 14), marks=pytest.mark.engines)],
    ids=["alone", "DDP", "more of DDP"],
)
def test_resumed_fit_equals_plain_lightning(store, world_size, numbers):
    for number, (name, (options, kill, left)) in enumerate(RESUMES.items()):
        if number not in numbers:
            continue
        print(name)
        run = f"run{number}"
        straight, _ = call(fit, world_size, None, **options | {"saving": {"dirpath": "plain"}})
        assert not any(call(fit, world_size, store, run=run, kill=kill, **options)[0])
        resumed, said = call(fit, world_size, store, run=run, seed=99, resume="last", **options)
        assert_continues(resumed, straight, left)
        assert f"resumed {run}@" in said and "not exact" not in said
        assert all(Path("files", each).stat().st_size < 1000 for each in files())
        shutil.rmtree("files")


def test_a_fit_that_max_steps_stopped_goes_on_within_its_epoch(store):
    options = {"net": {"loader": "torch"}, "limit_val_batches": 1}
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"}, **options)
    call(fit, None, store, max_steps=6, **options)
    assert_continues(call(fit, None, store, seed=99, resume="last", **options)[0], straight, 6)
