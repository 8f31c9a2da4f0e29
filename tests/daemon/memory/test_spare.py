import re
from pathlib import Path

import pytest
import torch

from ckptd_client import Client
from support.jobs import eventually

MIB = 1 << 20


def lazily_free(daemon):
    """What the kernel may take back at any time."""
    return int(re.search(r"LazyFree: +(\d+)", Path(f"/proc/{daemon.process.pid}/smaps_rollup").read_text())[1]) << 10


def crash(store):
    model = torch.nn.Linear(2048, 4096, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    client = Client("run", store=store)
    client.save({"model": model, "optimizer": optimizer}, step=1).wait()
    client._open.close(RuntimeError())


@pytest.mark.parametrize(("budget", "expected"), [("1GiB", 64 * MIB), ("140MiB", 32 * MIB)])
def test_a_crashed_job_has_memory_for_its_optimizer_kept_within_the_budget_until_it_is_back(
    store, serve, budget, expected
):
    daemon = serve(store, "--budget", budget)
    crash(store)
    eventually(lambda: abs(lazily_free(daemon) - expected) < 2 * MIB)
    with Client("other", store=store):
        assert lazily_free(daemon) > expected // 2
    with Client("run", store=store):
        eventually(lambda: not lazily_free(daemon))
    assert daemon.status().slot_bytes + expected <= daemon.status().budget_bytes
