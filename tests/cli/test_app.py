"""What all commands have in common: errors, exit codes, help and what they import."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ckptd.cli.app import COMMANDS
from support.cli import ckptd, files_in
from support.samples import sample_copy, samples


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("show train@900", 3, "run 'train' has no step 900 (latest is 50); try: ckptd ls train"),
        ("ls nothing", 3, "no snapshot of a run 'nothing'"),
        ("verify nothing", 3, "no snapshot of a run 'nothing'"),
        ("verify train@nothing", 3, "no tag or id 'nothing'"),
        ("ls train -m los", 3, "there is loss, acc"),
        ("show train -p mdel", 3, "nothing at 'mdel'"),
        ("diff train @10 -p mdel", 3, "anything at 'mdel'"),
        ("ls ../train", 2, "not a run name"),
        ("ls \udc80\x1b[2J", 2, "not a run name"),
        ("ls --\x1b[2J", 2, "try: ckptd ls --help"),
        ("show", 2, "Missing argument"),
        ("lst", 2, "Did you mean 'ls'? Or try: ckptd --help"),
        ("--store x ls", 2, "--store goes after the command"),
        ("diff train 10", 3, "write @10"),
        ("ls s3://bucket/prefix", 2, "name the store with --store"),
        ("prune train --keep-last many", 2, "--keep-last"),
        ("status", 5, "no daemon"),
    ],
)
def test_an_error_is_one_line_with_its_exit_code(words, code, message):
    result = ckptd(*words.split(" "), store=samples(), code=code)
    assert message in result.err and result.err[:-1].isprintable() and not result.out


def test_no_command_is_a_misuse_that_gets_the_help():
    assert ckptd(code=2)[1:] == ("", ckptd("-h").out)


def test_a_suggested_command_names_the_store():
    for flag in (["--store", samples()], [f"--store={samples()}"]):
        suggested = ckptd("show", "train@900", *flag, code=3).err.partition("try: ckptd")[2]
        assert "loss" in ckptd(*shlex.split(suggested)).out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses_and_the_manual_has_every_option(command):
    text = ckptd(command, "--help").out
    example = shlex.split(re.search(r"Example:\n +ckptd (.*)", text)[1])
    assert example[0] == command and ckptd(command, "--help", *example[1:]).out == text
    manual = Path(__file__).parents[2].joinpath("docs/cli.md").read_text()
    assert [option for option in re.findall(r"--[a-z-]+", text) if option not in manual] == []


_ELSEWHERE = """
import json, mmap, os, sys
sys.modules.update(dict.fromkeys(["torch", "ckptd_client", "grpc"]))
del os.O_DIRECT, os.O_NOFOLLOW, mmap.MADV_HUGEPAGE
from ckptd.cli import main
assert main(["ls", "train"]) == 0 and not {"rich", "zarr", "s3fs", "numpy"} & set(sys.modules)
import ckptd
assert ckptd.open_zarr("wide")["w/last"][0].any()
sys.platform = "darwin"
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""


def test_only_import_and_export_need_torch_and_reading_needs_no_daemon_linux_or_writes(store, tmp_path, runtime_dir):
    before = files_in(sample_copy(store, "train", "wide"))
    other = ["--store", str(tmp_path / "other")]
    commands = [["show", "train"], ["diff", "wide@1", "@2"], ["verify"], ["cp", "train", "--all", "--to", other[1]]]
    commands += [[*words, *other] for words in (["tag", "train", "t"], ["untag", "train@t"], ["rm", "train@10", "-y"])]
    commands += [["prune", "train", "--keep-last", "1", *other], ["--help"]]
    environment = os.environ | {"CKPTD_STORE": store, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-c", _ELSEWHERE, json.dumps(commands)], env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert files_in(store) == before and not any(runtime_dir.iterdir())


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        command = [sys.executable, "-m", "ckptd", "ls", "train", "--store", samples()]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (done.returncode, done.stderr) == (1, b"")


def test_verify_and_average_begin_before_they_import_numpy_or_grpc():
    script = "import sys, ckptd.cli, ckptd.averaging, ckptd.tools.verify; print(*{'numpy', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []
