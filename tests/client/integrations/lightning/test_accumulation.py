"""Accumulated gradients in a Lightning checkpoint."""

import torch

import ckptd_client
from support.frameworks import call, frameworks, snapshots  # noqa: F401
from support.lightning_calls import BETWEEN, fit


def with_little_room(*args, **options):
    from ckptd_client.integrations.lightning import accumulation

    accumulation.MOST_BYTES = 0
    return fit(*args, **options)


def test_only_unused_gradients_are_saved_and_large_ones_as_their_mean(store):
    straight, _ = call(fit, 2, None, saving={"dirpath": "plain"}, **BETWEEN)
    saving = {"save_top_k": -1, "save_last": "link"}
    call(with_little_room, 2, store, saving=saving, check_val_every_n_epoch=None, **BETWEEN)
    saved = [ckptd_client.load(str(each), store=store)["lightning"] for each in snapshots(store)]
    assert [len(each.get("ckptd_gradients", ())) for each in saved] == [1, 0, 1, 0]  # after batches 3, 6, 9 and 12
    call(with_little_room, 2, store, run="mean", kill=7, saving={"dirpath": "mean"}, **BETWEEN)
    resumed, said = call(fit, 2, store, run="mean", seed=99, resume="last", saving={"dirpath": "mean"}, **BETWEEN)
    torch.testing.assert_close(resumed[0]["model"], straight[0]["model"])
    assert "each rank gets the mean" in said
