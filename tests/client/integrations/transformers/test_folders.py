"""The Trainer's folders: ordinary, half made, or naming a damaged snapshot."""

import os
import shutil
from pathlib import Path

from support.daemons import stop_daemons
from support.frameworks import call, damage, frameworks, snapshots, steps  # noqa: F401
from support.trainer_calls import assert_continues, folders, train, train_error


def test_damage_rollback_and_half_made_folder(store):
    world_size = 2
    straight, _ = call(train, world_size, store)
    stop_daemons(store)
    damage(store, snapshots(store)[-1])
    Path("out/checkpoint-12").mkdir()
    errors, _ = call(train_error, world_size, store, resume="out/checkpoint-10")
    assert all(error.startswith("DamageError") for error in errors)
    resumed, said = call(train, world_size, store, resume="out/checkpoint-12", seed=99)
    assert_continues(resumed, straight, 1)
    assert "passed over run@" in said
    assert steps(store) == [3, 6, 9, 10]

    # After a rollback the newest checkpoint has a lower step than others, and must be kept and found all the same.
    call(train, world_size, store, resume="out/checkpoint-3", save_total_limit=2, kill=(7, 6))
    assert_continues(call(train, world_size, store, resume=True, seed=99, save_strategy="no")[0], straight, 4)


def test_moving_from_ordinary_checkpoints(store):
    straight, _ = call(train, None, None, output_dir="out")
    os.remove("out/checkpoint-10/trainer_state.json")  # as a kill in mid-save leaves it
    assert_continues(call(train, None, store, resume=True, seed=99, save_strategy="no")[0], straight, 1)
    shutil.rmtree("out/checkpoint-10")
    resumed, _ = call(train, None, store, resume="out/checkpoint-6", seed=99, save_total_limit=2)
    assert_continues(resumed, straight, 4)
    assert folders() == steps(store) == [9, 10]
    assert sorted(os.listdir("out/checkpoint-9")) == ["ckptd.json", "config.json", "trainer_state.json"]

    (error,), _ = call(train_error, None, "empty", resume=True)
    assert "nothing is left to resume from" in error
    call(train, None, store, max_steps=2, save_only_model=True, save_total_limit=1)
    assert (folders(), steps(store)) == ([2], [9, 10, 2])
    (resumed,), said = call(train, None, store, resume=True, max_steps=3)
    assert resumed["taken"] == 1 and "the optimizer starts afresh" in said
