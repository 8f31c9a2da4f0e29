"""For tests of import."""

import os

import pytest
import torch
from torch import nn

from ckptd_client.convert.files.detect import read_checkpoint
from ckptd_client.convert.files.inputs import Inputs


def read(path, *exclude):
    """What an import would save. It needs no daemon."""
    return read_checkpoint(Inputs(path, list(exclude)))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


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


class Net(nn.Module):
    def __init__(self, order=("module", "attn_module")):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
