"""From a snapshot to a live state: `choose` it, `match` it with the state, and fill the tensors.

It may import `job` and below, and never `save`.
"""
