"""For Lightning's tests, which leave importing it to their jobs."""

import os

import pytest

import ckptd
from support.states import assert_same

EVERY_3 = {"every_n_train_steps": 3}
BETWEEN = {"accumulate_grad_batches": 2, "val_check_interval": 3, "limit_val_batches": 1}


def fit(*args, **options):
    from support.lightning_jobs import fit  # only in the jobs, which have Lightning already

    return fit(*args, **options)


def fit_error(*args, **options):
    with pytest.raises(ckptd.CkptdError) as caught:
        fit(*args, **options)
    return f"{caught.typename}: {caught.value}"


def files():
    return sorted(os.listdir("files"))


def assert_continues(resumed, straight, batches):
    """Each rank has taken the last `batches` of the uninterrupted run, and ended where that did."""
    assert_same(resumed, [each | {"seen": each["seen"][-batches:]} for each in straight])
