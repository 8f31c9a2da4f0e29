"""Mutated metadata and refs may be refused only with a `CkptdError`: no other error, crash, hang or huge allocation.

A mutated document is sealed again, and so is all that leads to it. So it gets past the digests as a forgery would.
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import logging
import random
import resource
import shutil
import signal
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

from ckptd import CkptdError
from ckptd.export import export
from ckptd.format import keys
from ckptd.format.keys import Ref
from ckptd.format.metadata import seal, unseal
from ckptd.format.pretrained import Join, Pretrained, Take, Weight, Zeros
from ckptd.format.shard import digest
from ckptd.ipc.addresses import Address
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository, removal
from ckptd.repository.retention import Policy
from ckptd.stores import open_store
from ckptd.system.units import parse_duration, parse_size
from ckptd.tools.average.matching import match, weight_items
from ckptd.tools.verify import verify
from ckptd_client import Client, Replicated, load, load_into
from ckptd_client.job.ranks import my_place
from support.described import describing
from support.jobs import Job, run_ranks
from tests.soak.mutation import mutate_document, mutate_text
from tests.soak.site import Site
from tests.soak.trainee import Trainee

_BATCH = 1000
_CPU_SECONDS = 10
_MEMORY = 256 << 20
"""What a reader may add to its peak, given a snapshot of some kilobytes."""

Colour = enum.Enum("Colour", "RED GREEN", module=__name__)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Config:
    rate: float
    colour: Colour


_JOINED = Join([Take("0.weight", 1, (2, 2), (1, 3)), Zeros(2), Take("2.bias", 0, (2,), (1,))], 2)
_DESCRIPTION = Pretrained(
    "",
    {"config.json": b'{"dtype": "float32"}', "more/vocab.txt": b"a"},
    {"model.safetensors": {"plain": Weight((3,), "0.bias", precise=True), "joined": Weight((2, 4), _JOINED)}},
    ["2.weight", *(f"1.{name}" for name in nn.BatchNorm1d(3).state_dict())],
)
"""Of the model of the run "alone"."""


def _state(run: str) -> dict[str, Any]:
    if run == "ranks":
        trainee = Trainee(4)
        trainee.set((0, 1))
        drifting = {"ema": torch.full((6, 2), my_place()[0]), "scale": torch.tensor(my_place()[0])}
        # Long names, so that the table and this value are shared documents.
        return trainee.state | {"shared": Replicated(drifting | {letter * 600: np.ones(600) for letter in "ab"})}
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    tensors = [torch.ones(2, 3, dtype=torch.bfloat16), torch.eye(3).to_sparse(), torch.zeros(0, 2), np.arange(2000)]
    tensors += [nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse_csr(), np.float32(1), np.array(["a"]), torch.int8]
    plain = [2**70, float("inf"), b"x", 1j, range(3), decimal.Decimal(1), fractions.Fraction(1, 3), Path("a"), {1: 2}]
    plain += [{(1, 2)}, collections.deque([1], 4), collections.defaultdict(list), datetime.timedelta(1), Point(1, 2)]
    plain += [Config(0.1, Colour.RED), argparse.Namespace(a=1), torch.Size([1]), torch.device("cpu")]
    generators = [torch.Generator(), random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
    stateful = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": torch.amp.GradScaler("cpu")}
    return stateful | {"tensors": tensors, "plain": plain, "generators": generators}


def save(_: int, store: str, address: str) -> None:
    run = "ranks" if dist.is_initialized() else "alone"
    torch.manual_seed(0)
    described = describing(_DESCRIPTION) if run == "alone" else contextlib.nullcontext()
    with described, Client(run, store=store, address=address, best="loss:min", keep_last=1) as client:
        client.save(_state(run), step=0).wait()  # so that the drift is known
        client.save(_state(run), step=1, epoch=0, metrics={"loss": 1.5, "nan": float("nan")})
        client.report(1, {"score": 2})


class Victim:
    """A run with one snapshot, whose documents are forged in place."""

    def __init__(self, store: str, run: str, address: str) -> None:
        self.run, self._store, self._repository = run, store, Repository(open_store(store))
        self.client = Client(run, store=store, address=address)
        (id,) = self._repository.ids(run)
        self._commit = Path(store, keys.commit_key(run, id))
        self._below = sorted(self._commit.parent.glob("*/zarr.json"))
        """The parts, the shared documents and the index."""
        paths = [self._commit, *self._below, *Path(store, run, ".metrics").iterdir()]
        self._originals = {path: path.read_bytes() for path in paths}

    def forge(self, rng: random.Random) -> str:
        self.mend()
        path = rng.choice([*self._originals, *self._below * (12 // len(self._below))])
        body, done = mutate_document(_body(self._originals[path]), rng)
        self._replace(path, body)
        return f"{self.run}, {path.parent.name}: {'; '.join(done)}"

    def mend(self) -> None:
        _put_back(self._commit.parent, self._originals)

    def _replace(self, path: Path, body: bytes) -> None:
        """Give a document a new body, and put its digest and size right in all that leads to it."""
        old, new = path.read_bytes(), seal(msgspec.Raw(body), group=path.name == "zarr.json")
        path.write_bytes(new)
        if path.parent.parent != self._commit.parent or old == new:
            return
        was, now = digest(old).encode(), digest(new).encode()
        if path.parent.name.startswith("shared-"):
            path.parent.rename(path.parent.with_name(f"shared-{now.decode()}"))
        # A part's change renames the index, so each is looked for anew.
        while found := [each for each in self._commit.parent.glob("**/zarr.json") if was in each.read_bytes()]:
            sized = _body(found[0].read_bytes()).replace(b'%s":%d' % (was, len(old)), b'%s":%d' % (now, len(new)))
            self._replace(found[0], sized.replace(was, now))

    def readers(self) -> dict[str, Callable[[], object]]:
        repository, run, store = self._repository, self.run, self._store

        def manage() -> None:
            for snapshot in repository.history(run).snapshots:
                repr((snapshot, snapshot.metrics, snapshot.notes, snapshot.created.isoformat()))
            removal.prune(repository, run, Policy(keep_best=1), dry_run=True)
            repository.resolve(Ref(run, "best"))

        def browse() -> None:
            catalog = Catalog(repository, repository.resolve(Ref(run)), 0)
            for rank in range(len(catalog.parts)):
                catalog.layout(rank)
            for name in catalog.items:
                catalog.pick(catalog.item(name))

        def plan_average() -> None:
            catalog = Catalog.open(run, store)
            match([catalog, catalog], [1, 1], weight_items(catalog) or ["model"])

        published = {"export": lambda: _publish(run, store), "average": plan_average} if run == "alone" else {}
        return published | {
            "Repository": manage,
            "Catalog": browse,
            "verify": lambda: list(verify(repository, [repository.resolve(Ref(run))])),
            "load": lambda: load(run, store=store),
            "load_into": lambda: load_into(_state(run), run, store=store, strict=False),
            "restore": lambda: self.client.restore(_state(run)),
        }


def _publish(run: str, store: str) -> None:
    shutil.rmtree(folder := f"{store}-published", ignore_errors=True)
    export(run, folder, store=store, format="hf", dtype="float16")


def _put_back(folder: Path, documents: dict[Path, bytes]) -> None:
    for path in set(folder.rglob("shared-*/zarr.json")).difference(documents):
        shutil.rmtree(path.parent)
    for path, data in documents.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)


def _body(document: bytes) -> bytes:
    return bytes(unseal(document, msgspec.Raw, "", group=document.startswith(b'{"zarr_format"')))


class _Findings:
    def __init__(self, current: Path) -> None:
        self._current = current
        self.counts, self.faults = collections.Counter[str](), dict[str, str]()

    def attempt(self, name: str, read: Callable[..., object], case: str, *arguments: object) -> None:
        self._current.write_text(ascii(f"{name} of {case}"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # whose signal ends the process
        try:
            read(*arguments)
            self.counts[f"{name} accepted"] += 1
        except CkptdError:
            self.counts[f"{name} refused"] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [
                frame for frame in frames if Path(frame.filename).parent.name != "soak" and "ckptd" in frame.filename
            ]
            where = f"{type(error).__name__} at {own[-1].filename}:{own[-1].lineno}" if own else repr(error)
            self.faults.setdefault(where, ascii(f"{error!s:.200}, in {name} of {case}"))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) << 10 > _MEMORY:
            self.faults.setdefault("a huge allocation", ascii(f"{name} of {case}"))


def attack(_: int, store: str, address: str, seeds: list[float], current: Path) -> _Findings:
    logging.disable()
    warnings.simplefilter("ignore")
    findings, repository = _Findings(current), Repository(open_store(store))
    victims = [Victim(store, run, address) for run in ("alone", "ranks")]
    publisher = Client("described", store=store, address=address, keep_last=1)
    for victim in victims:
        for read in victim.readers().values():
            read()  # without a forgery, each must succeed
    limit = psutil.Process().memory_info().vms + (8 << 30)  # to spare the machine
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    texts: dict[str, tuple[Callable[[str], object], list[str]]] = {
        "refs": (lambda text: repository.resolve(Ref.parse(text)), ["alone@1", "alone@best", "ranks", "ranks@tag"]),
        "sizes": (parse_size, ["1.5GiB", "8g"]),
        "durations": (parse_duration, ["1h30m", "90"]),
        "addresses": (lambda text: Address.parse(text).grpc, ["unix:/run/a.sock", "unix:~/a"]),
    }
    texts["refs"][1].append(str(repository.resolve(Ref("alone"))))
    for rng in map(random.Random, seeds):
        case = (victim := rng.choice(victims)).forge(rng)
        for name, read in victim.readers().items():
            findings.attempt(name, read, case)
        victim.mend()
        if rng.random() < 0.3:  # a description lies in a tensor, so forging one takes a save
            description, done = mutate_document(msgspec.json.encode(_DESCRIPTION), rng)
            with describing(description):
                publisher.save({"model": _state("alone")["model"]}, step=1).wait()
            findings.attempt("descriptions", _publish, "; ".join(done), "described", store)
        for name in ["refs"] * 4 + list(texts):
            text = mutate_text(rng.choice(texts[name][1]), rng)
            findings.attempt(name, texts[name][0], f"{text!r:.200}", text)
    for client in publisher, *(victim.client for victim in victims):
        client.close()
    return findings


def run(site: Site, rng: random.Random, count: int) -> None:
    store, current, seen = site.store("fuzz"), site.folder / "current", set[str]()
    daemon, address = site.serve(store, "fuzz", 8 << 20)
    with daemon:
        for size in (None, 2):
            run_ranks(save, size, store, address)
        documents = {path: path.read_bytes() for path in Path(store).rglob("*.json")}
        for first in range(0, count, _BATCH):
            seeds = [rng.random() for _ in range(min(_BATCH, count - first))]
            with Job(attack, None, store, address, seeds, current) as job:
                try:
                    (findings,) = job.results(timeout=2 * site.patience + len(seeds))
                except AssertionError as error:
                    case = current.read_text() if current.exists() else "setting up"
                    site.fault(f"exit code {job.processes[0].exitcode} in {case}: {error!s:.3000}")
                    _put_back(Path(store), documents)
                    continue
            site.figures.update({"mutated snapshots": len(seeds), **dict(sorted(findings.counts.items()))})
            for where in findings.faults.keys() - seen:
                seen.add(where)
                site.fault(f"{where}: {findings.faults[where]}")
