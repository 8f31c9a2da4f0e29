"""What a save's copy needs of the daemon, and hears from it."""

import torch

from ckptd_client import Client, load
from ckptd_client.save import capture
from support.daemons import daemon_of, frozen
from support.jobs import eventually
from support.states import assert_same, frozen_copy, train, trained


def test_a_frozen_daemon_holds_up_no_optimizer_step(store):
    state = trained(width=1024)
    expected = frozen_copy(state)
    with Client("run", store=store) as client:
        pid = daemon_of(store).pid
        pending = client.save(state, step=1)
        with frozen(pid):
            train(state["model"], state["optimizer"], 2)
        assert_same(load(str(pending.wait()), store=store), expected)


def test_the_daemon_tells_of_a_backlog_only_when_it_has_one(store, monkeypatch):
    def stage(*arguments, real=capture.Capture._stage, **options):
        backlogs.append((response := real(*arguments, **options)).backlog)
        return response

    monkeypatch.setattr(capture.Capture, "_stage", stage)
    backlogs = []
    with Client("run", store=store, keep_last=1) as client:
        for step in range(3):
            client.save({"weights": torch.ones(1)}, step=step).wait()
        assert backlogs and not any(backlogs)
        large = {"weights": torch.ones(32 << 20)}
        # The daemon keeps up with a trainer that a busy machine holds back.
        eventually(lambda: client.save(large, step=3).wait() and any(backlogs))
