"""Small changes to JSON documents and to text, of the kinds that parsers get wrong."""

import copy
import json
import random
from typing import Any

from ckptd.format import values
from ckptd.format.dtypes import DTYPES

_NUMBERS = [0, 1, -1, 2, 7, 64, 65, 4096, 4097, 2**22, 2**31, 2**32, 10**10, 2**53, 2**63, 2**64, 10**400, 0.5, 1e308]
_TAGS = [*values.TENSOR_TAGS, *values.GENERATOR_TAGS, *values.SEQUENCES, *values.REBUILT, *values.NAMESPACES, *DTYPES]
_TEXTS = ["", ".", "..", "/", "../..", "@", "*", "\0", "\n", "\x1b[2J", "\ud800", "é", "٣", "²", "-", "9" * 5000, " "]
_TEXTS += ["latest", "best", "NaN", "1e999999999", "os:system", "cuda:99", "meta", "O", "V999999999", "0001-00000000"]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": {}}, [2**31, 2**31], [0, 2**53]]

_Place = tuple[Any, Any]
"""A list or dict, and an index or key in it."""


def mutate_text(text: str, rng: random.Random) -> str:
    start = rng.randint(0, len(text))
    stop = rng.choice([start, start + 1, rng.randint(start, len(text))])
    return text[:start] + rng.choice([*_TEXTS, chr(rng.randrange(0x110000)), text]) + text[stop:]


def mutate_document(body: bytes, rng: random.Random) -> tuple[bytes, list[str]]:
    """A changed document, and what was done to it."""
    if rng.random() < 0.05:
        at, patch = rng.randrange(len(body)), rng.choice([rng.randbytes(1), b"", b"[" * 5000, b"\xff", b'"', b","])
        return body[:at] + patch + body[at + 1 :], [f"byte {at} = {patch[:8]!r}"]
    root, done = [json.loads(body)], []
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        (holder, key), path = _pick(root, rng)
        action = rng.choice(["change"] * 6 + ["graft", "graft", "drop", "repeat", "rename", "nest"])
        if action == "drop" and holder is not root:
            del holder[key]
        elif action == "repeat" and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        elif action == "rename" and isinstance(holder, dict):
            holder[key := mutate_text(key, rng)] = holder.pop(path[-1])
        elif action == "graft":
            (other, index), _ = _pick(root, rng)
            holder[key] = copy.deepcopy(other[index])
        elif action == "nest":
            for _ in range(rng.choice([1, 1, 100])):
                holder[key] = ["list", holder[key]]
        else:
            holder[key] = _change(holder[key], rng)
        done.append(f"{action} {path[1:]!r:.200}" + ("" if action in ("drop", "nest") else f" to {holder[key]!r:.100}"))
    return json.dumps(root[0], separators=(",", ":")).encode(), done


def _pick(root: list[Any], rng: random.Random) -> tuple[_Place, list[Any]]:
    """A place and its path. Branches are weighed by the root of their size, so small ones get their turn too."""
    holder, path = root, [0]
    while isinstance(child := holder[path[-1]], list | dict) and child and rng.random() < 0.92:
        keys = list(child if isinstance(child, dict) else range(len(child)))
        holder = child
        path += rng.choices(keys, [min(len(repr(child[key])), 4000) ** 0.5 for key in keys])
    return (holder, path[-1]), path


def _change(value: Any, rng: random.Random) -> Any:
    if type(value) is int and rng.random() < 0.8:
        return rng.choice([value + 1, value - 1, value * 2, value // 2, -value, *rng.sample(_NUMBERS, 5)])
    if type(value) is str and rng.random() < 0.8:
        return rng.choice(_TAGS) if value in _TAGS else rng.choice([mutate_text(value, rng), rng.choice(_TEXTS)])
    return copy.deepcopy(rng.choice(rng.choice([_NUMBERS, _TAGS, _TEXTS, _OTHERS])))
