"""`ls`, `show` and `diff`, and what all commands have in common."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import typer

from ckptd.cli import main
from ckptd.cli.app import COMMANDS
from ckptd.cli.listing import sparkline
from ckptd.tools import diff
from ckptd_client import load
from support.cli import ckptd, files_in, flip, folder_of, listed, on_terminal
from support.samples import HOSTILE, LOSSES, sample_copy, samples


def changes(*words):
    found = ckptd("diff", *words, "--json", store=samples()).json["changes"]
    return {(one["name"], *one["ranks"]) if one["ranks"] else one["name"]: one for one in found}


def row(name, text):
    """The words of the one line that has `name` among them."""
    (found,) = (words for line in text.splitlines() if name in (words := line.replace("│", "").split()))
    return " ".join(found[found.index(name) + 1 :])


def test_ls_lists_runs_and_snapshots():
    runs = {one["run"]: one for one in ckptd("ls", "--json", store=samples()).json}
    snapshots = ckptd("ls", "train", "--json", store=samples()).json
    assert [(s["step"], s["epoch"], s["metrics"]["loss"]) for s in snapshots] == [
        (step, step // 20, loss) for step, loss in LOSSES.items()
    ]
    assert snapshots[3]["metrics"]["acc"] == 0.5 and datetime.fromisoformat(snapshots[0]["created"]).tzinfo
    assert runs["train"] == {
        "run": "train",
        "snapshots": 5,
        "bytes": sum(s["bytes"] for s in snapshots),
        "latest": snapshots[-1],
    }
    assert row("train", ckptd("ls", store=samples()).out).startswith("5 ")
    text = ckptd("ls", "train", store=samples()).out
    assert row("ID", text) == "STEP EPOCH AGE SIZE loss acc HEALTH TAGS"
    assert row(snapshots[2]["id"], text).endswith("KiB 1 ok best")
    assert "loss  4 █▆▁▃▅ 2.5" in text
    assert "loss" not in ckptd("ls", "train", "-m", "acc", store=samples()).out
    assert listed("frozen", samples(), "healthy") == [True] * 4 + [False]
    assert listed("odd@1", samples(), "metrics") == [{"[red]x": "Infinity", "y": "NaN"}]


def test_a_sparkline_takes_any_numbers():
    assert sparkline([1, math.nan, 1, -math.inf]) == "▁!▁!"
    assert sparkline([-1.7e308, 1.7e308]) == "▁█"
    assert sparkline(range(10_000)) == "".join(sorted(sparkline(range(10_000))))
    assert len(sparkline(range(10_000))) == 48


def test_ls_reports_what_it_cannot_list(store):
    first, last = (
        folder_of(f"train@{step}", sample_copy(store, "train") if step == 10 else store) for step in (10, 50)
    )
    (last / "zarr.json").unlink()
    assert last.name in ckptd("ls", "train", store=store).err
    flip(first / "zarr.json", 150)
    result = ckptd("ls", "train", "--json", store=store, code=4)
    assert [one["step"] for one in result.json] == [20, 30, 40]
    assert f"{first}/zarr.json does not match its digest; try: ckptd verify train" in result.err


def test_show_gives_items_tensors_and_values():
    text = ckptd("show", "train@40", store=samples()).out
    assert row("metrics", text) == "loss 2, acc 0.5" and row("topology", text) == "1 rank, cpu"
    assert row("model", text).startswith("Sequential, 6 tensors")
    assert row("3.weight", text) == "float32 [16, 16] 1.0 KiB"
    assert row("betas", text) == "(0.9, 0.999)" and row("batch", text) == "8"
    odd = ckptd("show", "odd@1", store=samples()).out
    assert "tied to odd/tied/0" in odd and row("1~", odd) == "int64 [] = 2 8 B"
    assert row("one", odd) == "1" and row("sparse", odd) == "sparse_coo [3, 3]"
    found = ckptd("show", "train", "-p", "model/0.*", "-p", "config", "--json", store=samples()).json
    assert [item["kind"] for item in found["items"]] == ["module", "optimizer", "value"]
    assert [entry["name"] for entry in found["entries"]] == ["model/0.weight", "model/0.bias", "config", "config/batch"]
    assert found["entries"][0].items() >= {"dtype": "float32", "shape": [16, 8], "bytes": 512}.items()
    assert found["entries"][3]["value"] == 8


def test_show_tells_the_ranks_apart():
    text = ckptd("show", "three", store=samples()).out
    assert row("topology", text) == "3 ranks, cpu"
    assert row("0.weight", text) == "float32 [4, 4] 64 B"
    assert row("sharded", text) == "float32 [7, 10] 280 B"
    assert row("own", text).endswith("3 separate copies")
    assert re.search(r"seed +0 +rank 0\n +1 +rank 1\n +2 +rank 2\n", text)
    found = ckptd("show", "three", "-p", "mine/ragged", "--json", store=samples()).json["entries"]
    assert [(entry["ranks"], entry["shape"]) for entry in found] == [([0], [1]), ([1], [2]), ([2], [3])]


def test_diff_measures_tensors_as_torch_does(monkeypatch):
    monkeypatch.setattr(diff, "_BATCH_BYTES", 300)
    monkeypatch.setattr(diff, "_BLOCK", 10)
    found = changes("train@10", "@50", "-p", "model")
    old, new = (load(f"train@{step}", store=samples())["model"] for step in (10, 50))
    assert list(found) == [f"model/{name}" for name in old]
    for name in old:
        delta, change = new[name].double() - old[name].double(), found[f"model/{name}"]
        assert (change["elements"], change["differing"]) == (delta.numel(), delta.count_nonzero())
        assert change["max_abs"] == delta.abs().max()
        assert change["relative"] == pytest.approx((delta.norm() / old[name].double().norm()).item())


def test_diff_finds_one_element_and_reads_only_chunks_that_differ(store):
    sample_copy(store, "wide")
    for step in (1, 2):
        flip(folder_of(f"wide@{step}", store) / "rank-00000/float32/c.0", 9000)
    result = ckptd("diff", "wide@1", "@2", "--exit-code", store=store, code=6)
    assert row("w/last", result.out).startswith("float32 [700, 1000] 1 of 700,000 differ, max 0.5,")
    assert "1 difference; 2 tensors" in result.out
    same = ckptd(
        "diff", "packed", "wide@1", "--other-store", samples(), "--exit-code", store=sample_copy(store, "packed")
    )
    assert "no differences" in same.out


def test_diff_goes_by_bits_and_types():
    found = {name.removeprefix("odd/"): change for name, change in changes("odd@1", "@2").items()}
    distances = {name: (one["differing"], one["max_abs"]) for name, one in found.items() if one["elements"]}
    assert distances == {
        "mask": (1, 1),
        "zero": (1, 0),
        "flags": (1, 1),
        "counter": (1, 1),
        "complex": (1, 5),
        "narrow/bfloat16": (0, 0),
    }
    assert found.keys() - distances.keys() == {HOSTILE, "one", "empty", "new", "long", "recent", "args/lr"}
    assert found["mask"]["relative"] == 0.5
    assert (found["one"]["old"]["text"], found["one"]["new"]["text"]) == ("1", "1.0")
    assert found["new"]["old"] is None and found["args/lr"]["new"] is None
    assert re.search(r"699, 700, 701.* -> .*699, -1, 701", ckptd("diff", "odd@1", "@2", store=samples()).out)


def test_diff_compares_each_rank_with_itself_and_sees_through_sharding():
    (change,) = changes("three@1", "@2").values()
    assert (change["name"], change["ranks"], change["max_abs"]) == ("mine/own", [1], 10)
    assert {key: one["max_abs"] for key, one in changes("drifted@2", "@3").items()} == {("model/0.weight", 1): 1}
    across = changes("two@1", "three@1")
    assert {key[1:] for key in across} == {(2,)} and all(change["old"] is None for change in across.values())
    assert not changes("two@1", "three@1", "-p", "sharded", "-p", "model/0.*")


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
        ("lst", 2, "Did you mean 'ls'? Or try: ckptd --help" if typer.__version__ >= "0.20" else "try: ckptd --help"),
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


def test_a_suggested_command_names_the_store():
    for flag in (["--store", samples()], [f"--store={samples()}"]):
        suggested = ckptd("show", "train@900", *flag, code=3).err.partition("try: ckptd")[2]
        assert "loss" in ckptd(*shlex.split(suggested)).out


def test_a_path_in_place_of_a_run_gets_the_words_that_name_it(monkeypatch, tmp_path):
    snapshot = folder_of("train@20", samples())
    for folder, meant in [(snapshot, ["train@20"]), (snapshot.parent, ["train"]), (samples(), [])]:
        words = shlex.split(ckptd("ls", folder, store=tmp_path, code=2).err.partition("name it as:")[2])
        assert ckptd("ls", *words, "--json").json == ckptd("ls", *meant, "--json", store=samples()).json
    assert "name it as: train --store" in ckptd("verify", store=snapshot.parent, code=3).err
    assert "ckptd import" in ckptd("verify", __file__, store=samples(), code=2).err
    monkeypatch.chdir(samples())
    assert "no step 900" in ckptd("show", "train@900", store=".", code=3).err


def test_the_flag_beats_the_variable_and_a_missing_store_is_not_an_empty_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTD_STORE", samples())
    assert ckptd("ls", "--json").json
    assert ckptd("ls", "--json", store=tmp_path).json == []
    assert "no committed snapshot" in ckptd("verify", store=tmp_path, code=3).err
    assert "no store at" in ckptd("ls", store=tmp_path / "absent", code=3).err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses_and_the_manual_has_every_option(command):
    text = ckptd(command, "--help").out
    example = shlex.split(re.search(r"Example:\n +ckptd (.*)", text)[1])
    assert example[0] == command and ckptd(*example, "--help").out == text
    manual = Path(__file__).parents[2].joinpath("docs/cli.md").read_text()
    assert [option for option in re.findall(r"--[a-z-]+", text) if option not in manual] == []


def test_a_terminal_gets_colour_and_progress_but_nothing_from_a_snapshot():
    text = on_terminal("show", "odd", "--store", samples())
    assert "\x1b[1m" in text and "more (--all)" in text
    assert r"\x1b]0;title\x07\x1b[2J[bold red]\n\u202e\x9b" in text
    assert re.sub(r"\x1b\[[0-9]+m|\r\n", "", text).isprintable()
    assert "\x1b" not in on_terminal("ls", "train", "--store", samples(), NO_COLOR="1")
    assert "verifying" in on_terminal("verify", "train", "--store", samples())
    for words in (["ls", "odd"], ["show", "odd", "--all"], ["diff", "odd@1", "@2"]):
        piped = ckptd(*words, store=samples())
        assert piped.out.replace("\n", "").isprintable() and not piped.err
        assert ckptd(*words, "--json", store=samples()).out.isascii()


def test_the_shell_completes_commands_runs_and_steps(monkeypatch, capsys):
    def complete(line):
        for name, value in {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1}.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(SystemExit):
            main([])
        return capsys.readouterr().out.split()

    monkeypatch.setenv("_CKPTD_COMPLETE", "complete_bash")
    assert complete("ckptd st") == ["status", "stop"]
    assert complete(f"ckptd show --store {samples()} t") == ["three", "train", "two"]
    assert complete(f"ckptd show --store {samples()} train@3") == ["train@30"]


_ELSEWHERE = """
import json, mmap, os, sys
sys.modules.update(dict.fromkeys(["torch", "ckptd_client", "grpc"]))
del os.O_DIRECT, os.O_NOFOLLOW, mmap.MADV_HUGEPAGE
import typer
unused = {"rich", "zarr", "s3fs"} - set(sys.modules)  # older releases of typer import rich
from ckptd.cli import main
assert main(["ls", "train"]) == 0 and not unused & set(sys.modules)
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
