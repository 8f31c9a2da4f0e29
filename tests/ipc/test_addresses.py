"""Where daemons listen, and which processes share one."""

from pathlib import Path

import pytest

from ckptd import DaemonError, UsageError
from ckptd.ipc import addresses
from ckptd.ipc.addresses import Address


@pytest.mark.parametrize(
    "step", ["0::/system.slice/slurmstepd.scope/job_7/step_{}/user", "9:memory:/slurm/uid_1/job_7/step_{}"]
)
def test_the_tasks_of_a_slurm_step_count_as_one_job(step):
    tasks = [[addresses.job_cgroup(f"{step.format(n)}/task_{task}\n1:cpu:/\n") for task in (0, 1)] for n in (0, 1)]
    assert tasks[0][0] == tasks[0][1] != tasks[1][0]
    assert addresses.job_cgroup("0::/jobs/task_1\n") != addresses.job_cgroup("0::/jobs/task_2\n")


def test_addresses(monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/run")
    spellings = ["unix:/run/d.sock", "unix:///run/d.sock", "/run/d.sock", "unix:run/d.sock", "./run/d.sock", "~/d.sock"]
    spellings += [Path("run/d.sock"), Path("unix:/run/d.sock")]
    assert {str(Address.parse(text)) for text in spellings} == {"unix:/run/d.sock"}
    for text in [7, "", "unix:", "localhost:50051", "tcp://node:1", "unix:/a\0", "unix:/\ud800", "unix:/" + "é" * 51]:
        with pytest.raises(UsageError):
            Address.parse(text)


def test_a_runtime_folder_that_others_could_reach_into_is_refused(runtime_dir, monkeypatch):
    (runtime_dir / "open").mkdir()
    (runtime_dir / "open").chmod(0o1777)
    (runtime_dir / "link").symlink_to(runtime_dir)
    for name in ("open", "link"):
        monkeypatch.setenv("CKPTD_RUNTIME_DIR", str(runtime_dir / name))
        with pytest.raises(DaemonError, match="set CKPTD_RUNTIME_DIR"):
            addresses.runtime_folder()
    monkeypatch.setenv("CKPTD_RUNTIME_DIR", str(runtime_dir / "new"))
    assert addresses.runtime_folder().stat().st_mode & 0o777 == 0o700
