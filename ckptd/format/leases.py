"""A lease: a reader's word that it needs some of a run's snapshots. All of it is in the name of an empty object.

It lies among the tags, which every prune lists anyway. No tag begins with a dot.
"""

import re
from typing import NamedTuple

from ckptd.format import keys

TERM = 120.0
"""Seconds after which a lease has run out. Its holder replaces it by one of another name long before."""
BEFORE_ALL = keys.snapshot_id(keys.launch_id(0, "0" * 8), 0)

_NAME = re.compile(
    rf"\.lease-(?P<token>[0-9a-f]{{8}})-(?P<time>[0-9]{{1,12}})-(?P<reach>at|from|after)@(?P<id>{keys.ID.pattern})"
)


class Lease(NamedTuple):
    token: str
    time: int
    """When it was made, in Unix seconds by its holder's clock."""
    reach: str
    """Whether it covers the snapshot "at" `id`, those "from" that one on, or those "after" it."""
    id: str

    @classmethod
    def parse(cls, name: str) -> "Lease | None":
        match = _NAME.fullmatch(name)
        return cls(match["token"], int(match["time"]), match["reach"], match["id"]) if match else None

    def key(self, run: str) -> str:
        return keys.under(run, keys.TAGS, f".lease-{self.token}-{self.time}-{self.reach}@{self.id}")

    def covers(self, id: str) -> bool:
        if id == self.id:
            return self.reach != "after"
        return self.reach != "at" and keys.order(id) > keys.order(self.id)
