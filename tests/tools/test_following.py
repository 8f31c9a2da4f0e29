"""Followers get each snapshot whole and their scores count, and retention takes the rest once they let go."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import ckptd
from ckptd import NotFoundError, StoreError, UsageError
from ckptd.format import leases
from ckptd.repository import Repository, leasing, removal, runs
from ckptd.repository.commit import Header
from ckptd.repository.retention import Policy
from ckptd.repository.shortlist import ShortReader
from ckptd.tools import following
from ckptd_client import Client, follow, load_into, report
from support.cli import ckptd as command
from support.jobs import eventually
from support.memory import Interleaved, MemoryStore, commit, new_launch, write_part
from support.steps import assert_at, repository_of, state_at, steps_in, whole_steps

LAST = Policy(keep_last=1)


def score(step):
    return step * 7 % 11


@pytest.mark.parametrize(("kind", "every"), [("store", False), ("folder", True), ("s3_url", False)])
def test_a_slow_evaluator_reads_all_that_it_is_given_and_the_best_two_of_its_scores_survive(request, kind, every):
    store, steps, scored = request.getfixturevalue(kind), iter(range(2, 12)), []
    store = store.url if kind == "folder" else store
    with Client("run", store=store, keep_last=1, keep_best=2, best="score:max") as client:
        client.save(state_at(1), step=1).wait()
        for snapshot in follow("run", store=store, every=every, timeout=0):
            for step in itertools.islice(steps, 5):
                client.save(state_at(step), step=step)
                client.wait()
            if snapshot.step > 1:
                client.close()  # so that it is the follower that has to prune
            load_into(state := state_at(0), snapshot, store=store)
            assert_at(state, snapshot.step)
            assert report(snapshot, {"score": score(snapshot.step)}, store=store).metrics["score"] == score(
                snapshot.step
            )
            scored.append(snapshot.step)
    assert scored == (list(range(1, 12)) if every else [1, 6, 11])
    assert whole_steps(store) == sorted({*sorted(scored, key=score)[-2:], 11})
    assert repository_of(store).claims("run") == ([], [], [])


def test_a_score_that_comes_after_the_job_has_ended_displaces_the_former_best(store):
    with Client("run", store=store, keep_last=1, best="score:max") as client:
        client.save(state_at(1), step=1).wait()
        for snapshot in follow("run", store=store, timeout=0):
            report(snapshot, {"score": snapshot.step}, store=store)
            if snapshot.step == 1:  # so no lease ever spares anything
                client.save(state_at(2), step=2)
                client.close()
                assert steps_in(store) == [1, 2]
    assert whole_steps(store) == [2]


class Run:
    """A job without a daemon, in a store in memory that `follow` opens too."""

    def __init__(self, monkeypatch, store=None):
        self.store = store or MemoryStore()
        self.repository = Repository(self.store)
        self.launch, self.count = new_launch(self.repository), 0
        monkeypatch.setattr(following, "open_store", lambda _: self.store)

    def save(self, count=1):
        for _ in range(count):
            self.count += 1
            commit(self.launch, self.count, self.count)

    def prune(self, policy=LAST, **options):
        removal.prune(self.repository, "run", policy, **options)
        return self.steps

    @property
    def steps(self):
        return [snapshot.step for snapshot in self.repository.history("run").snapshots]


@pytest.fixture
def run(monkeypatch):
    return Run(monkeypatch)


@pytest.mark.parametrize("every", [False, True])
def test_no_prune_takes_the_snapshot_that_a_follower_is_choosing(monkeypatch, every):
    for at in itertools.count():
        run = Run(monkeypatch, Interleaved())
        run.save(2)
        run.store.meanwhile, run.store.at = lambda run=run: (run.save(), run.prune()), at
        for snapshot in follow("run", every=every, timeout=0):
            left, run.store.at = run.store.at, None
            assert snapshot.step in run.steps
            run.save(snapshot.step < 4)
            assert snapshot.step in run.prune()
            run.store.at = left
        assert snapshot.step >= 4
        if run.store.at is not None:
            break
    assert at > 20


def test_no_prune_misses_both_the_lease_and_the_score(monkeypatch):
    best = Policy(keep_last=1, best="score:max")
    for at in itertools.count():
        run = Run(monkeypatch, Interleaved())
        run.save()
        run.repository.report("run", run.launch.id(1), {"score": 1})
        run.save()
        snapshots = follow("run")
        held = next(snapshots)
        run.save()

        def finish(run=run, held=held, snapshots=snapshots):
            run.repository.report("run", held.id, {"score": 2})
            snapshots.close()

        run.store.meanwhile, run.store.at = finish, at
        removal.prune(run.repository, "run", best)
        if run.store.at is not None:
            run.store.at = None
            break
        assert run.prune(best) == [2, 3]
    assert at > 5


def test_each_of_several_followers_keeps_its_own_and_the_last_to_let_go_prunes(run):
    run.save()
    first, second, third = follow("run"), follow("run"), follow("run", every=True)
    assert [next(first).step, next(second).step] == [1, 1]
    run.save(2)
    assert next(third).step == 3
    run.save(2)
    assert run.prune() == [1, 3, 4, 5]
    removal.defer_policy(run.repository, "run", run.launch.launch, LAST, None)
    first.close()
    assert next(third).step == 4 and run.steps == [1, 4, 5]
    second.close()
    third.close()
    assert run.steps == [5]


def test_a_follower_deletes_nothing_older_than_its_start_and_nothing_under_a_later_launch(run):
    run.save(2)
    removal.defer_policy(run.repository, "run", run.launch.launch, LAST, None)
    snapshots = follow("run")
    next(snapshots)
    run.save()
    assert next(snapshots).step == 3 and run.steps == [1, 3]
    commit(new_launch(run.repository), 1, 4)
    assert next(snapshots).step == 4 and run.steps == [1, 3, 4]


def test_a_prune_makes_no_more_requests_for_a_follower_however_far_behind_it_is(monkeypatch):
    def requests(behind):
        run, policy = Run(monkeypatch), Policy(keep_last=1, keep_every=2)
        reader = ShortReader(run.repository, "run", policy, "line")
        run.save()
        snapshots = follow("run", every=True)
        next(snapshots)
        for count in behind, 2:
            run.save(count)
            run.store.requests.clear()
            assert removal.prune(run.repository, "run", policy, "line", reader=reader) == []
        return dict(run.store.requests)

    assert requests(50) == requests(200)


@pytest.mark.parametrize("skew", [-50000, 0, 10**8])
def test_a_lease_lasts_while_it_is_renewed_and_no_longer_whatever_its_clock_says(run, monkeypatch, skew):
    def renew(token):
        run.store.delete([each.key("run") for each in run.repository.claims("run").leases])
        run.store.publish(leases.Lease(token, int(time.time()) + skew, "at", run.launch.id(1)).key("run"), b"")

    now = [time.monotonic()]
    for module in leasing, runs:  # not in `time` itself, which other threads use
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))
    run.save(2)
    for token in "0" * 8, "1" * 8, "2" * 8:
        renew(token)
        assert run.prune() == [1, 2]
        now[0] += leases.TERM - 1
        assert run.prune() == [1, 2]
    now[0] += 2
    assert run.prune() == [2] and not run.store.children("run/.tags")


def test_a_lease_from_days_ago_keeps_nothing_from_a_job_that_sees_it_only_once(run):
    run.save(2)
    run.store.publish(leases.Lease("0" * 8, int(time.time()) - 90000, "from", run.launch.id(1)).key("run"), b"")
    assert run.prune() == [2]


def test_a_follower_at_work_renews_its_lease(run, monkeypatch):
    monkeypatch.setattr(leases, "TERM", 0.06)
    run.save()
    snapshots, seen = follow("run"), set()
    next(snapshots)
    eventually(lambda: seen.update(run.store.children("run/.tags")) or len(seen) > 3)
    snapshots.close()
    assert not run.store.children("run/.tags")


def test_what_a_killed_follower_held_is_pruned(store, monkeypatch):
    repository = repository_of(store)
    repository.store.prepare()
    launch = new_launch(repository)
    commit(launch, 1, 1)
    script = (
        "import ckptd, sys\nfor s in ckptd.follow('run', store=sys.argv[1]): print('torch' in sys.modules); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script, store], **pipes) as follower:
        assert follower.stdout.readline() == b"False\n"
        commit(launch, 2, 2)
        assert "a follower holds a lease" in command("prune", "run", "--keep-last", 1, store=store).err
        follower.kill()
    assert steps_in(store) == [1, 2]
    (lease,) = repository.claims("run").leases
    monkeypatch.setattr(leases, "TERM", 0.2)
    eventually(lambda: time.time() > lease.time + leases.TERM)
    assert "still alive" in command("prune", "run", "--keep-last", 1, store=store).err
    assert steps_in(store) == [2] and not os.listdir(Path(store, "run/.tags"))


def test_a_follower_without_write_access_is_warned_once_and_goes_on_when_its_snapshot_is_pruned(
    run, monkeypatch, caplog
):
    class ReadOnly:
        def __getattr__(self, name):
            return getattr(run.store, name)

        def publish(self, key, data):
            raise StoreError("access denied")

    monkeypatch.setattr(following, "open_store", lambda _: ReadOnly())
    run.save()
    snapshots = follow("run", every=True, timeout=0)
    next(snapshots)
    run.save(2)
    assert run.prune() == [3] and [each.step for each in snapshots] == [3]
    assert caplog.text.count("may be pruned while they are read: access denied") == 1


def test_it_waits_for_the_first_commit_makes_no_folder_and_passes_over_what_is_unfit(store, monkeypatch, caplog):
    assert list(follow("run", store=store, timeout=0.01)) == [] and not Path(store, "run").exists()

    def train(_):
        monkeypatch.setattr(following, "time", time)
        with Client("run", store=store) as client:
            ids = [client.save(state_at(step, nan=step in (2, 5)), step=step).wait().id for step in range(1, 6)]
        Path(store, "run", ids[2], "zarr.json").write_text("{")

    monkeypatch.setattr(following, "time", SimpleNamespace(monotonic=time.monotonic, sleep=train))
    assert [each.step for each in itertools.islice(follow("run", store=store, every=True), 2)] == [1, 4]
    assert "unhealthy: NaN in model/bias" in caplog.text and "is cut short" in caplog.text
    assert [each.step for each in follow("run", store=store, every=True, timeout=0)] == [4]


def test_it_goes_on_after_a_rollback_and_after_the_run_has_been_deleted_and_begun_again(run):
    run.save(5)
    snapshots = follow("run", timeout=0)
    assert next(snapshots).step == 5
    commit(new_launch(run.repository), 1, 3)
    assert next(snapshots).step == 3
    removal.remove_launches(run.repository, "run")
    removal.remove(run.repository, "run", *run.repository.ids("run"))
    assert not run.store.objects
    commit(new_launch(run.repository), 1, 1)
    assert [each.step for each in snapshots] == [1]


def test_python_lists_scores_and_tags(store):
    repository = repository_of(store)
    repository.store.prepare()
    launch = new_launch(repository)
    for step in 1, 2:
        launch.commit(step, Header(lineage="line", world_size=1, best="loss:min"), [write_part(launch, step, step)])
    assert ckptd.snapshots("other", store=store) == []
    ckptd.report("run@1", {"loss": 3, "accuracy": 0.5}, store=store)
    assert ckptd.report("run@1", {"loss": 1}, store=store).metrics == {"loss": 1, "accuracy": 0.5}
    assert ckptd.tag("run@best", "keep", store=store).tags == ("keep",)
    with pytest.raises(UsageError, match="force=True"):
        ckptd.tag("run", "keep", store=store)
    assert [(each.step, each.tags) for each in ckptd.snapshots("run", store=store)] == [(1, ("keep",)), (2, ())]
    assert ckptd.tag("run", "keep", store=store, force=True).step == 2
    ckptd.untag("run", "keep", store=store)
    assert not repository.tags("run") and repository.launches("run") == [launch.launch]
    with pytest.raises(NotFoundError):
        ckptd.report("run@3", {"loss": 1}, store=store)
    for wrong in (
        lambda: ckptd.report("run", {"loss": "low"}),
        lambda: follow("run@1"),
        lambda: follow("run", timeout=-1),
    ):
        with pytest.raises(UsageError):
            wrong()
