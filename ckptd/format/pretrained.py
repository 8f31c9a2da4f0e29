"""What a snapshot carries so that a Hugging Face model can be published from it, with no library and no code."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from ckptd.format.metadata import Dimensions
from ckptd.format.shard import Count

DOCUMENT_BYTES = 256 << 20
FILES = 1000
"""In one document."""
DEPTH = 8
"""Of the steps that lead to one weight."""

_NAME = r"\w[\w.+ -]{0,59}"
_PATH = re.compile(rf"({_NAME}/){{0,2}}{_NAME}")
_WEIGHTS = re.compile(r".*(\.safetensors|\.index\.json|model[^/]*\.bin)", re.IGNORECASE)


class Take(Struct, array_like=True, tag="take"):
    """A strided view of other elements, in row-major order."""

    of: "Elements"
    offset: Count
    shape: Dimensions
    strides: Dimensions


class Join(Struct, array_like=True, tag="join"):
    """Matrices of `rows` rows each, side by side."""

    parts: Annotated[list["Elements"], Meta(min_length=1)]
    rows: Annotated[int, Meta(ge=1, le=2**53)]


class Zeros(Struct, array_like=True, tag="zeros"):
    count: Count


Elements = str | Take | Join | Zeros
"""A flat run of elements. A string is a name in the item, and stands for all of that tensor."""


class Weight(Struct, array_like=True):
    shape: Dimensions
    elements: Elements
    precise: bool = False
    """The model needs it in its own dtype, whatever the others have."""


class Pretrained(Struct, omit_defaults=True):
    """A share of the folder that `save_pretrained` would write."""

    model: str | None = None
    """The prefix of the model's names in the item. None for what goes with every model, as a tokenizer does."""
    files: Annotated[dict[str, bytes], Meta(max_length=FILES)] = {}
    weights: Annotated[dict[str, dict[str, Weight]], Meta(max_length=FILES)] = {}
    """By file, and by the name that it has there."""
    unused: list[str] = []
    """The model's other names."""
    optimizers: list[str] = []
    """The schedule-free optimizers that were in training mode, by item. One that is not in the state is ''."""
    refusal: str = ""
    """Why the folder cannot be written."""


def is_path(name: str) -> bool:
    """Whether a name stays inside a folder, and is not hidden."""
    return bool(_PATH.fullmatch(name))


def is_weights(name: str) -> bool:
    """Whether a loader may take a file for weights. Those come from the tensors alone."""
    return bool(_WEIGHTS.fullmatch(name))


def names_used(elements: Elements) -> list[str]:
    if isinstance(elements, Take):
        return names_used(elements.of)
    if isinstance(elements, Join):
        return [name for part in elements.parts for name in names_used(part)]
    return [elements] if isinstance(elements, str) else []
