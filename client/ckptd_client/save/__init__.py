"""From a live state to filled slots: `walk` it, `plan` where its bytes go, and `capture` them.

It may import `job` and below, and never `restore`.
"""
