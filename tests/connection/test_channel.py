"""gRPC stays out of forks."""

from torch.utils.data import DataLoader

from ckptd_client import Client, load
from support.jobs import Job
from support.states import trained


def forking_workers(rank, store):
    state = trained(width=1024)
    with Client("run", store=store, keep_last=1) as client:
        for epoch in range(25):
            client.save(state, step=epoch)
            assert sum(int(batch) for batch in DataLoader(range(4), num_workers=2)) == 6
    return load("run", store=store, items="model")["model"].keys() == state["model"].state_dict().keys()


def test_forked_loader_workers_cause_no_hang_and_no_noise(store):
    with Job(forking_workers, None, store) as job:
        assert job.results() == [True]
        assert job.output() == ""
