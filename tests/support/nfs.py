"""A FUSE file system that caches as Linux's NFS client does by default, except that nothing ever expires.

Each mount is a node, and a plain folder is the server. A node trusts the names that it has found or missed in a folder,
and the attributes that it has seen, until it opens that folder or file. What another node has deleted is stale. A
folder cannot be synced. A mount may also lack calls, as that of a bucket lacks `rename` and `link`.
"""

import contextlib
import errno
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest


class Mount:
    def __init__(self, server, path, lacks):
        self.path, self._hang = path, Path(f"{path}.hang")
        path.mkdir()
        command = [sys.executable, __file__, server, path, *lacks]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not os.path.ismount(path):
            if self._process.poll() is not None:
                said = self._process.communicate()[1]
                assert re.search(r"fusermount|/dev/fuse|fuse: |find libfuse", said), said
                pytest.skip(f"FUSE cannot be mounted here: {said[-300:]}")
            time.sleep(0.02)

    @contextlib.contextmanager
    def hanging(self, pattern):
        """Hold up the calls whose 'OPERATION PATH' matches, as a server that is down does."""
        Path(f"{self._hang}.new").write_text(pattern)
        Path(f"{self._hang}.new").replace(self._hang)
        try:
            yield
        finally:
            self._hang.unlink()

    def close(self):
        subprocess.run(["fusermount3", "-uz", self.path], check=True)
        self._process.kill()
        self._process.communicate()


@pytest.fixture
def mount(tmp_path):
    """`mount()` gives another node's view of `tmp_path / "server"`."""
    mounts = []
    (tmp_path / "server").mkdir()

    def another(lacks=()):
        mounts.append(Mount(tmp_path / "server", tmp_path / f"node-{len(mounts)}", lacks))
        return mounts[-1]

    yield another
    for each in mounts:
        each.close()


def _error(number):
    return OSError(number, os.strerror(number))


class Node:
    use_ns = True

    def __init__(self, server, hang):
        self._server, self._hang = server, hang
        self._known = {}
        """By path: its attributes, or None if it was missed."""

    def getattr(self, path, fh=None):
        self._stall("getattr", path)
        if (status := self._known.get(path, False)) is False:
            status = self._ask(path)
        if status is None:
            raise _error(errno.ENOENT)
        fields = {name: getattr(status, name) for name in ("st_mode", "st_ino", "st_nlink", "st_size", "st_uid")}
        return fields | {"st_mtime": status.st_mtime_ns}

    def opendir(self, path):
        self._revalidate(path)
        names = os.listdir(self._server + path)
        for child, status in list(self._known.items()):
            if child != "/" and os.path.dirname(child) == path and (os.path.basename(child) in names) != bool(status):
                self._forget(child)
        return 0

    def readdir(self, path, fh):
        self._stall("readdir", path)
        return [(entry.name, {"st_ino": entry.inode()}, 0) for entry in os.scandir(self._server + path)]

    def open(self, path, flags):
        self._revalidate(path)
        return os.open(self._server + path, flags & ~os.O_DIRECT)

    def create(self, path, mode, flags=None):
        return self._change(lambda name: os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode), path)

    def read(self, path, size, offset, fh):
        self._stall("read", path)
        if not os.fstat(fh).st_nlink:
            raise _error(errno.ESTALE)
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self._forget(path)
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        os.close(fh)
        return 0

    def fsync(self, path, datasync, fh):
        return 0

    def fsyncdir(self, path, datasync, fh):
        raise _error(errno.EINVAL)

    def mkdir(self, path, mode):
        return self._change(os.mkdir, path)

    def rmdir(self, path):
        return self._change(os.rmdir, path)

    def unlink(self, path):
        return self._change(os.unlink, path)

    def rename(self, old, new):
        return self._change(os.rename, old, new)

    def link(self, new, old):
        return self._change(os.link, old, new)

    def _ask(self, path):
        try:
            status = os.lstat(self._server + path)
        except FileNotFoundError:
            status = None
        self._known[path] = status
        return status

    def _revalidate(self, path):
        self._stall("open", path)
        if not self._ask(path):
            self._forget(path)
            raise _error(errno.ESTALE)

    def _forget(self, path):
        for known in list(self._known):
            if known == path or known.startswith(f"{path}/"):
                self._known.pop(known, None)

    def _change(self, call, *paths):
        try:
            return call(*(self._server + path for path in paths)) or 0
        except FileNotFoundError:
            raise _error(errno.ESTALE) from None
        finally:
            for path in paths:
                self._forget(path)

    def _stall(self, operation, path):
        with contextlib.suppress(FileNotFoundError):
            while re.search(self._hang.read_text(), f"{operation} {path}"):
                time.sleep(0.02)


if __name__ == "__main__":
    import mfusepy

    server, path, *lacks = sys.argv[1:]
    for call in lacks:
        delattr(Node, call)
    options = {"attr_timeout": 0, "entry_timeout": 0, "negative_timeout": 0, "use_ino": True, "hard_remove": True}
    mfusepy.FUSE(Node(server, Path(f"{path}.hang")), path, foreground=True, **options)
