"""Other tools' checkpoints as snapshots, and snapshots as torch's files.

It may import the public calls and below.
"""
