"""For tests of import."""

import os

from ckptd_client.convert.files.detect import read_checkpoint
from ckptd_client.convert.files.inputs import Inputs


def read(path, *exclude):
    """What an import would save. It needs no daemon."""
    return read_checkpoint(Inputs(path, list(exclude)), str(path))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
