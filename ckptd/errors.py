"""Every error that ckptd raises. Each takes only its message, so that it can cross to another process by name."""

from collections.abc import Iterable


class CkptdError(Exception):
    """The base of all of ckptd's errors."""


class UsageError(CkptdError, ValueError):
    """An argument, name or ref is not valid."""


class UnsupportedError(CkptdError):
    """Something cannot be stored or opened: an unknown type, a size past a limit, or a newer format."""


class MismatchError(CkptdError):
    """The snapshot does not fit the objects that it was to be restored into."""


class DisagreementError(MismatchError):
    """The ranks saved different values of something of which one value is needed."""


class NotFoundError(CkptdError, LookupError):
    """There is no such run, snapshot, tag or item."""


class DamageError(CkptdError):
    """A stored object is missing, short, or not what was written."""


class StoreError(CkptdError):
    """The store failed, refused or did not answer. This says nothing about what it holds."""


class DaemonError(CkptdError):
    """The daemon cannot be reached or started, or is of an incompatible version."""


class RankError(CkptdError):
    """Another rank of the job failed or did not arrive."""


class SaveError(CkptdError):
    """A save was not committed."""


def rebuild(kind: str, message: str) -> CkptdError:
    """The error that another process reported by its class name."""
    classes = {cls.__name__: cls for cls in (*CkptdError.__subclasses__(), *MismatchError.__subclasses__())}
    return classes.get(kind, CkptdError)(message)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, for a terminal or a log."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names`, and a count of the others."""
    listed = list(names)
    first = ", ".join(printable(str(name)) for name in listed[:most])
    return first + (f" and {len(listed) - most} more" if len(listed) > most else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 1, 2'."""
    ordered = sorted(ranks)
    return f"rank{'s' if len(ordered) > 1 else ''} {some(ordered, 16)}"
