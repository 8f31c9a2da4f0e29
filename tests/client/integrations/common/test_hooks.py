"""The integrations leave their frameworks as they found them."""

import importlib
import runpy
import sys

import pytest

from ckptd_client.integrations.lightning import CkptdCallback
from support.regression import fit


def framework_attributes():
    """Every function and method of the frameworks' modules that have been imported, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("lightning", "transformers", "accelerate"):
            for key, value in list(vars(module).items()):
                found[name, key] = value
                if type(value) is not type(sys) and issubclass(type(value), type):
                    found |= {(name, key, inner): each for inner, each in vars(value).items()}
    return {key: value for key, value in found.items() if callable(value)}


@pytest.mark.filterwarnings("ignore")
def test_the_integrations_patch_no_class_or_module_and_leave_the_trainer_as_it_was(store, tmp_path):
    importlib.import_module("ckptd_client.integrations.transformers")
    fit(tmp_path / "plain", 1)
    before = framework_attributes()
    assert (
        "lightning.pytorch.trainer.connectors.checkpoint_connector",
        "_CheckpointConnector",
        "resume_start",
    ) in before
    ours = [name for name in sys.modules if name.startswith("ckptd_client.integrations.")]
    # Each is run as its first import ran it.
    defined = set().union(*(runpy.run_path(sys.modules[name].__file__) for name in ours))
    assert {"CkptdCallback", "CkptdTrainer"} <= defined
    trainer = fit(tmp_path, 1, CkptdCallback("run", store=store), resume="last")
    after = framework_attributes()
    assert [key for key, value in before.items() if after.get(key) is not value] == []
    for owner in (trainer._checkpoint_connector, trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]
