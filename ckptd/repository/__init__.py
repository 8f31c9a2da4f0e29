"""A store's runs and snapshots: launches, the commit protocol, tags, retention and sweeping.

It may import `stores`, `format` and `system`.
"""

from ckptd.repository.lookup import Repository

__all__ = ["Repository"]
