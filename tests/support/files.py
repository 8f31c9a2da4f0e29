"""For tests of import."""

import os

from ckptd_client.convert.files.origin import Origin
from ckptd_client.convert.files.sources import read_source


def read(path, *exclude):
    """What an import would save. It needs no daemon."""
    return read_source(Origin(path, list(exclude)), str(path))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
