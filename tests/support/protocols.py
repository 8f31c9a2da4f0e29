"""fsspec's own local file system, under protocols that ckptd knows nothing of. `support.clouds` registers them."""

import os

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem


class Folder(LocalFileSystem):
    protocol = ("folder", "alias")

    def __init__(self, password=None, **options):
        if password != "open-sesame":
            raise PermissionError(f"{password} is the wrong password for https://host/?sig=signed&a=b")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def mv(self, old, new):
        """Older releases of fsspec copy and delete."""
        os.replace(old, new)


class NoRename(Folder):
    protocol = "norename"
    mv = AbstractFileSystem.mv
