"""For the Trainer's tests, which leave importing transformers to their jobs."""

import os

import pytest

import ckptd
from support.states import assert_same


def train(*args, **options):
    from support.trainer_jobs import train  # only in the jobs, which have transformers already

    return train(*args, **options)


def train_error(*args, **options):
    with pytest.raises(ckptd.CkptdError) as caught:
        train(*args, **options)
    return f"{caught.typename}: {caught.value}"


def folders():
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir("out"))


def assert_continues(resumed, straight, taken):
    assert_same(resumed, [each | {"taken": taken} for each in straight])
