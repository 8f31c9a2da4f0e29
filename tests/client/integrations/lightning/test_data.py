"""The data and the RNG streams of a fit at another world size."""

from support.frameworks import call, frameworks  # noqa: F401
from support.lightning_calls import fit


def test_another_world_size_gets_new_streams(store):
    call(fit, 2, store, max_epochs=1, net={"loader": "torch"})
    (resumed,), said = call(fit, None, store, resume="last", net={"loader": "torch"})
    assert resumed["step"] == 12
    assert "the world size was 2 and is 1" in said
