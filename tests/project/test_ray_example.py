"""examples/with_ray.py, on a real Ray that has no way out of this machine."""

import os
import subprocess
import sys
import tempfile

import pytest

import ckptd_client
from ckptd.format import keys
from support import network
from support.frameworks import EXAMPLES, snapshots
from support.jobs import PATIENCE
from support.states import assert_same

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not network.allowed(), reason="needs network namespaces")]

# Whatever its settings, Ray may ask a cloud's metadata address where it runs, and it listens on every interface. So it
# gets a network with only a loopback. It gets a space of processes too, all of which end when the first does.
_ALONE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def run(home, *arguments):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # with which it has no need to ask
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as short:  # for the paths of its sockets
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": str(home), "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the node is 127.0.0.1, and looks for no route out
        environment |= {"RAY_memory_monitor_refresh_ms": "0", "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(1 << 27)}
        environment |= {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(PATIENCE)}  # a busy machine takes over its 60
        command = [*_ALONE, sys.executable, EXAMPLES / "with_ray.py", *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_worker_dies_and_the_job_equals_one_that_never_stopped(store, tmp_path):
    run(tmp_path, "--store", store, "--steps", 30, "--name", "straight")
    run(tmp_path, "--store", store, "--steps", 30, "--kill-at", 25)
    before, after = snapshots(store, "ray")
    assert (before.step, after.step, after.commit.parent) == (20, 30, before.id)
    assert keys.launch_of(before.id) != keys.launch_of(after.id)
    for rank in 0, 1:
        assert_same(*(ckptd_client.load(name, store=store, rank=rank) for name in ("ray", "straight")))
