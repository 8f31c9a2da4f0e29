"""Which certificates a run trusts."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from ckptd.daemon.peers.identity import Card
from ckptd.daemon.resources import explain, log_event

BETWEEN_READS = 0.25
"""Seconds after a read that was in vain. Anyone who can connect can cause one, so this is all the load that strangers
can put on the store."""

Cards = Callable[[set[str]], Iterable[Card]]
"""Gives the cards of those daemons that have one, by their ids. It may add others."""


class Trust:
    def __init__(self, cards: Cards) -> None:
        self._cards = cards
        self._known: dict[str, bytes] = {}
        self._asked: list[str] = []
        self._reading = threading.Lock()
        self._began = self._in_vain = -BETWEEN_READS

    def __contains__(self, id: str) -> bool:
        return id in self._known

    def find(self, id: str, patience: float) -> bytes | None:
        """That daemon's certificate. It is unknown only if a read that began after this call did not find it."""
        self._asked.append(id)
        asked = time.monotonic()
        if id not in self._known and self._reading.acquire(timeout=patience):
            try:
                if id not in self._known and self._began <= asked:
                    time.sleep(max(self._in_vain + BETWEEN_READS - time.monotonic(), 0))
                    self._read()
                    self._in_vain = self._in_vain if id in self._known else time.monotonic()
            finally:
                self._reading.release()
        self._asked.remove(id)
        return self._known.get(id)

    def refresh(self) -> None:
        with self._reading:
            self._read()

    def _read(self) -> None:
        self._began = time.monotonic()
        try:
            self._known = {card.id: card.certificate for card in self._cards({*self._asked, *self._known})}
        except Exception as error:  # the daemons that are known stay so, and holds go on without the store
            log_event("cards_unread", logging.WARNING, reason=explain(error))
