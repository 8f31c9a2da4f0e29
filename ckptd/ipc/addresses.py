"""Where daemons listen, and how a store's daemons are found."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import msgspec

from ckptd.errors import DaemonError, UsageError
from ckptd.format.shard import digest
from ckptd.stores.urls import variables_of
from ckptd.version import __version__

PROTOCOL = 3

PRIVATE_FILE = re.compile(r"(?P<socket>[0-9a-f]{12}-[0-9a-f]{12}\.sock)(\.(slots|lock|start|log|log\.1))?")

_SETTINGS = ("CKPTD_BUDGET", "CKPTD_DRAIN", "CKPTD_SCRATCH", "CKPTD_INTERFACE", "CKPTD_PORT")
_LONGEST_PATH = 107 - len(".slots")
_SLURM_TASK = re.compile(r"(/step_\w+(?:/user)?)/task_\w+$", re.MULTILINE)


class Address(msgspec.Struct, frozen=True):
    path: str

    def __post_init__(self) -> None:
        try:
            length = len(os.fsencode(self.path))
        except UnicodeError:
            raise UsageError(f"{self.path!r} is not a path") from None
        if length > _LONGEST_PATH:
            raise UsageError(
                f"the socket path {self.path!r:.300} is longer than Linux allows ({_LONGEST_PATH} bytes); "
                "choose a shorter address or CKPTD_RUNTIME_DIR"
            )

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> "Address":
        if isinstance(text, os.PathLike):
            text = "unix:" + os.fsdecode(text).removeprefix("unix:")
        if not isinstance(text, str):
            raise UsageError(f"an address is a string like 'unix:PATH', or a path, not {type(text).__name__}")
        path = text.removeprefix("unix://") if text.startswith("unix:///") else text.removeprefix("unix:")
        if not path or "\0" in path or (path == text and not path.startswith(("/", ".", "~/"))):
            raise UsageError(f"{text!r} is not an address: a daemon listens only on a Unix socket, given as unix:PATH")
        return cls(os.path.abspath(os.path.expanduser(path) if path.startswith("~/") else path))

    @property
    def grpc(self) -> str:
        return "unix:" + quote(os.fsencode(self.path))

    @property
    def slots(self) -> str:
        return self.path + ".slots"

    @property
    def lock(self) -> str:
        return self.path + ".lock"

    def __str__(self) -> str:
        return "unix:" + self.path


def runtime_folder() -> Path:
    """This user's folder of sockets, which nobody else can reach or plant anything in.

    It does not follow TMPDIR or XDG_RUNTIME_DIR: those differ between a job and a shell, and vanish at logout.
    """
    folder = Path(os.path.abspath(os.environ.get("CKPTD_RUNTIME_DIR") or f"/tmp/ckptd-{os.geteuid()}"))
    way_out = "set CKPTD_RUNTIME_DIR to a folder of your own"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise DaemonError(f"cannot create {folder}: {error.strerror}; {way_out}") from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise DaemonError(f"{folder} is a link, belongs to another user, or lets others write; {way_out}")
    return folder


def default_address(store: str) -> Address:
    """Where `ckptd serve` listens unless told otherwise."""
    return Address(str(runtime_folder() / f"{_label(store)}.sock"))


def private_address(store: str, environment: Mapping[str, str] = os.environ) -> Address:
    """Where a daemon that a client starts listens. It is shared only by clients that would start the same one."""
    settings = [f"{name}={value}" for name, value in sorted(environment.items()) if _shapes_daemon(name, store)]
    cgroup = job_cgroup(os.fsdecode(Path("/proc/self/cgroup").read_bytes()))
    identity = [__version__, cgroup, os.readlink("/proc/self/ns/mnt"), *settings]
    identity += [str(os.getegid()), *map(str, os.getgroups())]
    return Address(str(runtime_folder() / f"{_label(store)}-{_label(*identity)}.sock"))


def job_cgroup(membership: str) -> str:
    """Slurm gives each task a cgroup. A step's tasks share one memory limit, so they must share one budget too."""
    return _SLURM_TASK.sub(r"\1", membership)


def signpost(store: str, address: Address) -> Path:
    """The link by which a daemon at an address of its own choice is found."""
    return runtime_folder() / f"{_label(store)}-{_label(address.path)}.link"


def served_addresses(store: str) -> list[Address]:
    """Where `ckptd serve` may be serving a store for this user."""
    links = sorted(runtime_folder().glob(f"{_label(store)}-*.link"))
    return [default_address(store), *(Address(os.path.realpath(link)) for link in links if link.exists())]


def known_addresses(store: str) -> list[Address]:
    """Those, and the daemons that clients have started."""
    private = sorted(runtime_folder().glob(f"{_label(store)}-*.sock"))
    return served_addresses(store) + [Address(str(path)) for path in private]


def _shapes_daemon(name: str, store: str) -> bool:
    return name in _SETTINGS or name.startswith(variables_of(store))


def _label(*texts: str) -> str:
    return digest(os.fsencode("\0".join(texts)))[:12]
