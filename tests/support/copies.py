"""Control over the copy that follows a save."""

import threading

import pytest
import torch

from ckptd_client.runtime import owners, trials
from ckptd_client.save.capture import Capture

needs_the_gate = pytest.mark.skipif(
    owners.is_alone in trials.FALLBACKS.values(), reason="this torch cannot count a storage's owners"
)


@pytest.fixture
def release(monkeypatch):
    """Holds the background copy back until the event is set, which is the worst timing for the gate."""
    event, drain = threading.Event(), Capture._drain

    def late(capture):
        if threading.current_thread() is not threading.main_thread():
            event.wait(60)
        drain(capture)

    monkeypatch.setattr(Capture, "_drain", late)
    yield event
    event.set()


def unused_graph():
    """A build without CUDA has the class, but refuses to call it."""
    if not torch.backends.cuda.is_built():
        return object.__new__(torch.cuda.CUDAGraph)
    if not torch.cuda.is_available():
        pytest.skip("this build makes no graph without a GPU")
    return torch.cuda.CUDAGraph()
