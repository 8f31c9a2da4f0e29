"""A launch's ranks on this node, present and gone, and so what its saves may still wait for."""

from collections.abc import Container

from ckptd.daemon.session import Session
from ckptd.errors import SaveError

_ORPHAN_PATIENCE = 20.0
"""Seconds that a restarted job waits for the other nodes of the launch that it replaces. Through the store, a slow
node looks like a lost one, and a mistake costs all the steps since the last commit."""
_HOLD_PATIENCE = 3.0
"""The same for a hold, which is a single step ahead of the last."""


class Members:
    """The methods are called with the lock held."""

    def __init__(self, parts: int, timeout: float) -> None:
        self.parts, self.timeout = parts, timeout
        self.sessions: dict[int, Session] = {}
        self.departed: dict[int, tuple[int, str]] = {}
        """By rank: the first save that it has no part for, and why."""
        self.parts_here = 0
        self.crashed = False
        self.replaced = False
        """A later launch of the run has opened on this node."""

    @property
    def savers(self) -> list[Session]:
        """Those that have a part in the snapshots."""
        return [session for rank, session in self.sessions.items() if rank < self.parts]

    @property
    def spans_nodes(self) -> bool:
        return len(self.savers) + len(self.departed) < self.parts

    def join(self, session: Session, parts_here: int) -> None:
        self.sessions[session.rank] = session
        self.departed.pop(session.rank, None)
        self.parts_here = max(self.parts_here, parts_here, len(self.savers))

    def leave(self, session: Session) -> str:
        """Returns why the saves that it has not staged must fail."""
        how = "closed its client" if session.closed else "exited"
        reason = f"rank {session.rank} {how} before it had saved its part"
        del self.sessions[session.rank]
        if session.rank < self.parts:
            self.departed[session.rank] = session.saves + 1, reason
        self.crashed |= not session.closed
        return reason

    def expected(self, count: int, began: Container[int]) -> set[int]:
        """The ranks that have yet to begin a save. It raises if one of them never will."""
        for first_missing, reason in self.departed.values():
            if count >= first_missing:
                raise SaveError(reason)
        return {each.rank for each in self.savers if each.rank not in began and each.saves < count}

    def patience(self, only_other_nodes: bool) -> float:
        """Seconds without progress after which to give up a commit."""
        return self.least_patience() if only_other_nodes and self.replaced else self.timeout

    def least_patience(self) -> float:
        """What a restart would cut that to."""
        return self.timeout if self.sessions else min(self.timeout, _ORPHAN_PATIENCE)

    def hold_patience(self, only_other_nodes: bool) -> float:
        if self.sessions or not only_other_nodes:
            return self.timeout
        return min(self.timeout, _HOLD_PATIENCE if self.replaced else _ORPHAN_PATIENCE)
