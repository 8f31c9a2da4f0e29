import dataclasses
from collections import Counter, OrderedDict, defaultdict

import pytest
import torch

from ckptd.errors import DamageError, UnsupportedError
from ckptd.format.decoder import Decoder
from ckptd.reading.catalog import find
from support.states import assert_same


class Options(dict):
    """The usual recipe, whose missing attributes raise KeyError."""

    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, *, inner):
        self["inner"] = self.inner = inner
        self.note = "own"


class Strict(OrderedDict):
    built = 0

    def __init__(self, required):
        Strict.built += 1
        OrderedDict.__setitem__(self, "b", required)
        OrderedDict.__setitem__(self, "a", 2)
        self.move_to_end("b")

    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Tally(Counter):
    pass


class Groups(defaultdict):
    pass


class Window(list):
    __slots__ = ("size", "unset")


@dataclasses.dataclass
class Listing(list):
    label: object = ""


def samples():
    window, listing = Window([1.5, torch.ones(2)]), Listing(torch.arange(3))
    window.size = 7
    listing.append(4)
    return {
        "options": Options({"lr": 0.1, 3: Options(deep=torch.ones(3))}),
        "namespace": OwnNamespace(a=[1]),
        "mirrored": Mirrored(inner=[2]),
        "strict": Strict(1),
        "tally": Tally("aab"),
        "groups": Groups(list, a=[1]),
        "window": window,
        "listing": listing,
    }


def test_subclasses_come_back_whole_and_none_of_their_code_runs(runs):
    saved = samples()
    run, built = runs.save(saved), Strict.built
    live = dict.fromkeys(saved)
    assert runs.restore(live, run) == ""
    assert_same(live, saved)
    assert Strict.built == built and list(live["strict"]) == ["a", "b"]
    assert vars(live["namespace"]) is live["namespace"]
    assert live["mirrored"].inner is live["mirrored"]["inner"] and live["mirrored"].note == "own"
    assert live["groups"]["new"] == [] and live["window"].size == 7 and not hasattr(live["window"], "unset")
    assert_same(live["listing"].label, torch.arange(3))
    live = samples()
    assert runs.restore(live, run) == ""
    assert_same(live, saved)
    assert find(run, runs.store)[1].commit.needs == ["derived"]


def test_a_class_is_lent_by_the_live_value_or_else_the_data_is_plain(runs):
    class Local(dict):
        pass

    run = runs.save({"item": Local(a=1)})
    live = {"item": None}
    assert "Local is not loaded here" in runs.restore(live, run)
    assert_same(live["item"], {"a": 1})
    live = {"item": Local()}
    assert runs.restore(live, run) == ""
    assert_same(live["item"], Local(a=1))


calls = []


class Spy:
    def __get__(self, *_):
        calls.append("a descriptor")

    __set__ = __get__


class Loud(defaultdict):
    """It reads as its base does, and tells of all else."""

    __dict__ = default_factory = spied = Spy()

    def __fspath__(self):
        calls.append("__fspath__")


class Lazy(dict):
    """As the mappings that import what they are asked for."""

    def __getitem__(self, key):
        calls.append("__getitem__")
        return dict.__getitem__(self, key)

    def __hash__(self):
        calls.append("__hash__")
        return 0


@dataclasses.dataclass(frozen=True)
class Record:
    def __iter__(self):
        calls.append("__iter__")


def forged(kind, own=None, entries=False):
    plain = ["defaultdict", {"a": 1}, "list"] if kind is Loud else {"a": 1}
    return ["derived", plain, f"{__name__}:{kind.__name__}", {"own": own or {}, "entries": entries}]


def test_no_code_of_a_class_that_a_forged_tree_names_is_run():
    calls.clear()
    record = ["dataclass", {}, f"{__name__}:Record"]
    assert type(Decoder().decode(forged(Loud))) is Loud and Decoder().decode(record) == Record()
    for tree in forged(Loud, {"spied": 1}), forged(Loud, entries=True):
        assert type(Decoder().decode(tree)) is defaultdict
    assert Decoder().decode(["set", forged(Lazy)]) == {(("a", 1),)}
    for tree in (
        ["Path", forged(Loud)],
        ["range", record],
        ["slice", record],
        ["random.Random", ["list", 3, record, None]],
        ["OrderedDict", {}, record],
        ["namedtuple", record, "os:terminal_size"],
        [*forged(Loud)[:3], record],
    ):
        with pytest.raises(DamageError):
            Decoder().decode(tree)
    assert not calls


def test_a_class_that_reads_in_its_own_way_needs_a_live_value_or_the_programs_word(runs):
    run = runs.save({"item": Lazy(inner=Lazy(a=1))})
    live = {"item": None}
    assert "Lazy would run its own code" in runs.restore(live, run)
    assert_same(live["item"], {"inner": {"a": 1}})
    live = {"item": Lazy()}
    assert runs.restore(live, run) == ""
    assert type(live["item"]) is type(live["item"]["inner"]) is Lazy
    with torch.serialization.safe_globals([Lazy]):
        assert type(runs.load(run)["item"]) is Lazy


def test_keys_whose_class_is_not_loaded_come_back_as_tuples(runs):
    key = dataclasses.make_dataclass("Local", ["task"], frozen=True)
    run = runs.save({"item": {key("a"): 1, (key("b"), 2): {key("c")}}})
    assert runs.load(run)["item"] == {(("task", "a"),): 1, ((("task", "b"),), 2): {(("task", "c"),)}}


def test_an_excluded_entry_stays_and_so_does_the_class(runs):
    runs.carry({"item": Options(lr=1, b=2, c=3)}, live := {"item": Options(lr=5)}, exclude=["item/lr", "item/c"])
    assert_same(live["item"], Options(lr=5, b=2))


def test_an_attribute_that_cannot_be_stored_is_refused_by_name(runs):
    with pytest.raises(UnsupportedError, match="item/attributes/own/label, of type builtins"):
        runs.save({"item": Listing(object())})
