import msgspec
import pytest

from ckptd.daemon.peers.identity import Card, Identity
from ckptd.errors import DamageError
from ckptd.format.metadata import seal, unseal


def test_a_card_survives_json_and_is_safe_to_print():
    card = Card("no\x1bde", "::1", 7, Identity().certificate)
    assert unseal(seal(card), Card, "the card") == card
    assert str(card) == r"no\x1bde ([::1]:7)"


@pytest.mark.parametrize("change", [{"address": "localhost"}, {"port": 0}, {"certificate": ""}, {"host": "x" * 256}])
def test_a_bad_card_is_damage(change):
    fields = msgspec.to_builtins(Card("node", "127.0.0.1", 7, b"x"))
    with pytest.raises(DamageError, match="the card is malformed"):
        unseal(seal(fields | change), Card, "the card")
