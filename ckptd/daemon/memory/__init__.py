"""The slots, and the budget that bounds them.

It imports nothing else of the daemon.
"""
