"""Threads, raw memory, pages, globs and units: what knows nothing of checkpoints.

It imports nothing of ckptd but its errors.
"""
