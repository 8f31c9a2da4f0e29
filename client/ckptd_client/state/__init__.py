"""What saving and restoring must both know of live objects: kinds, names, placements and RNG streams.

It may import `runtime`.
"""
