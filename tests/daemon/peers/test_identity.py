import json

import pytest

from ckptd.daemon.peers.identity import Card, Identity
from ckptd.errors import DamageError


def test_a_card_survives_json_and_is_safe_to_print():
    card = Card("no\x1bde", "::1", 7, Identity().certificate)
    assert Card.decode(card.encode()) == card
    assert str(card) == r"no\x1bde ([::1]:7)"


@pytest.mark.parametrize("change", [{"address": "localhost"}, {"port": 0}, {"certificate": ""}, {"host": "x" * 256}])
def test_a_bad_card_is_damage(change):
    fields = json.loads(Card("node", "127.0.0.1", 7, b"x").encode())
    with pytest.raises(DamageError, match="card is not valid"):
        Card.decode(json.dumps(fields | change).encode())
