"""Sizes and durations."""

import pytest

from ckptd import UsageError
from ckptd.system.units import format_size, parse_duration, parse_size

MIB, GIB = 1 << 20, 1 << 30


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
