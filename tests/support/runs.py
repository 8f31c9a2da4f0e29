"""One daemon for all the tests of a module, with a run for each save."""

import dataclasses
import tempfile
import uuid
from pathlib import Path

import pytest

import ckptd_client
from ckptd_client import Client
from support.daemons import Served


@dataclasses.dataclass
class Runs:
    """It can be passed to ranks, which must then name their runs."""

    store: str
    address: str

    def client(self, run=None, **options):
        return Client(run or f"run-{uuid.uuid4().hex}", address=self.address, **options)

    def save(self, state, run=None, **options):
        """Returns the run's name."""
        with self.client(run, **options) as client:
            client.save(state, step=1)
        return client.run

    def restore(self, state, run, **options):
        """Returns the notes, as one text."""
        with self.client(run) as client:
            return "\n".join(client.restore(state, **options).notes)

    def carry(self, saved, live, **options):
        return self.restore(live, self.save(saved), **options)

    def load(self, ref, **options):
        return ckptd_client.load(ref, store=self.store, **options)

    def load_into(self, state, ref, **options):
        return "\n".join(ckptd_client.load_into(state, ref, store=self.store, **options).notes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("store"))
    with tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/tmp") as folder:
        daemon = Served(store, Path(folder, "runs.sock"), ())
        yield Runs(store, daemon.address)
        daemon.kill()
