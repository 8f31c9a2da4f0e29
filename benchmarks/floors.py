"""Bare code that does only what a command cannot avoid: no metadata, no names, no daemon, and no import of ckptd.

Each works on the float32 shards in a run's folder.
"""

import io
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

_CHUNK, _BLOCK = 4 << 20, 1 << 18
_SHARDS = "rank-00000/float32/c.*"


def load(run: str) -> memoryview:
    """Read the shards of a run's only snapshot straight into new huge pages, and hash them."""
    paths = list(Path(run).glob(f"*/{_SHARDS}"))
    starts = np.cumsum([0, *(path.stat().st_size for path in paths)])
    memory = huge_pages(starts[-1])

    def read(index: int) -> None:
        place = memory[starts[index] : starts[index + 1]]
        with _open(paths[index], "rb") as file:
            for start in range(0, len(place), _CHUNK):
                file.readinto(chunk := place[start : start + _CHUNK])
                xxhash.xxh3_128_digest(chunk)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(len(paths))))
    return memory


def average(run: str, out: str, *, compute: bool = True) -> None:
    """Read and hash all snapshots, and hash, write and sync their mean. Without `compute`, only the disk works."""
    first, *others = sorted(Path(run).glob("0*"))
    shards = {path.relative_to(first): path.stat().st_size for path in first.glob(_SHARDS)}
    waiting = iter(shards.items())

    def work(_: int) -> None:
        chunk, result = huge_pages(_CHUNK), huge_pages(max(shards.values()))
        sums = np.frombuffer(huge_pages(2 * _CHUNK), np.float64)
        for name, size in waiting:
            files = [_open(snapshot / name, "rb") for snapshot in (first, *others)]
            for start in range(0, size, _CHUNK):
                for file in files:
                    values = np.frombuffer(chunk, np.float32, file.readinto(chunk) // 4)
                    if compute:
                        xxhash.xxh3_128_digest(values.data)
                        place = sums[: len(values)]
                        np.copyto(place, values) if file is files[0] else np.add(place, values, out=place)
                if compute:
                    means = np.frombuffer(result, np.float32, len(values), start)
                    xxhash.xxh3_128_digest(np.divide(place, len(files), out=means).data)
            with _open(Path(out, name.name), "xb") as written:
                written.write(result[:size])
                os.fsync(written.fileno())
            for file in files:
                file.close()

    os.mkdir(out)
    _on_threads(work, 8)


def diff(run: str) -> None:
    """Read and hash two snapshots, and take the count, the largest and the norm of the differences."""
    old, new = sorted(Path(run).glob("0*"))[:2]
    waiting = iter([path.relative_to(old) for path in old.glob(_SHARDS)])

    def work(_: int) -> None:
        a, b = (np.frombuffer(huge_pages(_CHUNK), np.float32) for _ in range(2))
        delta, differs = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, bool)
        for name in waiting:
            with _open(old / name, "rb") as before, _open(new / name, "rb") as after:
                while count := min(before.readinto(a.data), after.readinto(b.data)) // 4:
                    for each in a, b:
                        xxhash.xxh3_128_digest(each[:count].data)
                    for block in (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)):
                        np.abs(np.subtract(b[block], a[block], out=delta), out=delta).max()
                        np.count_nonzero(np.not_equal(a[block], b[block], out=differs))
                        for each in delta, a[block]:
                            each.dot(each)

    _on_threads(work, 4)


def _on_threads(work: Callable[[int], None], count: int) -> None:
    # The shards' headers are taken for numbers too.
    with ThreadPoolExecutor(count, initializer=np.seterr, initargs=("ignore",)) as pool:
        list(pool.map(work, range(count)))


def huge_pages(nbytes: int) -> memoryview:
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _open(path: Path, mode: str) -> io.FileIO:
    return io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT))
