"""Optional lossless compression of chunks, as Zarr's core blosc codec with a byte shuffle and zstd."""

import struct

# On real weights and Adam state, higher levels and blosc's own, smaller blocks were both slower and larger.
_LEVEL, _BLOCK = 1, 1 << 20


def codec(element_size: int) -> dict[str, object]:
    settings = {"cname": "zstd", "clevel": _LEVEL, "shuffle": "shuffle", "typesize": element_size, "blocksize": _BLOCK}
    return {"name": "blosc", "configuration": settings}


def compress(chunk: memoryview, element_size: int) -> bytes:
    import numpy as np  # both are slow to import, and seldom needed
    from numcodecs import blosc

    elements = np.frombuffer(chunk, f"V{element_size}")  # blosc shuffles by the size of the items
    return bytes(blosc.compress(elements, b"zstd", _LEVEL, blosc.SHUFFLE, _BLOCK))


def decompress(stored: bytes | memoryview, chunk: memoryview) -> bool:
    """Fill `chunk`, or return False if `stored` is not a compressed chunk of that size."""
    from numcodecs import blosc

    # blosc believes the two lengths in its header.
    if len(stored) < 16 or struct.unpack_from("<4xI4xI", stored) != (len(chunk), len(stored)):
        return False
    try:
        blosc.decompress(stored, chunk)
    except RuntimeError:
        return False
    return True
