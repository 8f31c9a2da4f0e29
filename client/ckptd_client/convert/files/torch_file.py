"""What `torch.save` writes: a zip archive, or before torch 1.6 a row of pickles. Tensors stay in the file.

torch's own zip reader is private, copies what it reads, and does not verify the checksums.
"""

import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from ckptd.errors import DamageError, UnsupportedError, UsageError, printable, some
from ckptd.format.decoder import blaming
from ckptd.system.threads import run_each
from ckptd_client.convert.files.arrays import storage_dtype
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.files.pickles import Window, unpickle
from ckptd_client.convert.files.rebuild import Rebuilder

ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHECKERS = 8
_BIG_ENDIAN = "was saved on a big-endian machine; load it with torch and save it again"

_Contents = tuple[Any, Callable[[str], memoryview]]
"""A pickle's records, and the bytes of each storage by key."""


def read_torch(inputs: Inputs, data: memoryview, where: str, path: str = "") -> Any:
    """The value in `data`, which stands at `path` of what is imported."""
    with blaming(f"{where} is cut short or damaged", DamageError, zipfile.BadZipFile, zlib.error, EOFError):
        root, storage = _zipped(data, where) if data[:4] == ZIP else _legacy(data, where)
    return Rebuilder(inputs, where, storage).run(root, path)


def _zipped(data: memoryview, where: str) -> _Contents:
    try:
        archive = zipfile.ZipFile(Window(data))
    except zipfile.BadZipFile:
        raise DamageError(
            f"{where} is cut short: it begins as torch.save's archives do, but their index is not at its end. "
            "Its save or its copy did not finish"
        ) from None
    names = archive.namelist()
    folders = [name.removesuffix("data.pkl") for name in names if name.rpartition("/")[2] == "data.pkl"]
    if not folders:
        raise UsageError(f"{where} is a zip archive that torch.save did not write; unpack it. It has {some(names, 3)}")
    folder = folders[0]
    if f"{folder}constants.pkl" in names:
        raise UnsupportedError(f"{where} is a TorchScript program; save torch.jit.load(...).state_dict() instead")
    members = {each.filename.removeprefix(folder): each for each in archive.infolist()}
    contents = {name: _member(archive, data, member) for name, member in members.items()}

    def check(name: str) -> None:
        # Checksums are zero if the writer had them turned off.
        if members[name].CRC and zlib.crc32(contents[name]) != members[name].CRC:
            raise DamageError(f"{where} is damaged: its record {printable(name):.200} does not match its checksum")

    run_each(check, members, _CHECKERS if len(data) > 16 << 20 else 1)
    if bytes(contents.get("byteorder", b"")) == b"big":
        raise UnsupportedError(f"{where} {_BIG_ENDIAN}")
    return unpickle(contents["data.pkl"], where)[0], lambda key: contents[f"data/{key}"]


def _member(archive: zipfile.ZipFile, data: memoryview, member: zipfile.ZipInfo) -> memoryview:
    if member.compress_type != zipfile.ZIP_STORED:  # unpacked and packed again by some other tool
        return memoryview(archive.read(member))
    start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
    if data[member.header_offset :][:4] != ZIP or start + member.file_size > len(data):
        raise zipfile.BadZipFile(f"{member.filename} is not where the index says")
    return data[start : start + member.file_size]


def _legacy(data: memoryview, where: str) -> _Contents:
    magic, position = unpickle(data, where)
    if magic != _LEGACY_MAGIC:
        raise UsageError(f"{where} is a plain pickle, which torch.save did not write")
    _, position = unpickle(data, where, position)
    system, position = unpickle(data, where, position)
    if not system["little_endian"]:
        raise UnsupportedError(f"{where} {_BIG_ENDIAN}")
    references: list[Any] = []
    root, position = unpickle(data, where, position, references)
    keys, position = unpickle(data, where, position)
    sizes = {each.args[2]: storage_dtype(each.args[1]).itemsize for each in references}
    storages = {}
    for key in keys:
        start = position + 8
        position = start + int.from_bytes(data[position:start], "little") * sizes[key]
        if position > len(data):
            raise DamageError(f"{where} is cut short: it ends within its tensors. Its save or its copy did not finish")
        storages[key] = data[start:position]
    return root, storages.__getitem__
