"""`follow` and `report`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.cli import ckptd, listed
from support.memory import commit, new_launch
from support.steps import repository_of


@pytest.fixture
def launch(store):
    repository_of(store).store.prepare()
    commit(made := new_launch(repository_of(store), "läuft"), 1, 10)
    return made


def follow(store, *command, options=(), code=0):
    return ckptd("follow", "läuft", "--store", store, "--timeout", "0s", *options, "--", *command, code=code)


def test_a_command_gets_the_ref_as_one_argument_and_reports_to_the_same_store(store, launch, capfd):
    ref = f"läuft@{launch.id(1)}"
    assert follow(store).out == f"{ref}\n" and follow(store, options=["--json"]).json["step"] == 10
    show = "import json, os, sys; print(json.dumps([*sys.argv[1:], os.environ['CKPTD_REF'], os.environ['CKPTD_STEP']]))"
    follow(store, sys.executable, "-c", show, "$HOME; *", "--at={}", "{}")
    follow(store, sys.executable, "-c", show, "--json")
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == [
        ["$HOME; *", f"--at={ref}", ref, ref, "10"],
        ["--json", ref, ref, "10"],
    ]
    follow(store, sys.executable, "-m", "ckptd", "report", "{}", "top=1=-0.5", "seen=3", "loss=nan")
    assert listed("läuft", store, "metrics") == [{"top=1": -0.5, "seen": 3, "loss": "NaN"}]
    for wrong in "loss", "=1", "loss=low":
        assert "not a metric" in ckptd("report", ref, wrong, store=store, code=2).err
    ckptd("report", "läuft@11", "loss=1", store=store, code=3)


def test_a_failure_ends_it_unless_the_snapshot_was_deleted_or_it_is_to_keep_going(store, launch, tmp_path):
    assert "no program" in follow(store, "python eval.py", code=3).err
    commit(launch, 2, 20)
    first, second = (f"{store}/läuft/{launch.id(count)}/zarr.json" for count in (1, 2))

    def failures(script, *options, code=1):
        """The second commit comes back while the command is at work on the first."""
        os.rename(second, tmp_path / "second")
        script = f'[ $CKPTD_STEP = 20 ] && exit 0; mv "$1" "$2"; {script}'
        words = ["sh", "-c", script, "{}", tmp_path / "second", second, first]
        result = follow(store, *words, options=["--json", *options], code=code)
        return [json.loads(line)["step"] for line in result.out.splitlines()], result.err

    assert failures("exit 7") == ([10], f"ckptd: sh exited with 7 on läuft@{launch.id(1)}\n")
    assert failures("exit 7", "--keep-going")[0] == [10, 20]
    steps, said = failures('rm "$3"; exit 7', code=0)
    assert steps == [10, 20] and "going on to the next" in said


def test_sigterm_ends_the_command_and_the_lease(store, launch):
    words = ["follow", "läuft", "--store", store, "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen([sys.executable, "-m", "ckptd", *words], stdout=subprocess.PIPE) as follower:
        child = int(follower.stdout.readline())
        assert repository_of(store).claims("läuft").leases
        follower.terminate()
    assert follower.returncode == 128 + signal.SIGTERM and not repository_of(store).claims("läuft").leases
    assert not os.path.exists(f"/proc/{child}")
