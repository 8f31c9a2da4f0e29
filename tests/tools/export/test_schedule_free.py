"""A schedule-free optimizer's weights are published as its `eval()` would make them, or not at all."""

import pytest
import torch

from ckptd.errors import UsageError
from ckptd.export import export
from ckptd_client import Client
from support.frameworks import call, frameworks  # noqa: F401


def train_and_publish(store):
    import schedulefree

    from support.pretrained import TOKENS, contents, tiny

    def published(state):
        client.save(state, step=1).wait()
        export("run", "out", store=store, format="hf", force=True)
        return contents("out")[0]

    def wrapper(parameters, lr):
        return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, lr))

    kinds = schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree, schedulefree.AdamWScheduleFreeReference
    with Client("run", store=store) as client:
        for kind in (*kinds, wrapper):
            model = tiny("MixtralForCausalLM")
            optimizer = kind(model.parameters(), lr=0.1)
            optimizer.train()
            for _ in range(3):
                model(TOKENS, labels=TOKENS).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            state = {"model": model, "optimizer": optimizer}
            for lacking in [{"model": model}, state][: 1 + (kind is wrapper)]:
                with pytest.raises(UsageError, match="schedule-free optimizer was in training mode"):
                    published(lacking)
            model.save_pretrained("training")
            found = [] if kind is wrapper else [published(state)]
            optimizer.eval()
            model.save_pretrained("right")
            right, wrong = contents("right")[0], contents("training")[0]
            for weights in (*found, published(state)):
                torch.testing.assert_close(weights, right, rtol=0, atol=1e-6)
            assert max((right[name] - wrong[name]).abs().max() for name in right) > 1e-3


def test_the_weights_are_those_of_eval_mode(store):
    call(train_and_publish, None, store)
