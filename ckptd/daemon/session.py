"""One client, for as long as its plain socket stays open."""

import contextlib
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from ckptd.daemon.memory.pool import Arena
from ckptd.daemon.saving.writer import PartWriter
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.retention import Policy


@dataclass(eq=False)
class Session:
    connection: socket.socket
    pid: int
    user: int
    run: str
    rank: int
    arena: Arena = field(init=False)
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    attached: float = field(default_factory=time.monotonic)
    calling: threading.Lock = field(default_factory=threading.Lock)
    """Keeps a repeated call from overtaking the first attempt."""
    opening: tuple[Future[str | None], float] | None = None
    """What the store will say to its Open, and when that was first asked."""
    launch: str = ""
    policy: Policy = field(default_factory=Policy)
    saves: int = 0
    """The count of the last save that it began."""
    unknown_from: int = 0
    """It knows the outcome of every save before this one."""
    writers: dict[int, PartWriter] = field(default_factory=dict)
    reports: int = 0
    notices: list[pb.Notice] = field(default_factory=list)
    closed: bool = False
    """It said goodbye, and so did not crash."""

    def wake(self, signal: bytes = b"P") -> None:
        # A full socket already holds a wake-up, and a closed one is noticed by the server.
        with contextlib.suppress(OSError):
            self.connection.send(signal, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def notify(self, text: str, *, error: bool) -> None:
        if not self.notices or self.notices[-1].text != text:
            self.notices.append(pb.Notice(text=text, error=error))
        self.wake()
