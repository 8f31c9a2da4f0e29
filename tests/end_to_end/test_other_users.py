"""What another user can and cannot do. Only root can become one, so these tests need it."""

import contextlib
import os
import pwd
import socket
import tempfile
from pathlib import Path

import pytest
import torch

import ckptd
from ckptd.connection import control
from ckptd.connection.greeting import greet
from ckptd.ipc import addresses
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from ckptd_client import Client
from support.daemons import Served
from support.jobs import Job, eventually, run_alone

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
GROUP = 54321
"""It needs no name."""


@pytest.fixture
def public():
    """A folder in which anyone may create files, as in /tmp."""
    with tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def become(user, *groups):
    os.setgroups(groups)
    os.setresgid(user, user, user)
    os.setresuid(user, user, 0)


def nobody():
    return pwd.getpwnam("nobody").pw_uid


def _then_root_again(_, function, *args):
    try:
        return function(*args)
    finally:
        os.setresuid(0, 0, 0)  # to hand in the result


def run_apart(function, *args):
    return run_alone(_then_root_again, function, *args)


def _intrude(address, pid, runtime_dir):
    become(nobody())
    with pytest.raises(ckptd.DaemonError, match="Permission denied"):
        Client("run", address=str(address))
    with pytest.raises(ckptd.DaemonError, match="Permission denied"):
        control.stop(address, 1)
    for attempt in (
        lambda: os.unlink(address.slots),
        lambda: os.open(address.lock, os.O_RDONLY),
        lambda: os.listdir(f"/proc/{pid}/fd"),
        lambda: socket.socket(socket.AF_UNIX).bind(f"{runtime_dir}/planted.sock"),
    ):
        with pytest.raises(PermissionError):
            attempt()
    return True


def test_another_user_reaches_neither_sockets_nor_slots(store, public, runtime_dir):
    usual = os.umask(0)
    try:
        daemon = Served(store, public / "daemon.sock", ())
    finally:
        os.umask(usual)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.kill)
        with Client("run", address=daemon.address) as client:
            client.save({"secret": torch.ones(4)}, step=1).wait()
            assert run_apart(_intrude, Address.parse(daemon.address), daemon.process.pid, runtime_dir)
            assert not daemon.status().draining


def _plant(public):
    become(nobody())
    (public / "runtime").mkdir(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        os.umask(0)
        listener.bind(f"{public}/planted.sock.slots")
        listener.listen()
        (public / "planted").touch()
        return listener.accept()[0].recv(100)


def _meet_the_plant(public):
    become(nobody() - 1)
    with pytest.raises(ckptd.DaemonError, match="anyone could have put it"):
        Client("run", address=f"unix:{public}/planted.sock")
    os.environ["CKPTD_RUNTIME_DIR"] = str(public / "runtime")
    with pytest.raises(ckptd.DaemonError, match="belongs to another user"):
        Client("run", store=public / "store")
    return True


def test_a_planted_socket_or_runtime_folder_is_refused(public):
    with Job(_then_root_again, None, _plant, public) as planter:
        eventually((public / "planted").exists)
        assert run_apart(_meet_the_plant, public)
        assert planter.results() == [b""]


def _use_as_member(address):
    state = {"x": torch.arange(5000)}
    # Python itself may lie where only root can read, so everything is imported first.
    with Client("warm-up", address=address) as client:
        client.save(state, step=1)
        client.restore(state)
    arenas = range(1, 10)
    assert any(greet(Address.parse(address), pb.Hello(arena=id), 60).arena for id in arenas)

    become(nobody(), GROUP)
    assert not any(greet(Address.parse(address), pb.Hello(arena=id), 60).arena for id in arenas)
    with Client("member", address=address, keep_last=1) as client:
        for step in (1, 2):
            client.save({"x": state["x"] * step}, step=step)
        assert client.restore(state).step == 2
    return state["x"][-1].item()


def _stay_out(address):
    become(nobody())
    with pytest.raises(ckptd.DaemonError, match="Permission denied"):
        Client("run", address=address)
    return True


def test_a_group_may_use_the_daemon_but_not_each_others_slots(public):
    path = public / "sockets/daemon.sock"
    path.parent.mkdir(0o755)
    usual = os.umask(0o022)
    try:
        daemon = Served(public / "store", path, ("--group", str(GROUP)))
    finally:
        os.umask(usual)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.kill)
        eventually(lambda: "serving" in daemon.log())
        assert run_apart(_use_as_member, daemon.address) == 2 * 4999
        assert run_apart(_stay_out, daemon.address)
        assert addresses.served_addresses(str(public / "store"))[1:] == [Address(str(path))]
