"""How much memory the machine and its cgroups leave."""

import os

import pytest

from ckptd.system import headroom

MIB = 1 << 20
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(autouse=True)
def system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(headroom, "_MOUNT", tmp_path)
    monkeypatch.setattr(headroom, "_MEMINFO", tmp_path / "meminfo")


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/job", {"job/memory.max": "max", "job/memory.current": 90 * MIB}, 500),
        ("0::/job", {"job/memory.max": 100 * MIB, "job/memory.current": 90 * MIB}, 10),
        ("0::/job", {"job/memory.high": 80 * MIB, "job/memory.current": 90 * MIB}, 0),
        (
            "0::/job/step",
            {
                "job/step/memory.max": 100 * MIB,
                "job/step/memory.current": 10 * MIB,
                "job/memory.max": 200 * MIB,
                "job/memory.current": 190 * MIB,
                "job/memory.stat": f"file {70 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
            },
            40,
        ),
        (
            "0::/job",
            {
                "job/memory.max": 100 * MIB,
                "job/memory.current": 100 * MIB,
                "job/memory.stat": f"active_file 0\ninactive_file {MIB}\nshmem {MIB}\nslab_reclaimable {60 * MIB}",
            },
            61,
        ),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": 100 * MIB,
                "memory/job/memory.usage_in_bytes": 90 * MIB,
                "memory/job/memory.stat": f"active_file 0\ntotal_active_file {MIB}\ntotal_inactive_file {2 * MIB}",
            },
            13,
        ),
    ],
)
def test_what_is_free_is_the_least_of_the_machine_and_the_cgroups(tmp_path, membership, files, free):
    for name, text in (files | {"cgroup": membership, "meminfo": "MemFree: 1 kB\nMemAvailable: 512000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert headroom.free_memory() == free * MIB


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
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert headroom.memory_limit() == expected
