"""A save's way from filled slots to its commit: a writer for each part, then the committer.

Of the daemon, it may import `resources` and `memory`.
"""
