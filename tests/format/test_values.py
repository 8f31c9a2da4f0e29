"""Plain data comes back with the same types and bits, or is refused by path."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import random
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd.format.values import Encoder
from support.states import assert_same


class Color(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Config:
    rate: object
    nested: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


HASHABLE = [
    *(
        None,
        True,
        False,
        0,
        1,
        -(2**53),
        2**53 + 1,
        2**127,
        -(10**400),
        1.0,
        -0.0,
        5e-324,
        1e22,
        float("-inf"),
        1 + 2j,
    ),
    *("", "a.b/c", "list", "tensor", "\0\n\x1b", "é漢🙂", "\udcff", b"", bytes(range(256)), (), (1, ("a", None))),
    *(frozenset({1, "a"}), range(1, 9, 2), decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7)),
    *(datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC), datetime.date(2020, 1, 2), datetime.time(1, 2)),
    *(datetime.timedelta(-1, 2, 3), Path("a/b c"), Path("\udcff"), PurePosixPath("/a"), PureWindowsPath("c:/a")),
    *(Color.RED, Color.PAIR, Level.LOW, Access.READ | Access.WRITE, Access(0), Access(9), Point(1, 2), Frozen(3)),
    *(torch.bfloat16, torch.qint8, torch.device("cuda", 3), torch.Size([2, 3]), np.dtype("float16")),
    *(torch.sparse_coo, torch.per_tensor_affine, np.dtype("int8")),
]
OTHERS = [
    *(
        float("nan"),
        struct.unpack("d", b"\1\0\0\0\0\0\xf8\xff")[0],
        bytearray(b"a"),
        slice(1, None),
        10**5000,
        {},
        [],
        set(),
    ),
    *(np.float32("nan"), np.float64(0.1), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True), np.complex64(1j)),
    *(np.str_("ab"), np.str_(""), np.bytes_(b"a"), np.datetime64("2020-01-01"), np.zeros((0, 3)), np.array(1.5)),
    *(np.array(["a", "bc"]), np.arange(3, dtype=">i4"), np.ones(2, [("a", "f4"), ("b", "i2", (2,))])),
    *(np.arange(6000.0).reshape(2, -1).T, np.arange(6000)[::-1], np.broadcast_to(np.float16(2), (5000,))),
    *(np.arange(5000, dtype=np.ulonglong), np.arange(5000) % 3 == 0, np.arange(5000, dtype=">f4")),
    *(torch.tensor(1.5), torch.zeros(0, 2), torch.arange(6).view(2, 3).T, nn.Parameter(torch.ones(2))),
    *(Counter({3: 2, 5: -1}), defaultdict(list, a=[1]), deque([1], 3), OrderedDict(b=1, a=2), {1, "a", (2,)}),
]


def random_value(rng, depth=0):
    if depth > 3 or rng.random() < 0.3:
        fresh = [rng.getrandbits(rng.randrange(1, 200)), struct.unpack("d", rng.randbytes(8))[0], rng.randbytes(5)]
        return rng.choice(rng.choice([HASHABLE, OTHERS, fresh]))
    children = [random_value(rng, depth + 1) for _ in range(rng.randrange(5))]
    named = {rng.choice(["a", "b", "a/b", "0", ""]): child for child in children}
    keyed = {rng.choice(HASHABLE[:-1]): child for child in children}
    return rng.choice(
        [
            *(children, tuple(children), deque(children), named, keyed, OrderedDict(keyed), defaultdict(int, keyed)),
            *(Config(children, named), Point(named, children), set(rng.sample(HASHABLE[:-1], 3))),
        ]
    )


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_every_kind_of_value_comes_back_from_strict_json(runs):
    state = {f"value{index}": value for index, value in enumerate(HASHABLE + OTHERS)}
    state["keys"] = dict.fromkeys(HASHABLE[:-1])
    state["spaces"] = [argparse.Namespace(lr=0.1, out=Path("x")), types.SimpleNamespace(a=(1,))]
    run, live = runs.save(state), dict.fromkeys(state)
    assert runs.restore(live, run) == ""
    for restored in (live, runs.load(run)):
        assert_same(restored, state)
        assert_same(list(restored["keys"]), list(state["keys"]))
        _, factory, bounded, ordered, _ = list(restored.values())[-7:-2]
        assert (factory.default_factory, bounded.maxlen, list(ordered)) == (list, 3, ["b", "a"])
    documents = [strict_json(path.read_bytes()) for path in Path(runs.store, run).rglob("zarr.json")]
    assert len(documents) > 2


@pytest.mark.parametrize("seed", range(3))
def test_any_nesting_of_values_comes_back(runs, seed):
    rng = random.Random(seed)
    state = {f"value{index}": random_value(rng) for index in range(100)}
    assert_same(runs.load(runs.save(state)), state)


@pytest.mark.parametrize("last", [0.5, float("nan"), float("-inf"), 7, -(2**53) - 1, True])
def test_a_long_run_of_numbers_is_encoded_as_each_would_be(last):
    encode = Encoder().encode
    for numbers in ([*range(40), last], [*map(float, range(40)), last]):
        each = [encode(number, "") for number in numbers]
        assert_same(encode(numbers, ""), ["list", *each])
        keys = [f"k{index}" for index in range(len(each))]
        assert_same(encode(dict(zip(keys, numbers, strict=True)), ""), dict(zip(keys, each, strict=True)))


def test_equal_sets_are_stored_alike_whatever_their_order():
    """Sets of strings iterate in another order in every process, and ranks are compared by what they stored."""
    assert list({0, 8}) != list({8, 0})
    assert Encoder().encode({0, 8}, "") == Encoder().encode({8, 0}, "")


def stream(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand(3, generator=generator).tolist()
    spawned = generator.spawn(1)[0].random() if isinstance(generator, np.random.Generator) else None
    return [generator.gauss() if type(generator) is random.Random else generator.normal() for _ in range(3)], spawned


def test_generators_go_on_in_place(runs):
    def generators(seed):
        kinds = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]
        found = [torch.Generator().manual_seed(seed), random.Random(seed), np.random.RandomState(seed)]
        return found + [np.random.Generator(kind(seed)) for kind in kinds]

    saved, live = generators(1), generators(2)
    for generator in saved:
        stream(generator)
    run = runs.save({"first": saved[0], "others": saved[1:]})
    runs.restore({"first": live[0], "others": live[1:]}, run)
    loaded, expected = runs.load(run), [stream(each) for each in saved]
    assert [stream(each) for each in live] == expected
    assert [stream(each) for each in [loaded["first"], *loaded["others"]]] == expected


class Codes(torch.Tensor):
    """Like the 8-bit state of an optimizer: it implements next to nothing."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "builtins.object"),
        (lambda: print, "builtin_function"),
        (lambda: Config, "builtins.type"),
        (lambda: defaultdict(lambda: 0), "defaultdict"),
        (lambda: type("Options", (set,), {})(), "Options"),
        (lambda: np.array([None]), "ndarray"),
        (lambda: np.ma.array([1]), "MaskedArray"),
        (cycle, "contains itself"),
        (lambda: {nn.Linear(1, 1)}, "Linear: give it a name of its own"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (nn.UninitializedParameter, "forward pass"),
        (Codes, "Codes"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_path_and_the_run_goes_on(runs, make, message):
    with runs.client() as client:
        client.save({"good": 1}, step=1)
        with pytest.raises(UnsupportedError, match=f"config/deep/1.*{message}"):
            client.save({"good": 2, "config": {"deep": [0, make()]}}, step=2)
        assert client.restore(state := {"good": 0}).step == state["good"] == 1
        assert client.save({"good": 3}, step=3).wait().step == 3
