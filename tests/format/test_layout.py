"""For any mesh and rule, the parts' pieces cover each tensor once, and a reader is sent to those that it needs."""

import math
import random

import numpy as np
import pytest

from ckptd.format.boxes import Box
from ckptd.format.layout import Layout, Structure
from ckptd.format.meshes import Mesh, as_runs, ranks_in
from ckptd.format.metadata import Rule, Table, Tensor


def random_layouts(chance):
    axes = tuple(chance.randint(1, 4) for _ in range(chance.randint(1, 3)))
    ranks = chance.sample(range(100), math.prod(axes))
    table = Table({}, [])
    for row in range(3):
        cutting = chance.sample(range(len(axes)), chance.randint(0, len(axes)))
        mesh = Mesh(axes, tuple((axis, chance.randrange(2)) for axis in cutting))
        kind = chance.choice(["plain", "flat" if len(cutting) == 1 else "plain", "interleaved"])
        if kind == "interleaved":
            mesh = Mesh(axes, mesh.splits, tuple(chance.randint(1, 3) for _ in cutting))
        if kind == "flat":
            mesh = Mesh(axes, ((cutting[0], 0),))
        table.rows.append(Rule(mesh, chance.randint(1, len(mesh.replicas))))
        for index in range(chance.randint(1, 4)):
            shape = tuple(chance.randint(0, 7) for _ in range(chance.randint(2, 3)))
            flat = None
            if kind == "flat":
                shape, offset = shape[: chance.randint(0, 3)], chance.randint(0, 40)
                flat = offset, (offset + math.prod(shape)) // axes[cutting[0]] + chance.randint(1, 9)
            table.tensors[f"{row}/{index}"] = Tensor("float32", shape, row=row, flat=flat)
    structure = Structure(table)
    assert all(row.fits(len(ranks)) for row in structure.rows)
    return table.tensors, {rank: Layout(structure, rank, [as_runs(ranks)]) for rank in ranks}


@pytest.mark.parametrize("seed", range(150))
def test_pieces_fill_the_arrays_and_cover_the_tensors_and_any_box_is_found(seed):
    tensors, layouts = random_layouts(chance := random.Random(seed))
    for layout in layouts.values():
        stored = [range(at, at + box.size) for name in tensors for at, box in layout.pieces(name)]
        assert [index for each in stored for index in each] == list(range(layout.listed_at["float32"]))
    for name, tensor in tensors.items():
        owners, whole = np.full(tensor.shape, -1), Box.whole(tensor.shape)
        for rank, layout in layouts.items():
            for _, box in layout.pieces(name):
                assert (owners[box.slices(whole)] == -1).all()
                owners[box.slices(whole)] = rank
        assert (owners >= 0).all()
        any_layout = next(iter(layouts.values()))
        row, ranks = any_layout.structure.rows[tensor.row], ranks_in(any_layout.groups[0])
        sole = row.sole_holder(name, 0)
        alone = set(owners.flat) if len(set(owners.flat)) == 1 and not row.mesh.splits else set()
        assert alone == (set() if sole is None else {ranks[sole]})
        for _ in range(5 if whole.size else 0):
            start = tuple(chance.randrange(length) for length in tensor.shape)
            box = Box(start, tuple(chance.randint(1, n - a) for a, n in zip(start, tensor.shape, strict=True)))
            asked, needed = chance.choice(list(layouts.values())), set(owners[box.slices(whole)].flat)
            holders = asked.holders(name, box)
            assert len(holders) == len(set(holders))
            assert needed <= set(holders) <= set(asked.replicas(name, box))
            if len(asked.structure.rows[tensor.row].mesh.replicas) == 1:
                assert needed == set(holders)


@pytest.mark.parametrize(
    ("mesh", "flat"),
    [
        (Mesh((2,), ((0, 0),)), (1, 6)),  # the last element lies beyond both ranks
        (Mesh((2,)), (0, 6)),
        (Mesh((2,), ((0, 0),), (2,)), (0, 6)),
        (Mesh((2,), ((0, 0),), (2, 2)), None),
    ],
)
def test_a_rule_that_does_not_cover_its_tensors_does_not_fit(mesh, flat):
    table = Table({"a": Tensor("float32", (3, 4), row=0, flat=flat)}, [Rule(mesh, 1)])
    assert not Structure(table).rows[0].fits(2)


def test_a_table_is_sized_without_making_its_interleaved_boxes(monkeypatch):
    monkeypatch.delattr(Mesh, "_interleaved")
    table = Table({f"{n}": Tensor("float32", (n, n % 2), row=0) for n in range(5000, 5004)})
    table.rows.append(Rule(Mesh((2,), ((0, 0),), (1024,)), 1))
    structure = Structure(table)
    assert [Layout(structure, rank, [as_runs([0, 1])]).listed_at["float32"] for rank in (0, 1)] == [6003, 4001]
    assert structure.rows[0].boxes("5000", 0)[0].size == 0
