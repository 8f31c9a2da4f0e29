"""Which item goes where, and that nothing changes unless the whole match is good."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ckptd.errors import MismatchError, UnsupportedError
from ckptd_client import Loader
from support.jobs import run_alone
from support.states import assert_same, compiled, frozen_copy, make_model, trained, with_adam

pytestmark = pytest.mark.filterwarnings("ignore")


def test_ready_made_state_dicts_and_live_objects_stand_for_each_other(runs):
    saved = trained()
    ready = frozen_copy(saved | {"model": nn.DataParallel(compiled(saved["model"]))})
    notes = runs.carry(ready, live := trained(1))
    assert "dropped wrapper names" in notes
    assert "matched by position" in notes
    assert_same(frozen_copy(live), frozen_copy(saved))
    for name in saved:
        runs.carry(saved | {name: saved[name].state_dict()}, live := trained(1))
        assert_same(frozen_copy(live), frozen_copy(saved))
        runs.carry(saved, live := trained(1) | {name: None})
        assert_same(frozen_copy(live), frozen_copy(saved))


def headed(seed, classes=4, name="head"):
    return with_adam(nn.ModuleDict({"body": make_model(seed), name: nn.Linear(4, classes)}))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: headed(1, 9), {}, r"(?s)head\.weight has shape \(9, 4\).*\(4, 4\).*head\.bias has shape \(9,\)"),
        (lambda: headed(1, 9), {"strict": False}, r"head\.weight has shape"),
        (lambda: headed(1, name="top"), {}, r"(?s)not in the snapshot: model/top\.weight.*not here: model/head\."),
        (lambda: {"model": nn.Linear(1, 1)}, {"strict": False}, "nothing in model matches"),
        (lambda: {"absent": 1}, {"strict": False}, "no item 'absent'"),
        (lambda: {"count": nn.Linear(1, 1)}, {}, "nothing in count matches"),
        (lambda: {"count": trained()["optimizer"]}, {}, "count is an optimizer here"),
        (lambda: {"optimizer": torch.optim.SGD(headed(1)["model"].parameters())}, {}, "SGD here.*saved as Adam"),
        (lambda: {"loader": Loader(range(9), 2)}, {}, "loader"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(runs, change, options, message):
    run = runs.save(headed(0) | {"count": 5, "noise": torch.Generator().manual_seed(1), "loader": Loader(range(8), 2)})
    noise = torch.Generator()
    live = headed(1) | {"count": 0} | change()
    before = frozen_copy(live), noise.get_state(), torch.get_rng_state()
    for restore in (runs.restore, runs.load_into):
        with pytest.raises(MismatchError, match=message):
            restore(state := live | {"noise": noise}, run, **options)
        del state["noise"]
        assert_same((frozen_copy(state), noise.get_state(), torch.get_rng_state()), before)


@pytest.mark.parametrize(
    ("name", "options", "note"),
    [("head", {"exclude": ["model/head.*"]}, "excluded: model/head"), ("top", {"strict": False}, "model/top.weight")],
)
def test_warm_start_with_a_new_head(runs, name, options, note):
    saved, live = headed(0), headed(1, 9, name)
    expected, before = frozen_copy(saved), frozen_copy(live)
    run = runs.save(saved | {"ema": make_model()})
    torch.rand(1)
    streams = torch.get_rng_state()
    notes = runs.load_into(live, run, **options)
    assert note in notes
    assert "saved but not restored: ema" in notes
    assert torch.equal(torch.get_rng_state(), streams)
    for key, value in live["model"].state_dict().items():
        assert_same(value, (before if key.startswith(name) else expected)["model"][key])
    for index, value in live["optimizer"].state_dict()["state"].items():
        assert_same(value, (before if index >= 6 else expected)["optimizer"]["state"][index])


def test_only_some_optimizer_state_can_be_left_out(runs):
    saved, live = headed(0), with_adam(headed(1)["model"], steps=0)
    runs.carry(saved, live, exclude="optimizer/state/model/head.*")
    expected = frozen_copy(saved)
    del expected["optimizer"]["state"][6], expected["optimizer"]["state"][7]
    assert_same(frozen_copy(live), expected)


def test_exclude_reaches_into_dicts_and_says_when_it_is_idle(runs):
    live = {"config": {"lr": 2, "depth": 2}, "count": 2}
    notes = runs.carry({"config": {"lr": 1, "depth": 1}, "count": 1}, live, exclude=["config/lr", "count", "typo"])
    assert live == {"config": {"lr": 2, "depth": 1}, "count": 2}
    assert "exclude matches nothing: typo" in notes


def test_resuming_a_stateful_loader_draws_no_extra_random_number(runs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def go(loader, first, client=None):
        draws = []
        for epoch in range(first, 3):
            for batch in loader:
                draws.append((batch.item(), torch.rand(1).item()))
                if client:
                    client.save({"loader": loader}, step=len(draws), epoch=epoch)
        return draws

    with runs.client() as client:
        expected = go(StatefulDataLoader(range(2)), 0, client)
        for step in (1, 2, 3):
            resumed = client.restore(state := {"loader": StatefulDataLoader(range(2))}, step)
            assert go(state["loader"], resumed.epoch) == expected[step:]


def prepared_loaders(rank, runs):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepare(**options):
        options = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1, **options)
        return Accelerator(cpu=True, dataloader_config=options).prepare(DataLoader(range(12), 2, shuffle=True))

    saved, live, again = (prepare(use_stateful_dataloader=True) for _ in range(3))
    list(saved)
    next(batches := iter(saved))
    run = runs.save({"loader": saved})
    runs.restore({"loader": live}, run)
    runs.carry({"loader": live}, {"loader": again})
    expected = [list(batches), list(saved)]
    for loader in (live, again):
        assert_same([list(loader), list(loader)], expected)
    for call in (runs.save, lambda state: runs.restore(state, run)):
        with pytest.raises(UnsupportedError, match=r"loader is a DataLoader prepared by.*use_stateful_dataloader"):
            call({"loader": prepare()})


def test_a_loader_prepared_by_accelerate_resumes_or_is_refused_with_the_remedy(runs):
    run_alone(prepared_loaders, runs)
