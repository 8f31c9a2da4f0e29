"""Pairing what is live with what was saved, by name. Nothing live changes until all of it fits.

It may import `restore.filler`, `data`, `state` and `runtime`.
"""
