"""The daemon: it owns the slots, writes them to the store, and commits.

It may import `ipc`, `reading` and below.
"""
