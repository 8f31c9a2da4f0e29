"""One pass over a state at the moment of a save: its values as trees, and its tensors by name.

It may import `save.gate`, `state` and `runtime`.
"""
