"""An import keeps out of a job's run, and in order within its own."""

import pytest

from ckptd import UsageError
from ckptd_client import Client, load_into
from ckptd_client.importing import import_checkpoint
from support.states import frozen_copy, make_model, trained


def test_an_import_does_not_disturb_a_job(file, store):
    state = trained()
    path = file(frozen_copy(state) | {"step": 1000})
    with Client("run", store=store) as client:
        for step in (1, 2):  # the first time, the job has not saved yet
            with pytest.raises(UsageError, match=r"a job has used run 'run'.*--force"):
                import_checkpoint(path, "run", store=store)
            client.save(state, step=step).wait()
        assert client.restore(state).step == 2
    import_checkpoint(path, "run", store=store, force=True)
    assert load_into(state, "run", store=store).step == 1000


def test_a_run_takes_many_imports_in_order(file, store):
    path = file(make_model().state_dict())
    with pytest.raises(UsageError, match="not an item name"):  # a failed one is not taken for a job
        import_checkpoint(path, "run", store=store, item="a/b")
    for step in (200, 1000):
        import_checkpoint(path, "run", store=store, step=step)
    with pytest.raises(UsageError, match=r"step 300.*further along \(step 1000\)"):
        import_checkpoint(path, "run", store=store, step=300)
    assert load_into({"model": make_model()}, "run", store=store).step == 1000
