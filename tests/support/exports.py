"""For tests of export."""

import numpy as np
import zarr

from ckptd_client import Client


def save(store, state, run="run"):
    with Client(run, store=store) as client:
        client.save(state, step=7, epoch=2, metrics={"loss": float("nan")})


def arrays_of(group):
    return {name: np.asarray(node[...]) for name, node in group.members(None) if isinstance(node, zarr.Array)}
