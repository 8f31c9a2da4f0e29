"""Sets of ranks as runs."""

import msgspec
import pytest

from ckptd.format.meshes import RankRuns, are_distinct_below, as_runs, ranks_in


@pytest.mark.parametrize("ranks", [(0,), (3, 9), (1, 3, 5, 6), (0, 1, 4, 5, 8, 9), (3, 2, 1), (0, 2, 4, 1, 3, 5)])
def test_ranks_come_back_from_their_runs_in_order(ranks):
    runs = msgspec.json.decode(msgspec.json.encode(as_runs(ranks)), type=RankRuns)
    assert tuple(ranks_in(runs)) == ranks
    assert are_distinct_below(runs, max(ranks) + 1)
    assert not are_distinct_below(runs, max(ranks))
    assert not are_distinct_below((*runs, runs[0]), 99)


def test_evenly_spaced_ranks_are_one_run():
    assert as_runs(range(1, 9999, 2)) == ((1, 9997, 2),)
