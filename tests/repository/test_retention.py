"""What retention keeps."""

import logging
import math
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd import NotFoundError, SaveError, StoreError, UsageError
from ckptd.format.keys import Ref
from ckptd.format.metadata import Commit, store_metrics
from ckptd.repository.retention import Policy, expired
from ckptd.repository.snapshot import Snapshot
from ckptd_client import Client
from support.steps import repository_of, resumed_step, state_at, steps_in, whole_steps

NAN = float("nan")


def snapshot(count, step, loss=None, healthy=True, tagged=False, lineage="a", best=None):
    record = Commit(
        id=f"0001-00000000-{count:06d}",
        step=step,
        metrics=store_metrics({} if loss is None else {"loss": loss}),
        created=datetime.now(UTC),
        lineage=lineage,
        best=best,
        world_size=1,
        parts=[],
        bytes=0,
        nan=[] if healthy else ["weight"],
    )
    return Snapshot("run", record, ("tag",) if tagged else ())


def kept(history, policy, lineage=None):
    doomed = expired(history, policy, lineage)
    return [each for each in history if each not in doomed]


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        (Policy(), [10, 20, 30, 40, 50, 60]),
        (Policy(best="loss:min"), [10, 20, 30, 40, 50, 60]),
        (Policy(keep_last=2), [50, 60]),
        (Policy(keep_last=1, best="loss:min"), [30, 60]),
        (Policy(keep_last=1, best="loss:max"), [50, 60]),
        (Policy(keep_last=1, best="absent:max"), [50, 60]),
        (Policy(keep_best=2, best="absent:min"), [20, 30, 60]),
        (Policy(keep_best=2, best="loss:min"), [20, 30, 60]),
        (Policy(keep_best=9, best="loss:min"), [20, 30, 50, 60]),
        (Policy(keep_every=20), [20, 40, 60]),
        (Policy(keep_every=25), [50, 60]),
    ],
)
def test_a_policy_keeps_what_it_says_and_a_missing_or_nan_metric_is_never_best(policy, steps):
    history = [snapshot(n, 10 * n, loss) for n, loss in enumerate([NAN, 2.0, 1.0, None, math.inf, NAN], 1)]
    assert [each.step for each in kept(history, policy)] == steps


def test_pruning_by_another_measure_spares_what_the_run_calls_best():
    history = [snapshot(step, step, loss, best="loss:min") for step, loss in enumerate([2, 1, 4, 3, 3])]
    assert [each.step for each in kept(history, Policy(keep_best=1, best="loss:max"))] == [1, 2, 4]


counts = st.none() | st.integers(1, 4)
facts = st.tuples(
    st.integers(0, 12),
    st.sampled_from([None, NAN, 0, 1.5, -math.inf]),
    st.booleans(),
    st.booleans(),
    st.sampled_from("ab"),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(facts, max_size=12), st.builds(Policy, counts, counts, counts, st.just("loss:min")))
def test_no_policy_takes_the_way_back(rows, policy):
    history = [snapshot(count, *row) for count, row in enumerate(rows)]
    left = kept(history, policy, "a")
    line = [each for each in history if each.lineage == "a"]
    healthy = [each for each in line if each.healthy]
    scored = [each for each in healthy if not math.isnan(each.metrics.get("loss", NAN))]
    best = sorted(scored, key=lambda each: -each.metrics["loss"])[-1:]
    spared = line[-1:] + healthy[-1:] + best + [each for each in history if each.tags or each.lineage == "b"]
    assert all(each in left for each in spared)
    assert kept(left, policy, "a") == left
    assert kept(history, policy) == kept(left, policy, "b")


@pytest.mark.parametrize(
    "options", [{"keep_last": 0}, {"keep_every": 1.5}, {"keep_last": True}, {"keep_best": 1}, {"best": "loss"}]
)
def test_a_senseless_policy_is_refused(store, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Client("run", store=store, **options)
    assert not Path(store).exists()


def test_order_is_that_of_saving_and_a_fresh_start_deletes_nothing_old(store):
    with Client("run", store=store, keep_last=2) as client:
        for step in (100, 200, 300):
            client.save(state_at(step), step=step)
    assert steps_in(store) == [200, 300]

    with Client("run", store=store, keep_last=2) as client:
        assert resumed_step(client, 200) == 200
        rolled_back = client.save(state_at(250), step=250).wait()
    assert steps_in(store) == [300, 250]
    assert rolled_back.commit.parent.endswith("-000002")

    with Client("run", store=store, keep_last=2) as client:
        assert resumed_step(client) == 250
        again = client.save(state_at(300), step=300).wait()
    assert whole_steps(store) == [250, 300]
    assert repository_of(store).resolve(Ref("run", 300)).id == again.id

    with Client("run", store=store, keep_last=1) as client:
        for step in (1, 2):
            client.save(state_at(step), step=step)
    assert whole_steps(store) == [250, 300, 2]


def test_nan_snapshots_are_reported_and_never_push_out_the_good_one(store, caplog):
    with Client("run", store=store, keep_last=2, best="loss:min") as client:
        client.save(state_at(1), step=1, metrics={"loss": NAN})
        assert client.save(state_at(2), step=2, metrics={"loss": 0.5}).wait().healthy
        client.save(state_at(3), step=3, metrics={"loss": 0.7})
        for step in (4, 5, 6):
            assert not client.save(state_at(step, nan=True), step=step, metrics={"loss": 0.0}).wait().healthy
            assert f"step {step} of run 'run': unhealthy: NaN in model/bias" in caplog.messages
        client.wait()
        assert steps_in(store) == [2, 3, 5, 6]
        assert resumed_step(client, "best") == 2
        caplog.clear()
        assert resumed_step(client) == 3
        assert sum("passed over" in r.message and r.levelno == logging.WARNING for r in caplog.records) == 2
        assert client.restore(state := state_at(0), 6).notes == ["unhealthy: NaN in model/bias"]
        assert state["model"].bias.isnan().all()


def test_late_metrics_and_tags_count(store, caplog):
    repository = repository_of(store)
    with Client("run", store=store, keep_best=1, best="accuracy:max") as client:
        for step, accuracy in enumerate([0.1, 0.9, 0.5, NAN, 0.2], 1):
            pending = client.save(state_at(step), step=step, metrics={"loss": step})
            client.report(step, {"accuracy": torch.tensor(accuracy, dtype=torch.float64)})
            if step == 1:
                repository.tag(pending.wait(), "first")
        client.wait()
        assert steps_in(store) == [1, 2, 5]
        assert repository.resolve(Ref("run", "best")).metrics == {"loss": 2, "accuracy": 0.9}

        client.report(5, {"accuracy": 0.95})
        client.report(3, {"accuracy": 1.0})
        client.wait()
        assert steps_in(store) == [1, 5]
        assert any("late metrics were dropped" in message for message in caplog.messages)
        with pytest.raises(NotFoundError, match="step 6, which has not been saved"):
            client.report(6, {"accuracy": 1.0})
    assert len(repository.store.children("run/.metrics")) == 3


def test_a_best_metric_that_no_snapshot_has_spares_the_best_by_each_other_and_warns(store, caplog):
    with Client("run", store=store, keep_best=1, best="val_loss:min") as client:
        for step, loss in enumerate([0.9, 0.1, 0.5, 0.7, 0.8], 1):
            client.save(state_at(step), step=step, metrics={"val/loss": loss, "lr": abs(step - 3)})
        client.wait()
        assert steps_in(store) == [2, 3, 5]
        (warning,) = [message for message in caplog.messages if "no snapshot has a metric 'val_loss'" in message]
        assert warning.endswith("'lr', 'val/loss'")
        client.report(3, {"val_loss": 1})
    assert steps_in(store) == [3, 5]


def test_a_score_that_always_comes_late_draws_no_warning(store, caplog):
    with Client("run", store=store, keep_last=2, best="accuracy:max") as client:
        for step in (1, 2, 3):
            client.save(state_at(step), step=step, metrics={"loss": step})
            client.wait()
            client.report(step, {"accuracy": step})
    assert steps_in(store) == [2, 3] and not caplog.messages


def test_metrics_that_arrive_while_later_saves_are_in_flight_count_before_retention(s3_url, s3_proxy):
    with Client("run", store=s3_url, keep_best=1, best="loss:min") as client:
        s3_proxy.inject("stall", "PUT", "-000001/zarr.json", times=None)
        for step in (1, 2, 3):
            client.save(state_at(step), step=step)
        for step, loss in {3: 0.3, 2: 0.1, 1: 0.2}.items():
            client.report(step, {"loss": loss})
        s3_proxy.heal()
    assert whole_steps(s3_url) == [2, 3]


def test_a_run_that_is_deleted_under_its_job_is_an_error_and_no_fresh_start(store):
    with Client("run", store=store) as client:
        client.save(state_at(1), step=1).wait()
        client.wait()
        Path(store, "run").rename(Path(store, "moved"))
        with pytest.raises(SaveError, match="deleted, replaced or unmounted"):
            client.save(state_at(2), step=2).wait()
        with pytest.raises(StoreError, match="does not find the run"):
            client.restore(state_at(0))
