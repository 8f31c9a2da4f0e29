"""Setting up the shell to complete commands."""

import os
import subprocess
import sys
from pathlib import Path

from support.cli import ckptd


def test_a_new_bash_completes_and_its_start_up_file_only_gains_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    (tmp_path / ".bashrc").write_bytes(b"# \xff")
    for _ in range(2):
        ckptd("--install-completion")
    assert (tmp_path / ".bashrc").read_bytes() == b"# \xff\nsource ~/.bash_completions/ckptd.sh\n"
    assert (tmp_path / ".bash_completions/ckptd.sh").read_text() == ckptd("--show-completion").out
    (program := tmp_path / "ckptd").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ckptd "$@"\n')
    program.chmod(0o700)
    script = '. ~/.bashrc; COMP_WORDS=(ckptd st) COMP_CWORD=1; _ckptd_completion ckptd; echo "${COMPREPLY[@]}"'
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment) == b"status stop\n"


def test_other_shells(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for shell in "zsh", "fish":
        monkeypatch.setenv("SHELL", shell)
        path = ckptd("--install-completion").out.removeprefix("installed ").partition(";")[0]
        assert f"_CKPTD_COMPLETE={shell}_complete" in Path(path).read_text()
    monkeypatch.setenv("SHELL", "/bin/tcsh")
    assert "'tcsh'; set SHELL" in ckptd("--install-completion", code=2).err
