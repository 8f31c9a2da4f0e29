"""Slurm's warning of the time limit."""

import os

import pytest
import torch

from support.frameworks import call, frameworks, steps  # noqa: F401
from support.lightning_calls import assert_continues, fit
from support.states import assert_same


@pytest.mark.parametrize(
    ("world_size", "warn", "left"), [(2, ("on_after_backward", 7), 5), (None, ("on_validation_batch_start", 3), 4)]
)
def test_slurms_signal_is_answered_at_the_end_of_the_batch(store, world_size, warn, left):
    options = {"net": {"plateau": True}, "limit_val_batches": 1, "accumulate_grad_batches": 2}
    straight, _ = call(fit, world_size, None, saving={"dirpath": "plain"}, **options)
    assert_same(call(fit, world_size, store, warn=warn, **options)[0], straight)
    assert os.path.exists("requeued") and not os.path.exists("hpc_ckpt_2.ckpt")
    resumed, said = call(fit, world_size, store, seed=99, resume="hpc", **options)
    assert_continues(resumed, straight, left)
    assert "not exact" not in said


def validate_uneven_streams(store):
    from support.lightning_jobs import CkptdCallback, Net, Slurm, make_trainer

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([(torch.ones(8),)] * (1 + 2 * trainer.global_rank))

    class Streaming(Net):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(Stream())

        def validation_step(self, batch, index):
            validated.append(index)

    validated = []
    options = {"max_epochs": 1, "limit_val_batches": 5, "num_sanity_val_steps": 0}
    trainer = make_trainer([CkptdCallback("run", store=store)], plugins=[Slurm()], **options)
    trainer.fit(Streaming())
    return validated


def test_under_slurm_the_ranks_may_validate_streams_of_unequal_length(store):
    assert call(validate_uneven_streams, 2, store)[0] == [[0], [0, 1, 2]]
    assert steps(store) == [4]
