"""The soak runs in their smallest form, and proof that their checks can fail."""

import os
from unittest import mock

import pytest

from support.jobs import PATIENCE
from tests.soak.__main__ import main
from tests.soak.trainee import Trainee


@pytest.mark.parametrize(
    ("command", "figure"),
    [
        ("kills --count 6 --seed 1", "snapshots read back: "),
        pytest.param("nodes --count 10", "losses: 10", marks=pytest.mark.nodes),
        ("leak --count 200", "saves: 200"),
        ("contention --count 2", "freezes: 1"),
        ("fuzz --count 30", "restore refused: "),
    ],
)
def test_a_short_run_finds_no_fault(command, figure, capsys):
    with mock.patch.dict(os.environ):
        failed = main([*command.split(), "--patience", str(PATIENCE)])
    said = capsys.readouterr().out
    assert not failed and figure in said, said


def test_a_trainee_notices_one_stale_element():
    old, new = Trainee(4, own=True), Trainee(4, own=True)
    old.set((0, 1))
    new.set((0, 2))
    assert new.holds((0, 2)) and not new.holds((0, 1))
    new.state["own"][-1] = old.state["own"][-1]
    assert not new.holds((0, 2))
