"""Where a framework has no public hook: checking that what ckptd relies on is there, and wrapping it on one object."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from ckptd.errors import UnsupportedError


def require(owner: object, names: Iterable[str], called: str, release: str) -> None:
    """Refuse a release in which `owner` lacks one of the dotted `names`."""
    missing = []
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            missing.append(f"{called}.{name}")
    if missing:
        raise UnsupportedError(
            f"ckptd relies on {', '.join(missing)}, which {release} does not have; "
            "upgrade ckptd, or install another release"
        )


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[object]:
    """Within the block, a method of this one object is `wrapper`, which is given the real one first."""
    return mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name)))
