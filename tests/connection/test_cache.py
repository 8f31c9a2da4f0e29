"""The daemon's memory is never trusted."""

from ckptd_client import Client
from support.states import assert_same, frozen_copy, trained


def test_a_slot_that_has_changed_is_only_a_miss(store):
    state = trained(width=1024)
    with Client("run", store=store) as client:
        client.save(state, step=1).wait()
        for mapping in client._open.link.attachment._mappings.values():
            mapping.view[5000:5008] = b"garbled!"
        fresh = trained(1, width=1024, steps=0)
        client.restore(fresh)
    assert_same(frozen_copy(fresh), frozen_copy(state))
