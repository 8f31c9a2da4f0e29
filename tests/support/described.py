"""Snapshots whose description for publishing is made by hand, which needs no transformers."""

from unittest import mock

import msgspec
import torch

from ckptd_client import Client
from ckptd_client.save.pretrained import Publishing
from ckptd_client.save.walk.leaves import VALUE, Leaf


def save_described(store, tensors, *documents):
    """A snapshot for each document, by their refs."""
    model, refs = torch.nn.ParameterDict(tensors), []

    def add(_, state, shown, walked):
        encoded = document if isinstance(document, bytes) else msgspec.json.encode(document)
        data = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        walked.leaves.append(Leaf("/described", data.dtype, data.shape, VALUE, data.device, None))
        walked.tensors.append(data)
        walked.items["model"] = msgspec.structs.replace(walked.items["model"], pretrained=("/described",))

    with mock.patch.object(Publishing, "add", add), Client("run", store=store) as client:
        for step, document in enumerate(documents):  # noqa: B007
            client.save({"model": model}, step=step)
            refs.append(f"run@{step}")
    return refs
