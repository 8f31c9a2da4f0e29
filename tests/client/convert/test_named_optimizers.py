"""An imported optimizer's state follows the names in its file."""

import torch

from ckptd_client import load_into
from ckptd_client.importing import import_checkpoint
from support.files import Net
from support.states import assert_same, frozen_copy


def test_moments_follow_the_parameter_names_in_a_file(file, store):
    def make(order):
        net = Net(order)
        return {"model": net, "optimizer": torch.optim.Adam(net.named_parameters())}

    old, new = make(("module", "attn_module")), make(("attn_module", "module"))
    for parameter in old["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    old["optimizer"].step()
    assert "by name" in "\n".join(import_checkpoint(file(frozen_copy(old)), "run", store=store).notes)
    load_into(new, "run", store=store)
    for name, parameter in old["model"].named_parameters():
        assert_same(new["optimizer"].state[new["model"].get_parameter(name)], old["optimizer"].state[parameter])
