"""How large a snapshot may be. Writers refuse past these, and readers trust nothing beyond them."""

TENSORS = 1_000_000
"""In one part."""
METADATA_BYTES = 256 << 20
"""Of one part: its tensor table and all its values."""
DOCUMENT_BYTES = 2 * METADATA_BYTES
"""The same, with the digests that the daemon adds."""
GROUPS = 1024
"""The sets of ranks with which one rank shares tensors."""
COMMIT_BYTES = 16 << 20
NESTING = 64
DIMENSIONS = 32
BOXES = 1024
"""Of one interleaved tensor, on one rank."""
TENSOR_NAME = 1024
"""Characters."""
NAME = 128
"""UTF-8 bytes in the name of a run, tag, item or metric."""
METRICS = 10_000
RANKS = 99_999
