"""ckptd beside other checkpointers. Run `python -m benchmarks --help` from the repository's root."""
