"""A rank's place in its job: the other ranks, its daemon, its saves in flight, and preemption.

It may import `runtime`.
"""
