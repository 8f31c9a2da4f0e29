import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.serialization import safe_globals

from ckptd.errors import MismatchError
from ckptd.reading.catalog import find
from support.cli import ckptd
from support.jobs import run_ranks
from support.states import assert_same
from support.subclasses import Scaled, scaled, taken_apart


class Layout:
    def __init__(self, order):
        self.order = order


class Turned(Scaled):
    """Its codes are stored transposed."""

    def __new__(cls, codes, scale, context=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape[::-1], dtype=torch.float32)

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        tensor = torch.Tensor._make_wrapper_subclass(cls, size, dtype=torch.float32)
        tensor.__init__(inner["codes"], inner["scale"], context)
        return tensor


def holding(weight, buffer):
    model = nn.Module()
    model.weight = model.tied = nn.Parameter(weight, requires_grad=False)
    model.register_buffer("buffer", buffer)
    return model


def nested(seed):
    return Scaled(scaled(seed, rows=2).codes, scaled(seed + 1, rows=1, context=(torch.int8, torch.device("cpu"))))


def test_a_module_is_filled_in_place_without_building_its_classes(runs):
    saved, live = (holding(scaled(seed, context={"layout": Layout("rows")}), nested(seed)) for seed in (0, 5))
    weight, codes = live.weight, live.weight.codes
    assert runs.carry({"model": saved}, {"model": live}) == ""
    assert live.weight is weight and weight.codes is codes
    assert_same(
        taken_apart([codes, weight.scale, live.buffer]),
        taken_apart([saved.weight.codes, saved.weight.scale, saved.buffer]),
    )


def test_another_context_is_taken_on_if_the_class_is_trusted(runs):
    saved, live = (holding(scaled(seed, context=[Layout(seed), Layout]), None) for seed in (0, 5))
    run, before = runs.save({"model": saved}), live.weight.codes.clone()
    with pytest.raises(MismatchError, match=r"model/weight is a .*Scaled, which torch.load would not build here"):
        runs.restore({"model": live}, run)
    assert_same(live.weight.codes, before)
    with safe_globals([Scaled]):
        assert "had another context here" in runs.restore({"model": live}, run)
    assert isinstance(live.weight, nn.Parameter) and (live.weight.context[0].order, live.weight.context[1]) == (
        0,
        Layout,
    )
    assert_same([live.weight.codes, live.weight.largest], [saved.weight.codes, saved.weight.largest])


def test_values_are_built_only_of_trusted_classes_and_otherwise_come_as_their_parts(runs):
    saved = {"nested": nested(0), "parameter": nn.Parameter(tied := scaled(2)), "ties": [tied, tied]}
    run = runs.save({"value": saved})
    assert find(run, runs.store)[1].commit.needs == ["subclass"]
    state = {"value": None}
    assert "comes back as a dict of its inner tensors" in runs.restore(state, run)
    assert_same(state["value"]["parameter"], {"codes": tied.codes, "scale": tied.scale, "context": None})
    with safe_globals([Scaled]):
        loaded = runs.load(run)["value"]
    assert_same(taken_apart(loaded), taken_apart(saved))
    assert loaded["ties"][0] is loaded["ties"][1] and loaded["ties"][0].largest == tied.largest
    assert isinstance(loaded["parameter"], nn.Parameter) and loaded["parameter"].requires_grad


def test_a_fresh_optimizer_gets_its_state_and_the_parameters_that_it_alone_holds(runs):
    def build(seed):
        return torch.optim.SGD([nn.Parameter(scaled(seed))], momentum=0.9)

    saved, live = build(0), build(1)
    (old,), (new,) = (each.param_groups[0]["params"] for each in (saved, live))
    saved.state[old] = {"momentum_buffer": scaled(3), "plain": torch.rand(6, 8)}
    run = runs.save({"optimizer": saved, "loss": torch.ones(2)})
    with pytest.raises(MismatchError, match=r"momentum_buffer is a .*add_safe_globals"):
        runs.restore({"optimizer": live}, run)
    with safe_globals([Scaled]):
        runs.restore({"optimizer": live}, run)
    assert_same(taken_apart([new, live.state[new]]), taken_apart([old, saved.state[old]]))


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (scaled(0), torch.zeros(6, 8), "is a Parameter of torch.float32 here, but was saved as a Scaled"),
        (torch.zeros(6, 8), scaled(0), "is a Scaled here, but was saved as a plain tensor"),
        (scaled(0), scaled(0, rows=3), r"has shape \(3, 8\), but was saved with \(6, 8\)"),
    ],
    ids=["quantized", "plain", "shape"],
)
def test_another_kind_of_weight_is_a_mismatch(runs, saved, live, message):
    with pytest.raises(MismatchError, match=f"model/weight {message}"):
        runs.carry({"model": holding(saved, None)}, {"model": holding(live, None)})


def test_a_nan_in_an_inner_tensor_makes_the_snapshot_unhealthy(runs):
    weight = nn.Parameter(scaled(0))
    weight.scale[2] = torch.nan
    assert find(runs.save({"weight": weight}), runs.store)[1].commit.nan == ["weight/scale"]


def sharded(whole, mesh, placements, own_scale=False):
    pattern = torch.distributed.tensor.distribute_tensor(whole.codes, mesh, placements)
    codes, scale = pattern.to_local(), whole.scale
    if Shard(0) in placements:
        scale = torch.distributed.tensor.distribute_tensor(scale, mesh, placements).to_local()
    local = Scaled(codes, scale.max() if own_scale else scale.clone())
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def on_meshes(rank, runs):
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (grid, [Replicate(), Shard(0)]), (line, [Replicate()])]
    whole = scaled(0, rows=7)
    for index, layout in enumerate(layouts):
        run = runs.save(
            {"model": holding(sharded(whole, *layout), None), "value": sharded(whole, *layout)}, f"mesh{index}"
        )
        for other in (layout, layouts[index - 1]):
            state = {
                "model": holding(sharded(scaled(1, rows=7), *other), None),
                "value": sharded(scaled(2, rows=7), *other),
            }
            with safe_globals([Scaled]):
                runs.load_into(state, run)
            assert_same(taken_apart([state["model"].weight, state["value"]]), taken_apart([sharded(whole, *other)] * 2))
    run = runs.save({"model": holding(sharded(whole, *layouts[0], own_scale=True), None)}, "apart")
    live = holding(sharded(scaled(1, rows=7), *layouts[2], own_scale=True), None)
    before = taken_apart(live.weight)
    with pytest.raises(MismatchError, match=r"model/weight .*cannot be joined without dequantizing"):
        runs.restore({"model": live}, run)
    assert_same(taken_apart(live.weight), before)
    never_guessed(runs, line, grid)


def never_guessed(runs, line, grid):
    """Each of four shards lies within one saved one, and the class would take what a wrong cut gave it."""

    def placed(mesh, rows):
        return scaled(0, rows, {"first_row": mesh.get_local_rank(mesh.ndim - 1) * rows})

    def square(_, rows):
        return Turned(torch.zeros(8, rows, dtype=torch.int8), torch.ones(1, 1))

    def model(shard, mesh, placements, rows):
        return holding(DTensor.from_local(shard(mesh, rows), mesh, placements, shape=(8, 8), stride=(8, 1)), None)

    for name, (shard, placements, rows, reason) in {
        "placed": (placed, [Replicate(), Shard(0)], 4, "different contexts"),
        "sized": (
            lambda _, rows: scaled(0, rows, torch.Size([rows, 8])),
            [Replicate(), Shard(0)],
            4,
            "holds the shape",
        ),
        "square": (square, [Replicate(), Replicate()], 8, r"codes would have the shape \(2, 8\)"),
    }.items():
        runs.save({"model": model(shard, grid, placements, rows)}, name)
        with safe_globals([Scaled, Turned]), pytest.raises(MismatchError, match=reason):
            runs.load_into({"model": model(shard, line, [Shard(0)], 2)}, name)


def test_shards_are_cut_and_joined_where_that_is_exact(runs, tmp_path):
    run_ranks(on_meshes, 4, runs)
    for index in range(4):
        runs.load_into({"model": (live := holding(scaled(1, rows=7), None))}, f"mesh{index}")
        with safe_globals([Scaled]):
            assert_same(
                taken_apart([live.weight, runs.load(f"mesh{index}")["value"]]), taken_apart([scaled(0, rows=7)] * 2)
            )
    with pytest.raises(MismatchError, match="cannot be joined"):
        runs.load("apart")
    with pytest.raises(MismatchError, match=r"model/weight .*different contexts"):
        runs.load("placed")
    assert runs.load("placed", rank=1)["model"]["weight"]["context"] == {"first_row": 4}
    assert "different contexts" in ckptd("export", "placed", tmp_path / "a.pt", store=runs.store, code=1).err
    assert "shards of [7, 8]" in ckptd("show", "mesh2", "--path", "model", store=runs.store).out
    ckptd("verify", "mesh2", store=runs.store)


def test_the_commands_show_compare_and_export_the_parts(runs, tmp_path):
    def command(*words, code=0):
        result = ckptd(*words, store=runs.store, code=code)
        return result.out + result.err

    old, new = (runs.save({"model": holding(scaled(seed, context=[seed]), nested(0))}) for seed in (0, 1))
    assert all(text in command("show", old, "--path", "model") for text in ("Scaled float32 [6, 8]", "int8 [6, 8]"))
    changes = command("diff", old, new)
    assert "model/weight/codes" in changes and "model/weight/context" in changes and "buffer" not in changes
    command("verify", old)
    assert "export a .pt" in command("export", old, tmp_path / "model.safetensors", code=2)
    assert "dict of its inner tensors" in command("export", old, tmp_path / "model.pt", "--item", "model")
    assert_same(torch.load(tmp_path / "model.pt")["weight"]["codes"], scaled(0).codes)
