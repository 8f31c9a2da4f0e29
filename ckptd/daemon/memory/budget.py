"""How much memory the daemon may use for slots."""

from ckptd.errors import UsageError
from ckptd.system.headroom import memory_limit
from ckptd.system.units import format_size, parse_size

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
