"""fsspec's file system for HDFS, whose own `cat_file` fails at offset 0 or, in older releases, ignores the range."""

from fsspec import AbstractFileSystem
from fsspec.implementations.arrow import HadoopFileSystem


class FileSystem(HadoopFileSystem):  # type: ignore[misc]
    cat_file = AbstractFileSystem.cat_file
