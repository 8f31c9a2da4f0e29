"""One client, for as long as its plain socket stays open."""

import contextlib
import secrets
import socket
import threading
import time
from dataclasses import dataclass, field

from ckptd.daemon.memory.pool import Arena
from ckptd.daemon.saving.writer import PartWriter
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.retention import Policy
from ckptd.system.threads import Errand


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
    opening: tuple[Errand[str | None], float] | None = None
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
    """Those that it may not have seen yet."""
    notices_seen: int = 0
    last_notice: str = ""
    closed: bool = False
    """It said goodbye, and so did not crash."""

    def wake(self, signal: bytes = b"P") -> None:
        # A full socket already holds a wake-up, and a closed one is noticed by the server.
        with contextlib.suppress(OSError):
            self.connection.send(signal, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def notify(self, text: str, *, error: bool) -> None:
        if text != self.last_notice:
            self.last_notice = text
            self.notices.append(pb.Notice(text=text, error=error))
        self.wake()

    def notices_after(self, seen: int) -> list[pb.Notice]:
        """Forget the first `seen`, and return the others.

        The client counts them by their place. So a poll that a later one has overtaken gets blanks, which it skips.
        """
        if (seen := min(seen, self.notices_seen + len(self.notices))) > self.notices_seen:
            del self.notices[: seen - self.notices_seen]
            self.notices_seen = seen
        return [pb.Notice()] * (self.notices_seen - seen) + self.notices
