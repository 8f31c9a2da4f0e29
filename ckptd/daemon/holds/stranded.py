"""Commits that a lost node has left without a part. Only that node's partner, which has its address, can tell."""

import math
import time

from ckptd.daemon.holds.holding import Holding
from ckptd.daemon.holds.nodes import Nodes
from ckptd.daemon.holds.sealing import Sealer
from ckptd.errors import DaemonError, name_ranks
from ckptd.format import limits

_AFTER_RESTART, _OTHERWISE = 3.0, 20.0
"""Seconds for which the partner may fail to answer. A mistake costs only the steps since the last hold."""


class Stranded:
    def __init__(self, holding: Holding, nodes: Nodes, sealer: Sealer) -> None:
        self._holding, self._nodes, self._sealer = holding, nodes, sealer
        self._silent_since = math.inf

    def suspects(self) -> list[int]:
        """The commits that are still on their way after the trainers' end, if there is a hold to fall back on."""
        holding = self._holding
        with holding.changed:
            if holding.open or not holding.newest or not self._sealer.has_met:
                return []
            return sorted(holding.in_flight - holding.holds.keys())

    def check(self) -> None:
        """Fail those that need a partner that is gone. The last hold's commit waits for them, and so may a restart."""
        holding, partner, stored, began = self._holding, self._sealer.partner(), self._sealer.stored, time.monotonic()
        try:
            peer = self._nodes.peer(holding.launch, partner, _AFTER_RESTART)
            peer.get(f"inventory/{holding.id(holding.concluded)}", limits.DOCUMENT_BYTES)
            self._silent_since = math.inf
        except DaemonError as error:
            self._silent_since = min(self._silent_since, began)
            restarted = stored.repository.launches(holding.run)[-1:] != [holding.launch]
            if time.monotonic() < self._silent_since + (_AFTER_RESTART if restarted else _OTHERWISE):
                return
            for count in self.suspects():
                needed = 0 in partner.ranks or stored.without_part(count, partner.ranks)
                if needed and not stored.failure(count) and not stored.find(count):
                    reason = f"the node of {name_ranks(partner.ranks)} was lost: {error}"
                    stored.record_failure(count, min(partner.ranks), reason)
