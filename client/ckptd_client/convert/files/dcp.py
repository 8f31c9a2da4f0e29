"""A folder that `torch.distributed.checkpoint` wrote, on any number of ranks.

DCP's own reader runs code from the folder: it unpickles the metadata, and every value that is not a tensor.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptd.errors import DamageError, UnsupportedError, printable, some
from ckptd.format import limits
from ckptd.format.boxes import Box, tiles
from ckptd.format.decoder import blaming
from ckptd_client.convert.files.arrays import CONSTANTS
from ckptd_client.convert.files.inputs import Inputs, beside, shown
from ckptd_client.convert.files.pickles import name_of, unpickle
from ckptd_client.convert.files.torch_file import ZIP, read_torch
from ckptd_client.runtime.tensors import as_bits

METADATA = ".metadata"


class _Entry(NamedTuple):
    path: tuple[str | int, ...]
    """Where it stood before DCP flattened the state."""
    shape: tuple[int, ...] | None
    """None for a value that is not a tensor."""
    dtype: torch.dtype | None
    pieces: list[tuple[Box | None, dict[str, Any]]]
    """Each with its file, offset and length."""


class _Flattened(dict[Any, Any]):
    """A dict or list that DCP took apart, unlike one that it stored whole."""


def is_dcp(folder: Path) -> bool:
    return os.path.lexists(folder / METADATA) or any(folder.glob("*.distcp"))


def read_dcp(inputs: Inputs, folder: Path) -> Any:
    listing = folder / METADATA
    if not os.path.lexists(listing):
        if any(folder.glob(f"__*{METADATA}")):
            raise UnsupportedError(f"{shown(folder)} was saved with use_collectives=False, so it is not one checkpoint")
        raise DamageError(
            f"{shown(folder)} has DCP's data but not its {METADATA}: the save did not finish, "
            "or the hidden file was not copied"
        )
    metadata, _ = unpickle(inputs.map(listing), shown(listing))
    if name_of(metadata) != "torch.distributed.checkpoint.metadata.Metadata":
        found = printable(name_of(metadata) or type(metadata).__name__)
        raise UnsupportedError(f"{shown(listing)} is a pickled {found:.200}, not DCP's Metadata; none of it was run")
    with blaming(f"{shown(listing)} is malformed"):
        entries = [entry for entry in _entries(metadata.state) if not _is_excluded(inputs, entry.path)]
        state = _Flattened()
        for entry, value in zip(entries, _Reader(inputs, listing).values(entries), strict=True):
            inner = state
            for key in entry.path[:-1]:
                inner = inner.setdefault(key, _Flattened())
            inner[entry.path[-1]] = value
        return _unflattened(state, "", inputs.notes)


def _entries(metadata: dict[str, Any]) -> list[_Entry]:
    def sizes(record: Any) -> tuple[int, ...]:
        return tuple(map(int, record.args[0]))

    places = {
        (index.state["fqn"], sizes(index.state["offset"]) if index.state.get("offset") else None): place.state
        for index, place in metadata["storage_data"].items()
    }
    paths, entries = metadata.get("planner_data") or {}, []
    for name, record in metadata["state_dict_metadata"].items():
        path = tuple(paths.get(name, (name,)))
        if not 0 < len(path) <= limits.NESTING:
            raise ValueError(f"a path of {len(path)} keys")
        if record.name.endswith(".BytesStorageMetadata"):
            entries.append(_Entry(path, None, None, [(None, places[name, None])]))
            continue
        boxes = [Box(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"])) for chunk in record.state["chunks"]]
        properties = record.state["properties"].state
        dtype = CONSTANTS[(properties["dtype"] if isinstance(properties, dict) else properties[0]).name]
        pieces = [(box, places[name, box.start]) for box in dict.fromkeys(boxes) if box.size]
        entries.append(_Entry(path, sizes(record.state["size"]), dtype, list(pieces)))
    return entries


def _is_excluded(inputs: Inputs, path: Sequence[str | int]) -> bool:
    return bool(inputs.exclude) and any(inputs.excludes(_text(path[: end + 1])) for end in range(len(path)))


def _text(path: Sequence[str | int]) -> str:
    return "/".join(map(str, path))


class _Reader:
    def __init__(self, inputs: Inputs, listing: Path) -> None:
        self._inputs, self._listing = inputs, listing
        self._files: dict[str, memoryview] = {}

    def values(self, entries: list[_Entry]) -> list[Any]:
        values = []
        for entry in entries:
            each = self._pieces(entry)
            if len(each) == 1:
                values.append(each[0])
                continue
            assert entry.shape is not None and entry.dtype
            whole = self._inputs.scratch.empty(entry.shape, entry.dtype)
            for (box, _), piece in zip(entry.pieces, each, strict=True):
                assert box
                as_bits(whole)[box.slices(Box.whole(entry.shape))].copy_(as_bits(piece.resolve_conj()))
            values.append(whole)
        return values

    def _pieces(self, entry: _Entry) -> list[Any]:
        name = _text(entry.path)
        pieces = [self._read(place, name) for _, place in entry.pieces]
        if entry.shape is None:
            return pieces
        boxes, whole = [box for box, _ in entry.pieces if box], Box.whole(entry.shape)
        if not (all(box.meet(whole) == box for box in boxes) and tiles(boxes, whole)):
            raise DamageError(f"the pieces of {printable(name)} in {shown(self._listing)} do not make it whole")
        if [(tuple(piece.shape), piece.dtype) for piece in pieces] != [(box.shape, entry.dtype) for box in boxes]:
            raise DamageError(
                f"{printable(name)} is not stored as {shown(self._listing)} describes it; "
                "the folder may mix the files of two saves"
            )
        return [piece.detach() for piece in pieces]

    def _read(self, place: dict[str, Any], name: str) -> Any:
        file, start, length = place["relative_path"], place["offset"], place["length"]
        where = shown(self._listing.parent / file)
        if transforms := place.get("transform_descriptors"):
            raise UnsupportedError(f"{where} was written through DCP's extension {some(transforms)}, which is not read")
        if file not in self._files:
            self._files[file] = self._inputs.map(beside(self._inputs, self._listing, file))
        data = self._files[file][start : start + length]
        if len(data) < length:
            raise DamageError(f"{where} is cut short: it ends before {printable(name)}")
        if not bytes(data[:4]).startswith((ZIP, b"\x80")):
            raise DamageError(
                f"{where} does not have {printable(name)} where the metadata says: it is damaged, belongs to "
                "another save, or is not in DCP's default serialization format"
            )
        return read_torch(self._inputs, data, where, name)


def _unflattened(value: Any, path: str, notes: list[str]) -> Any:
    """DCP turns every key into a string and drops empty dicts. An integer in a path is an index into a list."""
    if type(value) is not _Flattened:
        return value
    value = {key: _unflattened(child, f"{path}/{key}", notes) for key, child in value.items()}
    if value and all(type(key) is int for key in value):
        if max(value) > limits.TENSORS:
            raise ValueError(f"a list of {max(value)} entries")
        return [value.get(index, {}) for index in range(max(value) + 1)]
    if any(str(key).startswith("param_groups.") for key in value):
        return _optimizer_from_flat(value)
    if isinstance(value.get("param_groups"), list):
        numbers = {str(each): each for group in value["param_groups"] for each in group.get("params", ())}
        return value | {"state": {numbers.get(key, key): each for key, each in value.get("state", {}).items()}}
    if value and all(str(key).isdecimal() for key in value):
        if path.endswith("/milestones"):  # of MultiStepLR, which would never meet a step that is a string
            return Counter({int(key): count for key, count in value.items()})
        if not path.endswith("/state") and not all(isinstance(each, torch.Tensor) for each in value.values()):
            notes.append(f"DCP stores keys as strings, so those of {path[1:]} are, even if they were integers")
    return value


def _optimizer_from_flat(flat: dict[str, Any]) -> dict[str, Any]:
    """From the keys `state.NAME.exp_avg` and `param_groups.NAME.lr` of `flatten_optimizer_state_dict=True`."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(name, {})[setting] = value
    state: dict[str, Any] = {}
    extra = {}
    for key, value in flat.items():
        parts = key.split(".")
        end = next((end for end in range(len(parts) - 1, 1, -1) if ".".join(parts[1:end]) in settings), 0)
        if parts[0] == "state" and end:
            inner = state.setdefault(".".join(parts[1:end]), {})
            for part in parts[end:-1]:
                inner = inner.setdefault(part, {})
            inner[parts[-1]] = value
        elif parts[0] != "param_groups":
            extra[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, each in settings.items():
        groups.setdefault(repr(sorted(each.items())), each | {"params": []})["params"].append(name)
    return {"state": state, "param_groups": list(groups.values()), **extra}
