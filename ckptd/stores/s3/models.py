"""botocore's descriptions of S3, which each process must read before its first request."""

import contextlib
import functools
import gzip
import os
from typing import Any

import msgspec
from botocore.loaders import JSONFileLoader, Loader, create_loader


class _Files(JSONFileLoader):  # type: ignore[misc]
    def load_file(self, file_path: str) -> Any:
        """In a third of the time that botocore takes to make ordered dicts."""
        for ending, opener in (".json", open), (".json.gz", gzip.open):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), opener(file_path + ending, "rb") as file:
                return msgspec.json.decode(file.read())
        return None


class _Loader(Loader):  # type: ignore[misc]
    def list_available_services(self, type_name: str) -> list[str]:
        """botocore would look into the folders of its 400 services, only to see that it has this one."""
        return [name for path in self.search_paths if os.path.isdir(path) for name in os.listdir(path)]


@functools.cache
def loader(data_path: str | None) -> Loader:
    """One for the process, or each client would parse megabytes anew, and leave the heap larger."""
    return _Loader(create_loader(data_path).search_paths, _Files(), include_default_search_paths=False)
