"""What a state's entries may be called."""

import pytest
from torch import nn

from ckptd.errors import UsageError


@pytest.mark.parametrize("state", [nn.Linear(1, 1), [1], {1: 1}, {"": 1}, {"a/b": 1}, {"a\n": 1}, {"\udcff": 1}])
def test_a_state_is_a_dict_of_names(runs, state):
    with pytest.raises(UsageError, match=r"must be a dict|not an item name"):
        runs.save(state)
