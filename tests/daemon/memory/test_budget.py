import pytest

from ckptd import UsageError
from ckptd.daemon.memory import budget

GIB = 1 << 30


def test_the_budget_is_a_quarter_of_the_limit_and_never_above_it(monkeypatch):
    monkeypatch.setattr(budget, "memory_limit", lambda: 8 * GIB)
    assert [budget.choose_budget(setting) for setting in (None, "", "6g")] == [2 * GIB, 2 * GIB, 6 * GIB]
    for setting in ("9g", "8"):
        with pytest.raises(UsageError, match=r"between 1\.0 MiB and the 8\.0 GiB"):
            budget.choose_budget(setting)
