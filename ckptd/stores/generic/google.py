"""gcsfs's plain file system. Its default one also writes to zonal buckets, which show an object before it is whole."""

import logging

from gcsfs.core import GCSFileSystem as FileSystem

__all__ = ["FileSystem"]


def _is_news(record: logging.LogRecord) -> bool:
    """gcsfs logs a traceback for a range past the end, as is any range of an empty marker."""
    return not record.exc_info or getattr(record.exc_info[1], "code", None) != 416


logging.getLogger("gcsfs").addFilter(_is_news)
