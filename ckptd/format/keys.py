"""The names of runs, launches, snapshots and tags, and the keys that their objects have in a store."""

import contextlib
import operator
import re
import unicodedata
from typing import NamedTuple, Protocol, SupportsIndex, runtime_checkable

from ckptd.errors import UsageError
from ckptd.format import limits
from ckptd.format.dtypes import DTYPES

ZARR_JSON = "zarr.json"
LAUNCHES, FAILURES, TAGS, METRICS = ".launches", ".failures", ".tags", ".metrics"
COPIES, DAMAGED, SHORTLISTS = ".copies", ".damaged", ".shortlists"
HOLDS = ".holds"
IMPORTED = ".import"

LAUNCH = re.compile(r"([0-9]{4,12})-([0-9a-f]{8})")
ID = re.compile(LAUNCH.pattern + r"-([0-9]{6,12})")
REPORT = re.compile(rf"(?P<id>{ID.pattern})\.(?P<number>[0-9]{{1,9}})-[0-9a-f]{{8}}\.json")
SHORTLIST = re.compile(rf"(?P<through>{ID.pattern})\.[0-9a-f]{{8}}\.json(\.[0-9a-f]{{8}}\.tmp)?")
FAILURE = re.compile(r"(?P<scope>save|from)-(?P<count>[0-9]{1,12})\.rank-[0-9]{1,5}\.json")
CARD = re.compile(r"node-(?P<number>[0-9]{1,9})-(?P<daemon>[0-9a-f]{32})\.json")
CARDS = "cards.json"
END = re.compile(r"end-(?P<count>[0-9]{1,12})")
_OWN_OBJECT = re.compile(
    r"((rank-[0-9]{5}/|shared-[0-9a-f]{32}/)?zarr\.json|\.deleting)(\.[0-9a-f]{8}\.tmp)?"
    r"|rank-[0-9]{5}/(?P<dtype>\w+)/(zarr\.json|c\.[0-9]+)(\.[0-9a-f]{8}\.tmp)?"
)
_COUNTED = re.compile(r"rank-[0-9]{5}/(zarr\.json|\w+/c\.[0-9]+)|shared-[0-9a-f]{32}/zarr\.json")


def is_name(name: object) -> bool:
    """Whether `name` may name a run or a tag: it is one path segment, and neither a pattern nor an option."""
    return (
        isinstance(name, str)
        and all(char in "._-+=," or unicodedata.category(char)[0] in "LMN" for char in name[: limits.NAME + 1])
        and 0 < len(name.encode(errors="replace")) <= limits.NAME
        and name[0] not in ".-"
    )


def check_run(name: str) -> str:
    return _check_name(name, "run")


def check_tag(name: str) -> str:
    if re.fullmatch(r"latest|best|[0-9]+", _check_name(name, "tag")) or ID.fullmatch(name):
        raise UsageError(f"{name!r} cannot be a tag: it would read as a step, an id, 'latest' or 'best'")
    return name


def _check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise UsageError(
            f"{name!r:.200} is not a {what} name: use up to {limits.NAME} bytes of letters, digits and ._-+=, "
            "and do not start with '.' or '-'"
        )
    return name


@runtime_checkable
class Identified(Protocol):
    """A `Snapshot`."""

    @property
    def run(self) -> str: ...

    @property
    def id(self) -> str: ...


class Ref(NamedTuple):
    """`RUN@selector`, where the selector is a step, 'latest', 'best', a tag or an id."""

    run: str
    selector: str | int = "latest"

    @classmethod
    def parse(cls, text: str | Identified) -> "Ref":
        if isinstance(text, Identified):
            return cls.within(check_run(text.run), text)
        if not isinstance(text, str):
            raise UsageError(f"a ref is a string like 'RUN@latest', or a Snapshot, not {type(text).__name__}")
        run, at, selector = text.partition("@")
        return cls.within(check_run(run), selector if at else "latest")

    @classmethod
    def within(cls, run: str, selector: str | SupportsIndex | Identified) -> "Ref":
        if isinstance(selector, Identified):
            if selector.run != run:
                raise UsageError(f"{selector!r:.200} is not a snapshot of run {run!r}")
            selector = selector.id
        if isinstance(selector, SupportsIndex) and not type(selector).__name__.startswith("bool"):  # NumPy's too
            with contextlib.suppress(TypeError):  # an array of floats, say
                return cls(run, operator.index(selector))
        if isinstance(selector, str) and re.fullmatch(r"[0-9]{1,18}", selector):
            return cls(run, int(selector))
        if not (isinstance(selector, str) and is_name(selector)):
            raise UsageError(f"{selector!r:.200} names no snapshot: give a step, 'latest', 'best', a tag or an id")
        return cls(run, selector)


def launch_id(number: int, suffix: str) -> str:
    return f"{number:04d}-{suffix}"


def snapshot_id(launch: str, count: int) -> str:
    return f"{launch}-{count:06d}"


def launch_of(snapshot: str) -> str:
    return snapshot.rpartition("-")[0]


def order(name: str) -> tuple[int, str, int]:
    """Where a launch or snapshot stands in its run's history."""
    number, suffix, *count = name.split("-")
    return int(number), suffix, int(count[0]) if count else 0


def under(run: str, *names: str) -> str:
    """The folder of a snapshot or of records such as `TAGS`, or with a further name, something in it."""
    return "/".join([run, *names])


def launch_key(run: str, launch: str, *, imported: bool = False) -> str:
    return under(run, LAUNCHES, launch + IMPORTED if imported else launch)


def policy_key(run: str, launch: str) -> str:
    return under(run, LAUNCHES, f"{launch}.policy")


def commit_key(run: str, snapshot: str) -> str:
    return under(run, snapshot, ZARR_JSON)


def fence_key(run: str, snapshot: str) -> str:
    """Where a deletion of an uncommitted snapshot tells a commit that comes late not to stay."""
    return under(run, snapshot, ".deleting")


def is_fence(key: str) -> bool:
    return key.endswith("/.deleting")


def tag_key(run: str, tag: str, snapshot: str) -> str:
    return under(run, TAGS, f"{tag}@{snapshot}")


def report_key(run: str, snapshot: str, number: int, suffix: str) -> str:
    return under(run, METRICS, f"{snapshot}.{number}-{suffix}.json")


def shortlist_key(run: str, through: str, suffix: str) -> str:
    return under(run, SHORTLISTS, f"{through}.{suffix}.json")


def part_folder(run: str, snapshot: str, rank: int) -> str:
    return under(run, snapshot, f"rank-{rank:05d}")


def part_key(run: str, snapshot: str, rank: int) -> str:
    return f"{part_folder(run, snapshot, rank)}/{ZARR_JSON}"


def shared_key(run: str, snapshot: str, digest: str) -> str:
    return under(run, snapshot, f"shared-{digest}", ZARR_JSON)


def array_key(part: str, dtype: str) -> str:
    return f"{part}/{dtype}/{ZARR_JSON}"


def shard_key(part: str, dtype: str, shard: int) -> str:
    return f"{part}/{dtype}/c.{shard}"


def is_snapshot_object(key: str) -> bool:
    """Whether ckptd may have written `key`, which lies in a snapshot's folder."""
    match = _OWN_OBJECT.fullmatch(key.split("/", 2)[2])
    return match is not None and (match["dtype"] is None or match["dtype"] in DTYPES)


def is_counted(key: str) -> bool:
    """Whether a commit's `bytes` count `key`, which lies in a snapshot's folder."""
    return bool(_COUNTED.fullmatch(key.split("/", 2)[2]))


def failure_key(run: str, launch: str, count: int, rank: int, *, onward: bool) -> str:
    """Where a rank records that it has no part for one save, or for any from that one on."""
    return under(run, FAILURES, launch, f"{'from' if onward else 'save'}-{count}.rank-{rank}.json")


def card_key(run: str, launch: str, number: int, daemon: str) -> str:
    return under(run, HOLDS, launch, f"node-{number}-{daemon}.json")


def end_key(run: str, launch: str, count: int) -> str:
    """Where a node asks the others to write their parts of a hold."""
    return under(run, HOLDS, launch, f"end-{count}")


def is_launch_record(key: str) -> bool:
    """Whether ckptd may have written `key`, which lies in a launch's folder under `FAILURES` or `HOLDS`."""
    name = key.rpartition("/")[2]
    return name == CARDS or any(kind.match(name) for kind in (FAILURE, CARD, END))
