"""The files that daemons leave behind."""

import os

from ckptd.daemon import claim
from ckptd_client import Client
from support.daemons import listener_pid
from support.jobs import eventually


def test_the_files_of_daemons_that_have_gone_do_not_pile_up(store, runtime_dir, serve):
    alive = serve(store + "-other", name=f"{'a' * 12}-{'a' * 12}")
    users_own = [runtime_dir / "mine.sock.log", runtime_dir / f"{'b' * 12}-{'b' * 12}.sock.notes"]
    for path in users_own:
        path.touch()
    eventually(lambda: "serving" in alive.log())
    for path in runtime_dir.iterdir():
        os.utime(path, (0, 0), follow_symlinks=False)
    gone = [f"{number:012x}-{number:012x}.sock" for number in range(3 * claim.KEPT_LOGS)]
    for number, name in enumerate(gone, 1):
        os.mknod(runtime_dir / name, 0o140600)  # as a killed daemon leaves its socket
        for suffix in (".lock", ".start", ".log", ".log.1"):
            (runtime_dir / f"{name}{suffix}").touch()
        for path in runtime_dir.glob(f"{name}*"):
            os.utime(path, (number, number))

    Client("run", store=store).close()

    left = {path.name.partition(".")[0] + ".sock" for path in runtime_dir.iterdir()}
    assert sorted(left.intersection(gone)) == gone[1 - claim.KEPT_LOGS :]
    assert all(path.exists() for path in users_own)
    assert listener_pid(alive.address.removeprefix("unix:")) == alive.process.pid and "serving" in alive.log()
