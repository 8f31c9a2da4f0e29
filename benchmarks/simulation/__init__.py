"""A job of thousands of ranks, a few at a time: ckptd's own planning, commit and restore, with no tensor's bytes."""
