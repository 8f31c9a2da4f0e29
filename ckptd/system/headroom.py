"""How much memory the machine and the cgroups leave to this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT, _MEMINFO = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"), Path("/proc/meminfo")
_MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit() -> int:
    """The machine's memory, or the lowest limit on this process's cgroup and those above it."""
    return min([_MACHINE, *(limit for _, _, limit in _limits())])


def free_memory() -> int:
    """How much more this process could take now. Cached files count as free, since the kernel drops them."""
    free = [_MACHINE]
    with contextlib.suppress(OSError, KeyError):  # a sandbox may hide any of these
        free.append(_fields(_MEMINFO)["MemAvailable:"] << 10)
    for folder, version, limit in _limits():
        usage, prefix = ("memory.usage_in_bytes", "total_") if version == 1 else ("memory.current", "")
        cached = 0
        with contextlib.suppress(OSError, KeyError):
            counts = _fields(folder / "memory.stat")
            cached = counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]
            cached += counts.get("slab_reclaimable", 0)  # their names and inodes, which only version 2 tells apart
        with contextlib.suppress(OSError):
            free.append(limit - int((folder / usage).read_text()) + cached)
    return max(min(free), 0)


def _limits() -> Iterator[tuple[Path, int, int]]:
    """Each limit that is tighter than the machine, with its cgroup's folder and version."""
    for line in _MEMBERSHIP.read_bytes().splitlines():
        _, controllers, path = os.fsdecode(line).split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Above memory.high the kernel throttles the group, and it cannot reclaim slots.
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        group = Path(path.lstrip("/"))
        for folder in (_MOUNT / controllers / each for each in (group, *group.parents)):
            for name in names:
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                    if (limit := int((folder / name).read_text())) < _MACHINE:
                        yield folder, 1 if controllers else 2, limit


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
