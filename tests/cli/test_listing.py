"""`ls`."""

import math
from datetime import datetime

from ckptd.cli.listing import sparkline
from support.cli import ckptd, flip, folder_of, listed, row
from support.samples import LOSSES, sample_copy, samples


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
