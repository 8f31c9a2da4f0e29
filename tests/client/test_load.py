"""`load`. Most other tests use it too, to see what was saved."""

import pytest

from ckptd.errors import NotFoundError
from support.states import assert_same, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def test_load_takes_the_items_named(runs):
    run = runs.save(state := trained())
    assert_same(runs.load(run, items="model"), {"model": state["model"].state_dict()})
    with pytest.raises(NotFoundError, match="no item ema; it has model, optimizer"):
        runs.load(run, items=["model", "ema"])
