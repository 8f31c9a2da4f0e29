"""Sizes and durations as people type them."""

import re

from ckptd.errors import UsageError

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*"
_SECONDS = {"": 1, "ms": 0.001} | {
    unit: seconds
    for seconds, units in [
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    ]
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes. `8GiB`, `8Gi` and `8g` count in 1024s, as memory limits do, and `8GB` in 1000s."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i|ib|b)?|b)?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r:.100} is not a size; write it like 8GiB, 8g or 500MB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `5m`, `5 minutes` or `1h30m`."""
    term, plain = _NUMBER + r"([a-z]*)\s*", text.strip().lower()
    terms = re.findall(term, plain)
    whole = terms and not re.sub(term, "", plain) and (len(terms) == 1 or all(unit for _, unit in terms))
    if not whole or any(unit not in _SECONDS for _, unit in terms):
        raise UsageError(f"{text!r:.100} is not a duration; write it like 90s, 5m or 1h30m")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in terms))


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
