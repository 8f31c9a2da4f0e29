"""Reading any run without a daemon, write access or other ranks."""

import logging
from collections.abc import Iterable, MutableMapping
from typing import Any

from ckptd.errors import MismatchError, NotFoundError, some
from ckptd.reading.catalog import Catalog, find
from ckptd.reading.reader import check_matches
from ckptd.stores import Location
from ckptd_client.job.ranks import Ranks, my_place
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.match.values import plain_value
from ckptd_client.restore.restoration import Restoration, Restored, announce, blaming_malformed
from ckptd_client.runtime.gc_pause import collection_paused

log = logging.getLogger("ckptd")


def load(
    ref: str, *, store: Location = None, items: str | Iterable[str] | None = None, rank: int | None = None
) -> dict[str, Any]:
    """A snapshot's items as ordinary CPU state_dicts and values, like `torch.load`.

    Only the `items` named are read. Sharded tensors come whole. Where the ranks saved different values, `rank` says
    whose to take.
    """
    catalog = Catalog.open(ref, store, rank)
    snapshot = catalog.snapshot
    names = catalog.outer_items if items is None else [items] if isinstance(items, str) else list(items)
    if unknown := [name for name in names if name not in catalog.items]:
        raise NotFoundError(f"{snapshot} has no item {some(unknown)}; it has {some(catalog.items)}")
    filler = Filler(catalog, cpu_only=True)
    try:
        with blaming_malformed(catalog), collection_paused():
            values = {name: plain_value(filler, name) for name in names}
        check_matches(catalog)
    except MismatchError as error:
        error.add_note("With load, choose the items with items=[...], or one rank's values with rank=0.")
        raise
    filler.read()
    for note in snapshot.notes + filler.notes + catalog.notes():
        log.warning("ckptd: %s", note)
    return values


def load_into(
    state: MutableMapping[str, Any],
    ref: str,
    *,
    store: Location = None,
    exclude: str | Iterable[str] = (),
    strict: bool = True,
) -> Restored:
    """Like `Client.restore`, for inference and warm starts: from any run, and leaving the RNG alone.

    It is not collective, so any rank may call it by itself.
    """
    options, place = Options.of(exclude, strict, rng=False), my_place()
    repository, snapshot = find(ref, store)
    restored = Restoration(repository, Ranks(0, alone=True), place, state, options).attempt(snapshot, [])
    announce(restored, "loaded", place[0])
    return restored
