"""How much memory the daemon may use for slots."""

import contextlib
import itertools
import os
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.units import format_size, parse_size

SMALLEST = 1 << 20


def choose_budget(setting: str | None) -> int:
    """What was asked for, or a quarter of the memory that the daemon's cgroup may use."""
    limit = memory_limit()
    budget = parse_size(setting) if setting else max(limit // 4, SMALLEST)
    if not SMALLEST <= budget <= limit:
        raise UsageError(
            f"the budget of {format_size(budget)} must lie between {format_size(SMALLEST)} and the "
            f"{format_size(limit)} of memory that the daemon may use"
        )
    return budget


def memory_limit(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the lowest limit on this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in membership.read_bytes().splitlines():
        _, controllers, path = os.fsdecode(line).split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Above memory.high the kernel throttles the group, and it cannot reclaim slots.
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        group = Path(path.lstrip("/"))
        for folder, name in itertools.product((group, *group.parents), names):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                limits.append(int((mount / controllers / folder / name).read_text()))
    return min(limits)
