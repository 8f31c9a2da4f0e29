"""No commit is made without its objects, and none that lacks them takes the place of a good one."""

import contextlib
import itertools
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptd import DamageError, NotFoundError, SaveError, StoreError
from ckptd.format import keys
from ckptd.repository import Repository, removal
from ckptd.repository.commit import StoredSaves
from ckptd.repository.retention import Policy
from ckptd.tools.verify import verify
from ckptd_client import Client
from support.by_hand import DELETIONS, ByHand
from support.cli import ckptd, flip, folder_of, listed
from support.jobs import PATIENCE, eventually
from support.memory import Interleaved, MemoryStore, commit, new_launch, write_part
from support.steps import debris_in, repository_of, state_at, whole_steps


def saved(store, steps, run="run", **options):
    with Client(run, store=store, **options) as client:
        return [client.save(state_at(step), step=step, metrics={"loss": step}).wait() for step in steps]


def sound_steps(repository):
    snapshots = repository.history("run").snapshots
    assert not any(verdict.damage for verdict in verify(repository, snapshots))
    return [snapshot.step for snapshot in snapshots]


def test_a_save_that_loses_objects_in_mid_write_fails_and_displaces_nothing(store):
    first, second = saved(store, [1, 2], "models")
    with contextlib.closing(ByHand(store, "run", keep_last=1)) as job:
        job.write(1, first)
        job.finish(1)
        assert not job.failure(1)
        for count, delete in enumerate(DELETIONS.values(), 2):
            job.write(count, second)
            delete(job.folder(count))
            job.finish(count)
            assert "so the save is not whole" in job.failure(count)
            assert (whole_steps(store), debris_in(store)) == ([1], [])


def test_a_save_on_s3_that_loses_a_shard_fails_and_displaces_nothing(s3_url, s3_proxy, s3_bucket):
    with Client("run", store=s3_url, keep_last=1) as client:
        first = client.save(state_at(1), step=1).wait()
        client.wait()
        held = s3_proxy.inject("stall", "PUT", "-000002/rank-00000/zarr.json", times=None)
        pending = client.save(state_at(2), step=2)
        eventually(lambda: held.hits)
        s3_bucket.remove(f"run/{keys.launch_of(first.id)}-000002/rank-00000/float32/c.0")
        s3_proxy.heal()
        with pytest.raises(SaveError, match=r"float32/c\.0 has been deleted"):
            pending.wait()
    assert (whole_steps(s3_url), debris_in(s3_url)) == ([1], [])


def test_saves_that_begin_and_end_in_any_order_are_whole_or_fail(store):
    models = saved(store, [1, 2, 3], "models")
    orders = itertools.product(itertools.permutations([1, 2, 3]), [(1, 2, 3), (3, 2, 1)])
    for number, (begun, finished) in enumerate(orders):
        with contextlib.closing(ByHand(store, run := f"run-{number}")) as job:
            for count in begun:
                job.write(count, models[count - 1])
            for count in finished:
                job.finish(count)
            failures = {count: job.failure(count) for count in (1, 2, 3)}
        assert all("overtaken" in failure for failure in filter(None, failures.values()))
        assert not failures[3] and (begun[0] > 1 or not any(failures.values()))
        assert (whole_steps(store, run), debris_in(store, run)) == ([n for n in failures if not failures[n]], [])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_commit_never_follows_a_later_one_of_its_launch(restarted):
    ledger = new_launch(repository := Repository(MemoryStore()))
    document = write_part(ledger, 1, step=1)
    commit(ledger, 2, step=2)
    with pytest.raises(SaveError, match=f"overtaken by a later save of this job, run@{ledger.id(2)}"):
        commit(StoredSaves(repository, "run", ledger.launch) if restarted else ledger, 1, 1, document)
    assert sound_steps(repository) == [2]


class Died(BaseException):
    pass


def die():
    raise Died


@pytest.mark.parametrize("deleter", ["sweep", "remove"])
def test_a_commit_that_lands_in_a_deletion_that_dies_is_whole_or_absent(deleter):
    """The commit has passed its first look. It lands before each request of the deletion, which dies at each later."""

    class Landing(Interleaved):
        """Holds the commit back until `land`."""

        def publish(self, key, data):
            if re.fullmatch(r"run/0001-[^/]+/zarr\.json", key):
                waiting.set()
                assert go.wait(PATIENCE)
            super().publish(key, data)

    def land():
        go.set()
        outcomes.add(type(writer.exception()))
        store.at, store.meanwhile = dies_after, die

    outcomes, left = set(), set()
    with ThreadPoolExecutor(1) as pool:
        for lands_at in itertools.count():
            for dies_after in itertools.count():  # noqa: B007
                repository, waiting, go = Repository(store := Landing()), threading.Event(), threading.Event()
                old = new_launch(repository)
                writer = pool.submit(commit, old, 1, 1)
                assert waiting.wait(PATIENCE)
                if deleter == "sweep":
                    commit(new_launch(repository), 1, step=2)
                store.at, store.meanwhile, died = lands_at, land, True
                with contextlib.suppress(Died):
                    removal.sweep(repository, "run") if deleter == "sweep" else removal.remove(
                        repository, "run", old.id(1)
                    )
                    died = False
                if not (landed := go.is_set()):
                    store.at = None
                    land()
                store.at = None
                left.add(1 in sound_steps(repository))
                if not died:
                    break
            if not landed:
                break
    assert left == {True, False} and outcomes == {SaveError} | ({type(None)} if deleter == "remove" else set())


def test_a_shard_that_goes_before_the_commit_is_written_fails_the_save():
    for at in itertools.count():
        ledger = new_launch(repository := Repository(store := Interleaved()))
        document, early = write_part(ledger, 1, step=1), []

        def delete():
            early.append(keys.commit_key("run", ledger.id(1)) not in store.objects)  # noqa: B023
            store.delete([f"run/{ledger.id(1)}/rank-00000/int64/c.0"])  # noqa: B023

        store.at, store.meanwhile = at, delete
        try:
            commit(ledger, 1, 1, document)
        except SaveError:
            assert sound_steps(repository) == []
        else:
            assert early == [False] and at > 3
            break


def test_an_object_that_a_stale_listing_lacks_fails_no_save():
    class Stale(MemoryStore):
        def walk(self, folder):
            return {key: size for key, size in super().walk(folder).items() if not key.endswith("c.0")}

    ledger = new_launch(repository := Repository(Stale()))
    for step in (1, 2):
        commit(ledger, step, step)
    assert [each.step for each in removal.prune(repository, "run", Policy(keep_last=1))] == [1]
    assert not repository.found_damaged("run")


def test_debris_goes_from_a_full_disk():
    class Full(MemoryStore):
        def publish(self, key, data):
            raise StoreError("No space left on device")

    dead = new_launch(repository := Repository(MemoryStore()))
    write_part(dead, 1, step=1)
    kept = commit(new_launch(repository), 1, step=2)
    full = Repository(Full(repository.store.objects))
    assert removal.sweep(full, "run") == [dead.id(1)] and full.ids("run") == [kept.id]


@pytest.mark.parametrize("lost", ["rank-00000/int64/c.0", "rank-00000/zarr.json"])
def test_a_snapshot_that_has_lost_an_object_since_its_commit_displaces_nothing(lost):
    ledger = new_launch(repository := Repository(MemoryStore()))
    ids = [commit(ledger, step, step).id for step in (1, 2, 3, 4)]
    repository.store.delete([f"run/{id}/{lost}" for id in ids[2:]])
    assert [each.step for each in removal.prune(repository, "run", Policy(keep_last=1), dry_run=True)] == [1, 3]
    assert not repository.found_damaged("run")
    assert [each.step for each in removal.prune(repository, "run", Policy(keep_last=1))] == [1, 3]
    assert repository.found_damaged("run") == {ids[3]}


def test_a_damaged_snapshot_takes_no_place_and_goes_in_its_turn(store):
    repository = repository_of(store)
    with Client("run", store=store, keep_last=2) as client:
        _, second = (client.save(state_at(step), step=step).wait() for step in (1, 2))
    repository.record_damage("run", second.id)
    with Client("run", store=store, keep_last=2) as client:
        client.restore(state_at(0), 1)
        for step, left in {3: [1, 2, 3], 4: [3, 4]}.items():
            client.save(state_at(step), step=step)
            client.wait()
            assert listed("run", store) == left
    repository.record_damage("run", second.id)
    assert not repository.found_damaged("run")


def test_verify_records_damage_until_the_snapshot_is_mended(store, tmp_path):
    saved(store, [1, 2, 3, 4], best="loss:min")
    ckptd("cp", "run", "--all", "--to", tmp_path / "mirror", store=store)
    shards = [folder_of(f"run@{step}", store) / "rank-00000/float32/c.0" for step in (1, 4)]
    for shard in shards:
        flip(shard, 4096)
    ckptd("verify", store=store, code=4)
    ckptd("verify", "--structure", store=store)
    assert listed("run", store, "damaged") == [True, False, False, True]
    assert ckptd("ls", "run", store=store).out.count("damaged") == 2
    assert ckptd("prune", "run", "--keep-last", 1, "--json", store=store).json["removed"] == []

    shutil.copy(Path(tmp_path, "mirror", shards[0].relative_to(store)), shards[0])
    ckptd("verify", "run@1", store=store)
    ckptd("cp", "run@4", "--to", store, store=tmp_path / "mirror")
    ckptd("prune", "run", "--keep-last", 1, store=store)
    assert whole_steps(store) == [1, 4] and listed("run", store, "damaged") == [False, False]


def test_a_store_that_refuses_the_record_of_damage_is_no_error(caplog):
    class ReadOnly(MemoryStore):
        def publish(self, key, data):
            raise StoreError("Read-only file system")

    id = commit(ledger := new_launch(Repository(MemoryStore())), 1, step=1).id
    Repository(ReadOnly(ledger.store.objects)).record_damage("run", id)
    assert f"could not record that run@{id} is damaged: Read-only file system" in caplog.messages


def test_a_run_that_is_removed_under_its_job_is_no_fresh_start(store):
    with Client("run", store=store) as client:
        client.save(state_at(1), step=1)
        client.wait()
        ckptd("rm", "run", "--all", "--yes", store=store)
        with pytest.raises((DamageError, StoreError), match="run"):
            client.restore(state_at(0))
        with pytest.raises(SaveError, match="has been deleted"):
            client.save(state_at(2), step=2).wait()
    assert repository_of(store).store.walk("run") == {}
    with Client("run", store=store) as client:
        assert client.restore(state_at(0)) is None


@pytest.mark.parametrize("restores", [False, True])
def test_a_job_whose_snapshots_are_removed_one_by_one_does_not_start_afresh(store, restores):
    saved(store, [1] * restores)
    with Client("run", store=store) as client:
        client.restore(state_at(0)) or client.save(state_at(1), step=1).wait()
        ckptd("rm", "run@1", "--yes", store=store)
        with pytest.raises(NotFoundError, match="every snapshot of run 'run' has been deleted"):
            client.restore(state_at(0))
