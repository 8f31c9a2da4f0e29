"""Tidying up between a launch's saves."""

from ckptd.daemon.holds.keeper import Keeper, Options
from ckptd.daemon.launch import Launch
from ckptd.daemon.resources import Resources
from ckptd.format import keys
from ckptd.repository import removal
from ckptd.repository.retention import Policy
from support.jobs import eventually
from support.memory import MemoryStore, commit, new_launch


def test_a_long_prune_counts_as_progress_for_the_saves_behind_it():
    class Watched(MemoryStore):
        def delete(self, doomed):
            seen.extend(launch.commits.progress for key in doomed if key in commits)
            super().delete(doomed)

    resources, seen = Resources(Watched(), 1 << 20), []
    ledger = new_launch(resources.repository)
    steps = range(1, 4 * removal._BATCH + 2)
    commits = [keys.commit_key("run", commit(ledger, step, step).id) for step in steps]
    with resources.lock:
        launch = Launch(resources, Keeper(resources, Options(), print), "run", ledger.launch, 1, 60, lambda: None)
        launch.chores.policy, launch.chores.lineage = Policy(keep_last=1), "line"
        launch.chores.tidy_soon()
    eventually(lambda: launch.commits.finished)
    assert len(set(seen)) == 4
