"""The system calls by which the directory store changes a disk: made to fail, recorded, and replayed to a power cut.

After a power cut, a file is sure to hold only what it held at its last fsync, and a folder only the entries that it
had at its own. Any other change may or may not have survived.
"""

import contextlib
import fcntl
import json
import os
import pickle
from pathlib import Path

from ckptd.daemon.server import Settings, serve
from ckptd.ipc.addresses import Address
from ckptd.stores import files, local
from support.jobs import Job, eventually


class Disk:
    """Stands in for `os` in the directory store. Its folder is shared by the daemon and the test."""

    def __init__(self, folder):
        folder.mkdir()
        self._journal, self._fault, self._struck = folder / "journal", folder / "fault", folder / "struck"
        self._journal.touch()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("mkdir", "unlink", "rmdir", "link", "replace"):
            return lambda *paths: self._call(name, paths, paths)
        return getattr(os, name)

    def open(self, path, flags, *mode):
        return self._call("open", (path, flags, *mode), (path,)) if flags & os.O_CREAT else os.open(path, flags)

    def write(self, descriptor, data):
        return self._call("write", (descriptor, data), (os.readlink(f"/proc/self/fd/{descriptor}"), bytes(data)))

    def fsync(self, descriptor):
        return self._call("fsync", (descriptor,), (os.readlink(f"/proc/self/fd/{descriptor}"),))

    @contextlib.contextmanager
    def failing(self, error, calls=None, *, at=None):
        """Make those `calls` fail, or only the call numbered `at` from now. Yields a function: has one failed?"""
        self._struck.unlink(missing_ok=True)
        self._fault.with_suffix(".new").write_text(json.dumps([error, calls, at, os.urandom(4).hex()]))
        self._fault.with_suffix(".new").replace(self._fault)
        try:
            yield self._struck.exists
        finally:
            self._fault.unlink()

    def note(self, *entry):
        with self._journal.open("ab", buffering=0) as journal:
            journal.write(pickle.dumps(entry))

    def journal(self):
        with self._journal.open("rb") as journal:
            while journal.peek():
                yield pickle.load(journal)

    @contextlib.contextmanager
    def daemon(self, store, name="disk"):
        """A daemon for `store` that writes through this disk. Yields its address."""
        path = Path(os.environ["CKPTD_RUNTIME_DIR"], f"{name}.sock")
        with Job(_serve, None, self, store, str(path)) as job:
            eventually(lambda: Path(f"{path}.ready").exists() or not job.processes[0].is_alive())
            assert job.processes[0].is_alive(), job.output()
            yield f"unix:{path}"

    def _call(self, name, arguments, recorded):
        with self._journal.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # so that the calls of several daemons are recorded in their order
            with contextlib.suppress(FileNotFoundError):
                error, calls, at, fault = json.loads(self._fault.read_text())
                number = _counts[fault] = _counts.get(fault, -1) + 1
                if (calls is None or name in calls) and at in (None, number):
                    self._struck.touch()
                    raise OSError(error, os.strerror(error))
            result = getattr(os, name)(*arguments)
            self.note(name, *recorded)
            return result


_counts = {}


def _serve(_, disk, store, path):
    local.os = files.os = disk
    serve(Settings(store, Address(path), 64 << 20), Path(f"{path}.ready").touch)


class _Node:
    def __init__(self, empty):
        self.now, self.synced = empty(), empty()


class Replay:
    """What a folder, empty at first, holds as a journal is applied to it."""

    def __init__(self, root):
        self._root, self._top = root, _Node(dict)

    def apply(self, call, path, more=None):
        if call == "fsync":
            node = self._find(path)
            node.synced = node.now.copy()
        elif call == "write":
            self._find(path).now += more
        elif call in ("mkdir", "open"):
            self._enter(path, _Node(dict if call == "mkdir" else bytearray))
        if call in ("link", "replace"):
            self._enter(more, self._find(path))
        if call in ("unlink", "rmdir", "replace"):
            del self._find(os.path.dirname(path)).now[os.path.basename(path)]

    def image(self, survives):
        """The files after a power cut. `survives(key, what)` decides each unsynced 'entry', and each file's 'data'."""

        def contents(node, key):
            if isinstance(node.now, bytearray):
                yield key, bytes(node.now if node.now == node.synced or survives(key, "data") else node.synced)
                return
            for name in sorted(node.now.keys() | node.synced.keys()):
                below, now, synced = f"{key}/{name}".lstrip("/"), node.now.get(name), node.synced.get(name)
                if child := (now if now is synced or survives(below, "entry") else synced):
                    yield from contents(child, below)

        return dict(contents(self._top, ""))

    def _enter(self, path, node):
        self._find(os.path.dirname(path)).now[os.path.basename(path)] = node

    def _find(self, path):
        node = self._top
        for name in Path(path).relative_to(self._root).parts:
            node = node.now[name]
        return node
