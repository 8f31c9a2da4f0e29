"""A checkpoint that the Trainer makes within a step."""

import pytest

import ckptd_client
from support.frameworks import call, frameworks, steps  # noqa: F401
from support.trainer_calls import assert_continues, train


@pytest.mark.parametrize("world_size", [None, 2])
def test_a_checkpoint_from_within_a_step_resumes_exactly(store, world_size):
    straight, _ = call(train, world_size, None)
    # Each stop follows a resume from the one before. The step after 4 is an epoch's first.
    for seed, stop in enumerate(
        [(1, "on_substep_end"), (4, "on_step_begin"), (5, "on_pre_optimizer_step"), (7, "on_substep_end")]
    ):
        call(train, world_size, store, resume=True, seed=seed, extra=stop, save_strategy="no")
    assert steps(store) == [1, 4, 6, 7]
    resumed, said = call(train, world_size, store, resume=True, seed=99)
    assert_continues(resumed, straight, 3)
    assert "not exact" not in said
    assert "accumulated" not in ckptd_client.load("run", store=store, rank=0)
    if world_size:
        (alone,), said = call(train, None, store, resume="out/checkpoint-7", save_strategy="no")
        assert alone["taken"] == 3 and "the step that was under way begins again" in said
