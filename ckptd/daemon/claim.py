"""A daemon's hold on its address, and the files that daemons leave behind."""

import contextlib
import fcntl
import grp
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from ckptd.errors import DaemonError, UsageError
from ckptd.ipc import addresses
from ckptd.ipc.addresses import Address

KEPT_LOGS = 20
"""Of private daemons that have gone."""
_STARTING = 600.0
"""Seconds for which a client that has touched an address's files may still be starting its daemon."""


def group_id(group: str) -> int:
    """A container's groups often have a number and no name."""
    try:
        return int(group) if group.isascii() and group.isdigit() and int(group) < 2**32 - 1 else grp.getgrnam(group)[2]
    except (KeyError, ValueError):
        raise UsageError(f"there is no Unix group {group!r}") from None


def prepare_folder(address: Address, group: int | None) -> None:
    folder = Path(address.path).parent
    if not folder.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if group is not None:
            os.chown(folder, -1, group)
            folder.chmod(0o750)
    status = folder.stat()
    if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
        raise DaemonError(
            f"anyone could replace a socket in {folder}; choose a folder that only its owner can write to"
        )
    if group is not None and not status.st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        raise UsageError(
            f"only its owner can enter {folder}; with --group, give an --address in a folder that the group can"
        )


@contextlib.contextmanager
def sole_owner(address: Address, *, wait: bool) -> Iterator[None]:
    """Hold the address's lock. gRPC would take over the socket of a live daemon without a word."""
    while True:
        with open(os.open(address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise DaemonError(f"a daemon is already running at {address}; try: ckptd status") from None
            if not os.fstat(lock.fileno()).st_nlink:  # its last holder has removed it
                continue
            with contextlib.ExitStack() as stack:
                stack.callback(Path(address.lock).unlink, missing_ok=True)
                _remove_sockets(address)
                stack.callback(_remove_sockets, address)
                yield
            return


def remove_leftovers() -> None:
    """Every Slurm step and container has private addresses of its own, so their files would otherwise pile up."""
    touched: dict[str, float] = {}
    for path in addresses.runtime_folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            if match := addresses.PRIVATE_FILE.fullmatch(path.name):
                socket = str(path.with_name(match["socket"]))
                touched[socket] = max(touched.get(socket, 0), path.lstat().st_mtime)
    for socket in sorted(touched, key=touched.__getitem__, reverse=True)[KEPT_LOGS:]:
        if touched[socket] < time.time() - _STARTING:
            with contextlib.suppress(DaemonError, OSError), sole_owner(Address(socket), wait=False):
                for suffix in (".start", ".log", ".log.1"):
                    Path(socket + suffix).unlink(missing_ok=True)


def _remove_sockets(address: Address) -> None:
    for path in (address.slots, address.path):
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise DaemonError(f"{path} exists and is not a socket; choose another address")
            os.unlink(path)
