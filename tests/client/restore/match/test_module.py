"""Modules are matched by the bare model's names, and nothing changes unless the whole match is good."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ckptd.errors import MismatchError, NotFoundError, UnsupportedError
from ckptd_client import Loader
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model, train, trained

pytest_plugins = ["support.runs"]

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(module):
    return torch.compile(module, backend=lambda graph, _: graph)  # like "eager", without a second of imports


WRAPPERS = [
    lambda net: net,
    nn.DataParallel,
    DistributedDataParallel,
    compiled,
    lambda net: DistributedDataParallel(compiled(net)),
    lambda net: compiled(DistributedDataParallel(net)),
]


def with_adam(model, steps=2):
    """Steps that need no forward pass, and are the same on every rank."""
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def every_pair(rank, runs, saving):
    with runs.client("pairs") as client:
        expected = [frozen_copy(with_adam(make_model(step))) for step in range(len(WRAPPERS))]
        for step, wrap in enumerate(WRAPPERS if saving else ()):
            client.save(with_adam(wrap(make_model(step))), step=step)
        # Before wrapping, the restore is the same for every wrapper, so those take turns.
        pairs = [(step, wrap, True) for step, wrap in enumerate(reversed(WRAPPERS))]
        targets = WRAPPERS if torch.distributed.get_world_size() < 3 else WRAPPERS[-1:]
        for step, wrap, before in [*pairs, *itertools.product(range(len(WRAPPERS)), targets, [False])]:
            net = make_model(99)
            state = with_adam(net if before else wrap(net), steps=0)
            notes = client.restore(state, step, rng=False).notes
            if before:
                wrap(net)
            assert_same((frozen_copy(state | {"model": net}), notes), (expected[step], []))


def test_every_wrapper_restores_into_every_other_from_two_ranks_to_one_and_three(runs):
    run_ranks(every_pair, 2, runs, True)
    for world_size in (1, 3):
        run_ranks(every_pair, world_size, runs, False)
    for step in range(len(WRAPPERS)):
        assert_same(runs.load(f"pairs@{step}"), frozen_copy(with_adam(make_model(step))))


def test_wrappers_at_any_depth(runs):
    def wrapped(seed, *wraps):
        blocks = [make_model(seed + index) for index in range(3)]
        model = nn.Sequential(*(wrap(block) for wrap, block in zip(wraps, blocks, strict=True)))
        return with_adam(checkpoint_wrapper(model) if seed else model), nn.Sequential(*blocks)

    saved, bare = wrapped(0, checkpoint_wrapper, compiled, lambda block: compiled(checkpoint_wrapper(block)))
    live, net = wrapped(7, nn.DataParallel, lambda block: checkpoint_wrapper(compiled(block)), checkpoint_wrapper)
    run, expected = runs.save(saved), frozen_copy(saved | {"model": bare})
    assert runs.restore(live, run) == ""
    assert_same(frozen_copy(live | {"model": net}), expected)
    assert_same(runs.load(run), expected)


def children_named_module(rank, runs):
    def build(seed):
        return nn.ModuleDict({"module": make_model(seed), "attn_module": make_model(seed + 1)})

    net = build(0)
    average = AveragedModel(model := DistributedDataParallel(net))
    for _ in range(3):
        average.update_parameters(with_adam(model)["model"])
    runs.save({"model": model, "average": average, "ready": model.state_dict()}, "named")
    live = {"model": build(5), "average": AveragedModel(build(6)), "ready": build(7)}
    assert "module.module.0.weight -> module.0.weight" in runs.restore(live, "named")
    assert_same([live["model"].state_dict(), live["ready"].state_dict()], [net.state_dict()] * 2)
    assert_same(live["average"].module.state_dict(), average.module.module.state_dict())
    assert live["average"].n_averaged == 3


def test_only_true_wrappers_vanish(runs):
    run_ranks(children_named_module, 2, runs)


def test_names_never_collapse_into_one(runs):
    model = nn.DataParallel(nn.Linear(2, 2))
    model.weight = nn.Parameter(torch.ones(1))
    with pytest.raises(UnsupportedError, match="two tensors that are both weight"):
        runs.save({"model": model})
    ready = {"module.weight": torch.ones(2, 2), "weight": torch.zeros(2, 2)}
    with pytest.raises(MismatchError, match=r"not here: model/module\.weight"):
        runs.carry({"model": ready}, {"model": nn.Linear(2, 2, bias=False)})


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


def language_model(seed, tied):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(512, 128), nn.Linear(128, 512, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights(runs):
    saved = with_adam(language_model(0, True))
    with runs.client() as client:
        assert client.save({"model": saved["model"]}, step=1).wait().bytes < 1.5 * saved["model"][0].weight.nbytes
    runs.restore({"model": (untied := language_model(1, False))}, client.run)
    assert_same(untied.state_dict(), saved["model"].state_dict())
    assert untied[0].weight.data_ptr() != untied[1].weight.data_ptr()

    runs.carry(saved, live := with_adam(language_model(1, True)))
    assert live["model"][0].weight is live["model"][1].weight
    assert_same(frozen_copy(live), frozen_copy(saved))

    one_name = {"model": {"0.weight": untied[0].weight.detach()}}
    assert "tied to in model: 1.weight" in runs.carry(one_name, {"model": live["model"]})
    runs.carry({"model": untied}, {"model": (tied := language_model(2, True))})
    with pytest.raises(MismatchError, match=r"model/0\.weight and model/1\.weight are one tied tensor"):
        runs.carry({"model": language_model(3, False)}, {"model": tied})
    assert_same(tied.state_dict(), saved["model"].state_dict())


def rotary(seed=0):
    model = make_model(seed)
    model.register_buffer("table", torch.ones(3), persistent=False)
    return model


def test_no_meta_tensor_is_left_behind_a_success(runs):
    run = runs.save({"model": rotary()})
    with torch.device("meta"):
        model = rotary()
    with pytest.raises(MismatchError, match=r"(?s)meta device.*table"):
        runs.restore({"model": model}, run)
    assert "non-persistent buffers of model" in runs.restore({"model": model.to_empty(device="cpu")}, run)
    assert_same(model.state_dict(), rotary().state_dict())
    model.append(nn.Linear(1, 1, device="meta"))
    for options in ({"strict": False}, {"exclude": "model/5.*"}):
        with pytest.raises(MismatchError, match=r"meta device.*5\.weight"):
            runs.restore({"model": model}, run, **options)


def test_lazy_modules_are_sized_from_the_snapshot(runs):
    def lazy():
        return with_adam(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), steps=0)

    with pytest.raises(UnsupportedError, match=r"model/0\.weight.*forward pass"):
        runs.save(lazy())
    saved, live = lazy(), lazy()
    train(*saved.values(), 2)
    run = runs.save(saved)
    train(*saved.values())
    runs.restore(live, run)
    train(*live.values())
    assert_same(frozen_copy(live), frozen_copy(saved))


class Unusual(nn.Module):
    """It has extra state, and hooks that rename one tensor and convert another."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.inner, self.halved = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))
        self.extra = {"seed": (seed,), "table": torch.randn(seed + 1)}
        self.register_state_dict_post_hook(Unusual.outward)
        self.register_load_state_dict_pre_hook(Unusual.inward)

    def outward(self, state, prefix, _):
        state[f"{prefix}outer"] = state.pop(f"{prefix}inner")
        state[f"{prefix}halved"] = state[f"{prefix}halved"].detach() / 2

    def inward(self, state, prefix, *_):
        state[f"{prefix}inner"], state[f"{prefix}halved"] = state.pop(f"{prefix}outer"), state[f"{prefix}halved"] * 2

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def with_sparse_buffers(seed):
    model = make_model(seed)
    model.register_buffer("coo", torch.eye(4).tril(seed).cumsum(seed).mul(seed + 1).to_sparse())
    model.register_buffer("csr", torch.ones(4, 4).tril(seed).to_sparse_csr())
    return model


def observed(seed):
    """Observers size their buffers at their first forward pass."""
    model = make_model(seed)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    if not seed:
        model(torch.randn(6, 8))
    return model


def sharing_memory(seed):
    model = nn.ParameterList([torch.full((3,), float(seed)) for _ in range(2)])
    model[1].data = model[0].data
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: nn.Sequential(Unusual(seed)),
        lambda seed: nn.utils.parametrizations.weight_norm(make_model(seed)[0]),
        lambda seed: nn.utils.spectral_norm(make_model(seed)[0]),
        lambda seed: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last if seed else torch.contiguous_format),
        lambda seed: nn.LSTM(2, 3),
        with_sparse_buffers,
        observed,
        sharing_memory,
    ],
)
def test_modules_with_state_of_their_own_making(runs, build):
    saved, live = with_adam(build(0)), with_adam(build(1), steps=0)
    for index, state in enumerate(saved["optimizer"].state.values()):
        state["exp_avg"] += index
    assert runs.carry(saved, live) == ""
    assert_same(*({name: item.state_dict() for name, item in state.items()} for state in (live, saved)))


def test_quantized_modules(runs):
    saved, live = (quantization.quantize_dynamic(make_model(seed)).eval() for seed in (0, 1))
    assert runs.carry({"model": saved}, {"model": live}) == ""
    assert_same(live(torch.ones(2, 8)), saved(torch.ones(2, 8)))


def test_a_live_module_keeps_its_dtype_and_its_optimizer_can_step(runs):
    saved, live = with_adam(make_model()), with_adam(make_model(1).bfloat16(), steps=0)
    notes = runs.carry(saved, live)
    assert "cast to the dtype that model has here" in notes
    assert "optimizer" in notes
    assert_same(live["model"].state_dict(), copy.deepcopy(saved["model"]).bfloat16().state_dict())
    live["model"](torch.ones(8).bfloat16()).sum().backward()
    live["optimizer"].step()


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


def test_load_takes_the_items_named(runs):
    run = runs.save(state := trained())
    assert_same(runs.load(run, items="model"), {"model": state["model"].state_dict()})
    with pytest.raises(NotFoundError, match="no item ema; it has model, optimizer"):
        runs.load(run, items=["model", "ema"])


def test_a_graph_built_before_a_restore_cannot_use_the_new_weights(runs):
    model = make_model()
    loss = model(torch.ones(8)).sum()
    runs.carry({"model": make_model(1)}, {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
