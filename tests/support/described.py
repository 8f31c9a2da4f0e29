"""Snapshots whose description for publishing is made by hand, which needs no transformers."""

from unittest import mock

import msgspec
import torch

from ckptd_client import Client
from ckptd_client.save.pretrained import Publishing
from ckptd_client.save.walk.leaves import VALUE, Leaf


def describing(document):
    """Within it, each save gives its item `model` this description."""

    def add(_, state, shown, walked):
        encoded = document if isinstance(document, bytes) else msgspec.json.encode(document)
        data = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        walked.leaves.append(Leaf("/described", data.dtype, data.shape, VALUE, data.device, None))
        walked.tensors.append(data)
        walked.items["model"] = msgspec.structs.replace(walked.items["model"], pretrained=("/described",))

    return mock.patch.object(Publishing, "add", add)


def save_described(store, tensors, *documents):
    """A snapshot for each document, by their refs."""
    with Client("run", store=store) as client:
        for step, document in enumerate(documents):
            with describing(document):
                client.save({"model": torch.nn.ParameterDict(tensors)}, step=step)
    return [f"run@{step}" for step in range(len(documents))]
