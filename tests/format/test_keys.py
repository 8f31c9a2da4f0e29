"""Names and refs, hostile ones included."""

from pathlib import Path

import numpy as np
import pytest

from ckptd import StoreError, UsageError
from ckptd.format import limits
from ckptd.format.keys import Ref
from ckptd.repository import Repository, removal
from ckptd_client import Client, load
from support.memory import MemoryStore, commit, new_launch
from support.steps import files_below, repository_of, resumed_step, state_at

BAD_NAMES = [
    "",
    ".",
    "..",
    "../up",
    "/tmp/up",
    "a/b",
    "a\\b",
    "*",
    "r?n",
    "[r]un",
    "-rf",
    ".tags",
    "a b",
    "a\nb",
    "a@b",
]
BAD_NAMES += ["a\0b", "\x1b[2J", "\udcff", "s3://bucket", "x" * (limits.NAME + 1), None, 7, Path("run")]


def test_bad_names_and_unwritable_stores_are_refused_and_change_nothing(tmp_path, store, folders):
    (tmp_path / "file").write_text("mine")
    before, repository = files_below(tmp_path), repository_of(store)
    snapshot = repository.resolve(Ref("run"))
    for name in BAD_NAMES:
        with pytest.raises(UsageError, match="is not a run name") as raised:
            Client(name, store=store)
        assert str(raised.value).isprintable()
        with pytest.raises(UsageError, match="is not a run name"):
            removal.remove(repository, name, snapshot.id)
        with pytest.raises(UsageError, match="is not a tag name"):
            repository.tag(snapshot, name)
        if isinstance(name, str):
            with pytest.raises(UsageError):
                load(f"run@{name}", store=store)
            with pytest.raises(UsageError, match="is not a snapshot id"):
                removal.remove(repository, "run", name)
    for name in ("latest", "best", "12", snapshot.id):
        with pytest.raises(UsageError, match="cannot be a tag"):
            repository.tag(snapshot, name)
    with pytest.raises(StoreError, match=f"cannot create {tmp_path}/file/store: Not a directory"):
        Client("run", store=tmp_path / "file" / "store")
    assert files_below(tmp_path) == before
    assert repository.runs() == ["run"]


def test_names_that_people_use_work(store):
    names = ["gpt2_lr=3e-4,bs=8+ema.v2", "模型-é", "x" * limits.NAME]
    for step, name in enumerate(names):
        with Client(name, store=store) as client:
            repository_of(store).tag(client.save(state_at(step), step=step).wait(), name)
            assert resumed_step(client, name) == step
    assert repository_of(store).runs() == sorted(names)


def test_a_ref_is_any_whole_number_or_a_snapshot():
    repository = Repository(MemoryStore())
    snapshot = repository.snapshot("run", commit(new_launch(repository), 1, step=3).id)
    refs = [Ref.within("run", each) for each in (3, "3", np.int64(3), np.array(3), snapshot)] + [Ref.parse(snapshot)]
    assert [repository.resolve(ref) for ref in refs] == [snapshot] * 6
    for selector in (True, np.True_, 3.0, np.array(3.0), None, snapshot):
        with pytest.raises(UsageError, match=r"names no snapshot|not a snapshot of run 'other'"):
            Ref.within("other", selector)
