"""Sizes, durations, addresses, refs and the default budget."""

import os
from pathlib import Path

import numpy as np
import pytest

from ckptd import DaemonError, UsageError
from ckptd.daemon.memory import budget
from ckptd.format.keys import Ref
from ckptd.ipc import addresses
from ckptd.ipc.addresses import Address
from ckptd.repository import Repository
from ckptd.system.units import format_size, parse_duration, parse_size
from support.memory import MemoryStore, commit, new_launch

MIB, GIB = 1 << 20, 1 << 30
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_sizes_as_people_type_them():
    spellings = ["8GiB", "8Gi", "8g", "8G", " 8 gib\n", "8192m", "8.0G", str(8 * GIB)]
    assert set(map(parse_size, spellings)) == {8 * GIB}
    assert [parse_size(text) for text in ["500MB", "1.5k", ".5T", "12B"]] == [500 * 10**6, 1536, 512 * GIB, 12]
    assert [format_size(n) for n in [0, 1023, 1536, 8 * GIB]] == ["0 B", "1023 B", "1.5 KiB", "8.0 GiB"]
    assert parse_size(format_size(8 * GIB)) == 8 * GIB


def test_durations_as_people_type_them():
    assert {parse_duration(text) for text in ["300", "300s", "5m", "5M", "5 min", "5 minutes", "4m60s"]} == {300}
    seconds = {"1h30m": 5400, "1 hour 30 min": 5400, "250ms": 0.25, "0": 0, "1d": 86400}
    assert {text: parse_duration(text) for text in seconds} == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_what_is_unclear_is_refused(parse):
    for text in ["", "g", "-5", "5x", "1,5m", "1e9", "nan", "inf", "5 5", "1h30", "1:30", "50%", "٣", "9" * 5000]:
        with pytest.raises(UsageError, match="write it like"):
            parse(text)


def test_addresses(monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/run")
    spellings = ["unix:/run/d.sock", "unix:///run/d.sock", "/run/d.sock", "unix:run/d.sock", "./run/d.sock", "~/d.sock"]
    spellings += [Path("run/d.sock"), Path("unix:/run/d.sock")]
    assert {str(Address.parse(text)) for text in spellings} == {"unix:/run/d.sock"}
    for text in [7, "", "unix:", "localhost:50051", "tcp://node:1", "unix:/a\0", "unix:/\ud800", "unix:/" + "é" * 51]:
        with pytest.raises(UsageError):
            Address.parse(text)


def test_a_ref_is_any_whole_number_or_a_snapshot():
    repository = Repository(MemoryStore())
    snapshot = repository.snapshot("run", commit(new_launch(repository), 1, step=3).id)
    refs = [Ref.within("run", each) for each in (3, "3", np.int64(3), np.array(3), snapshot)] + [Ref.parse(snapshot)]
    assert [repository.resolve(ref) for ref in refs] == [snapshot] * 6
    for selector in (True, np.True_, 3.0, np.array(3.0), None, snapshot):
        with pytest.raises(UsageError, match=r"names no snapshot|not a snapshot of run 'other'"):
            Ref.within("other", selector)


def test_a_runtime_folder_that_others_could_reach_into_is_refused(runtime_dir, monkeypatch):
    (runtime_dir / "open").mkdir()
    (runtime_dir / "open").chmod(0o1777)
    (runtime_dir / "link").symlink_to(runtime_dir)
    for name in ("open", "link"):
        monkeypatch.setenv("CKPTD_RUNTIME_DIR", str(runtime_dir / name))
        with pytest.raises(DaemonError, match="set CKPTD_RUNTIME_DIR"):
            addresses.runtime_folder()
    monkeypatch.setenv("CKPTD_RUNTIME_DIR", str(runtime_dir / "new"))
    assert addresses.runtime_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 64 * MIB}, 64 * MIB),
        ("0::/job/step", {"job/step/memory.max": 32 * MIB, "job/memory.max": 64 * MIB}, 32 * MIB),
        ("0::/a:b.service", {"a:b.service/memory.max": "max", "a:b.service/memory.high": 48 * MIB}, 48 * MIB),
        ("0::/", {"memory.max": 64 * MIB}, 64 * MIB),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": MIB}, MACHINE),
        ("5:cpu:/x\n4:memory:/slurm/job\n0::/", {"memory/slurm/memory.limit_in_bytes": 64 * MIB}, 64 * MIB),
        # A container on cgroup v1 sees the host's path, and has its own group mounted as the root.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 64 * MIB}, 64 * MIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, MACHINE),
        ("1:name=systemd:/x\n0::/x", {}, MACHINE),
    ],
)
def test_the_memory_limit_is_the_lowest_of_the_cgroups(tmp_path, membership, files, expected):
    (tmp_path / "cgroup").write_text(membership + "\n")
    for name, value in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{value}\n")
    assert budget.memory_limit(tmp_path / "cgroup", tmp_path / "fs") == expected


def test_the_budget_is_a_quarter_of_the_limit_and_never_above_it(monkeypatch):
    monkeypatch.setattr(budget, "memory_limit", lambda: 8 * GIB)
    assert [budget.choose_budget(setting) for setting in (None, "", "6g")] == [2 * GIB, 2 * GIB, 6 * GIB]
    for setting in ("9g", "8"):
        with pytest.raises(UsageError, match=r"between 1\.0 MiB and the 8\.0 GiB"):
            budget.choose_budget(setting)
