import math
from types import SimpleNamespace

import pytest

from ckptd.daemon.holds import ending


@pytest.mark.parametrize(("restore_ends", "waited"), [(-math.inf, 0), (3, 3.5), (math.inf, 10)])
def test_a_commit_gives_way_to_a_restore_but_not_for_good(monkeypatch, restore_ends, waited):
    holding, now = SimpleNamespace(terms=SimpleNamespace(timeout=40), yields_until=min(0, restore_ends) + 0.5), 0

    def sleep(seconds):
        nonlocal now
        now += seconds
        holding.yields_until = min(now, restore_ends) + 0.5

    monkeypatch.setattr(ending, "time", SimpleNamespace(monotonic=lambda: now, sleep=sleep))
    ending.give_way(holding)
    assert now == waited
