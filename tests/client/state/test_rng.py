"""A save leaves the random streams as they were."""

from types import SimpleNamespace

import torch

from ckptd_client import Client


class Generator:
    """A CUDA generator, as far as ckptd uses one."""

    def __init__(self):
        self.seed, self.offset, self.reseeded = 7, 0, False

    def get_state(self):
        return torch.tensor([self.seed, self.offset]).view(torch.uint8)

    def set_state(self, state):
        (self.seed, self.offset), self.reseeded = state.view(torch.int64).tolist(), True


def test_a_save_sets_a_gpus_generator_only_if_the_state_has_changed_it(store, monkeypatch):
    def state_dict():
        generators[1].offset += 4
        generators[2].seed = 8
        return {}

    generators = [Generator() for _ in range(3)]
    for name, value in {"default_generators": generators, "is_initialized": lambda: True}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with Client("run", store=store) as client:
        client.save({"drawing": SimpleNamespace(state_dict=state_dict)}, step=1)
    assert [(each.seed, each.offset, each.reseeded) for each in generators] == [(7, 0, False)] + [(7, 0, True)] * 2
