"""A late metric lands on the snapshot that was evaluated, or is refused."""

import numpy as np
import pytest

from ckptd import NotFoundError, UnsupportedError, UsageError
from ckptd_client import Client
from support.steps import repository_of, state_at


def scores(store):
    return [(each.step, each.metrics.get("score")) for each in repository_of(store).history("run").snapshots]


def test_a_snapshot_can_be_named_in_every_way(store):
    with Client("run", store=store) as client:
        saves = [client.save(state_at(step), step=step) for step in range(6)]
        names = [np.int64(0), saves[1], saves[2].wait(), str(saves[3].wait()), "run@4", "latest"]
        for score, name in enumerate(names):
            client.report(name, {"score": score})
        with Client("other", store=store) as other, pytest.raises(UsageError):
            other.report(saves[0], {"score": 9})
    assert scores(store) == [(step, step) for step in range(6)]


def test_scores_that_are_not_finite_come_back_with_a_restore(store):
    late = {"nan": float("nan"), "above": float("inf"), "below": -float("inf"), "count": 3}
    with Client("run", store=store) as client:
        snapshot = client.save(state_at(1), step=1).wait()
        client.report(1, late)
    with Client("run", store=store) as client:
        restored = client.restore(state_at(0))
    np.testing.assert_equal(restored.metrics, late)
    assert (restored.step, restored.snapshot.commit) == (1, snapshot.commit)


@pytest.mark.parametrize("restart", [False, True])
def test_after_a_rollback_a_step_alone_is_refused_until_only_the_newest_lacks_the_score(store, restart):
    client = Client("run", store=store)
    client.save(state_at(1), step=1)
    abandoned = client.save(state_at(2), step=2).wait()
    if restart:
        client.close()
        client = Client("run", store=store)
    with client:
        client.restore(state_at(0), 1)
        again = client.save(state_at(2), step=2).wait()
        with pytest.raises(UsageError, match=f"step 2 has been saved more than once.*{abandoned}.*{again}"):
            client.report(2, {"score": 5})
        client.report(abandoned, {"score": 5})
        client.report(2, {"score": 6})
    assert scores(store) == [(1, None), (2, 5), (2, 6)]
    with Client("run", store=store) as evaluator, pytest.raises(UsageError, match="more than once"):
        evaluator.report(2, {"other": 1})


def test_a_second_score_for_a_step_does_not_land_on_an_abandoned_snapshot(store):
    with Client("run", store=store) as client:
        client.save(state_at(1), step=1)
        client.save(state_at(2), step=2)
        client.restore(state_at(0), 1)
        client.save(state_at(2), step=2, metrics={"score": 5})
        with pytest.raises(UsageError, match="more than once"):
            client.report(2, {"score": 6})
    assert scores(store) == [(1, None), (2, None), (2, 5)]


def test_a_failed_save_and_another_lineage_are_no_rivals(store):
    for _ in range(2):
        with Client("run", store=store) as client:
            with pytest.raises(UnsupportedError):
                client.save({"unsavable": print}, step=1)
            client.save(state_at(1), step=1)
            client.report(1, {"score": 3})
    assert scores(store) == [(1, 3), (1, 3)]


def test_a_score_for_a_pruned_snapshot_is_dropped_and_one_for_a_step_to_come_is_refused(store, caplog):
    with Client("run", store=store, keep_last=1) as client:
        for step in (1, 2):
            client.save(state_at(step), step=step)
    for resumes in (True, False):
        caplog.clear()
        with Client("run", store=store) as client:
            if resumes:
                client.restore(state_at(0))
            client.report(1, {"score": 1})
            assert "no longer has a snapshot of step 1" in caplog.text
            with pytest.raises(NotFoundError, match="step 3, which has not been saved"):
                client.report(3, {"score": 1})
    assert scores(store) == [(2, None)]


def test_a_long_run_forgets_its_old_saves_and_finds_them_in_the_store(store, monkeypatch, caplog):
    monkeypatch.setattr("ckptd_client.job.scores.REMEMBERED", 2)
    with Client("run", store=store, keep_last=4) as client:
        for step in range(6):
            client.save(state_at(step), step=step)
        client.wait()
        for step in (0, 2, 3, 4, 5):
            client.report(step, {"score": step})
        assert "no longer has a snapshot of step 0" in caplog.text
        assert len(client._open._scores._scored) == 2 >= len(client._open._scores._steps)
    assert scores(store) == [(step, step) for step in range(2, 6)]
