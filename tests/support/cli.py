"""The `ckptd` command in this process, and snapshots for it to work on."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from ckptd.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def ckptd(*words, store=None, code=0, typed=""):
    """Run a command, which must exit with `code`. `typed` is its standard input."""
    out, err = io.StringIO(), io.StringIO()
    words = [*map(str, words), *(["--store", str(store)] if store else [])]
    stdin = io.StringIO(typed) if isinstance(typed, str) else typed
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch("sys.stdin", stdin):
        result = Result(main(words), out.getvalue(), err.getvalue())
    assert result.code == code, result
    return result


def on_terminal(*words, **environment):
    """All that a command writes to a terminal."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ckptd", *map(str, words)]
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        written = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:
            while piece := screen.read(65536):
                written += piece
    assert process.returncode == 0, written
    return written.decode()


def listed(run, store, field="step"):
    return [snapshot[field] for snapshot in ckptd("ls", run, "--json", store=store).json]


def folder_of(ref, store):
    (snapshot,) = ckptd("ls", ref if "@" in ref else f"{ref}@latest", "--json", store=store).json
    return Path(store, snapshot["run"], snapshot["id"])


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip(path, offset):
    """Change one bit, in a new file so that no hard link shares it."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.unlink()
    path.write_bytes(data)


def row(name, text):
    """The words of the one line that has `name` among them."""
    (found,) = (words for line in text.splitlines() if name in (words := line.replace("│", "").split()))
    return " ".join(found[found.index(name) + 1 :])
