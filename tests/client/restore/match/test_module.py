"""What a module gets from a snapshot, however it holds its tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

from ckptd.errors import MismatchError, UnsupportedError
from support.states import assert_same, frozen_copy, make_model, train, with_adam

pytestmark = pytest.mark.filterwarnings("ignore")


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


def test_a_graph_built_before_a_restore_cannot_use_the_new_weights(runs):
    model = make_model()
    loss = model(torch.ones(8)).sum()
    runs.carry({"model": make_model(1)}, {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
