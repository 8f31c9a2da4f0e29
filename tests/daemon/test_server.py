"""A daemon as an operator sees it: its address and its log, and how it stops."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import ckptd
from ckptd.connection import control, greeting
from ckptd.daemon import server
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import PROTOCOL, Address
from ckptd_client import Client, load
from support.by_hand import ByHand
from support.daemons import daemon_of, events, tcp_listeners
from support.jobs import SHORT, Job, eventually
from support.steps import state_at, whole_steps

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def health(daemon):
    """Of the whole server, and of ckptd's service."""
    with grpc.insecure_channel(Address.parse(daemon.address).grpc) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return {check(health_pb2.HealthCheckRequest(service=name), 60).status for name in ("", "ckptd.v1.Daemon")}


def refusal(store, address, *options):
    command = [sys.executable, "-m", "ckptd", "serve", "--store", store, "--address", address, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "Traceback" not in done.stderr and '"serving"' not in done.stderr
    return done.stderr


def _save_on_rank_zero_only(rank, address):
    with Client("stuck", address=address) as client:
        if rank == 0:
            client.save({"x": torch.ones(4)}, step=1)
        signal.pause()


@contextlib.contextmanager
def stuck_save(daemon):
    with Job(_save_on_rank_zero_only, 2, daemon.address):
        eventually(lambda: [list(save.awaited) for save in daemon.status().saves] == [[1]])
        yield


def test_an_address_has_one_daemon_and_needs_no_repair_after_a_kill(store, serve, runtime_dir):
    name = "a b%41?#é"
    first = serve(store, name=name)
    assert "already running" in refusal(store, first.address)
    with Client("run", address=first.address) as client:
        client.save({"x": torch.arange(3)}, step=1)
    assert first.status().pid == first.process.pid
    with stuck_save(first):
        first.kill()
    assert control.running(store) == []

    second = serve(store, name=name)
    eventually(lambda: len(events(second, "serving")) == 2)
    with Client("run", store=store) as client, Client("stuck", store=store) as other:
        assert client.restore({"x": torch.zeros(3, dtype=torch.int64)}).step == 1
        assert other.restore({}) is None
        other.save({"x": torch.ones(4)}, step=1).wait()
        assert len(second.status().clients) == 2
    control.stop(Address.parse(second.address), 60)
    assert [path.suffix for path in runtime_dir.iterdir()] == [".log"]
    assert second.process.wait(60) == 0


def test_what_cannot_work_is_refused_before_the_daemon_is_ready(store, runtime_dir):
    precious = runtime_dir / "notes.txt"
    precious.write_text("mine")
    (runtime_dir / "open").mkdir()
    (runtime_dir / "open").chmod(0o777)
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor() as pool:
        port = str(taken.getsockname()[1])
        cases = {
            "is not a socket": (store, f"unix:{precious}"),
            "cannot create": (f"{precious}/store", f"unix:{runtime_dir}/a"),
            f"metrics on port {port}": (store, f"unix:{runtime_dir}/b", "--metrics", port),
            "anyone could replace": (store, f"unix:{runtime_dir}/open/c"),
            "no Unix group 'no-such-group'": (store, f"unix:{runtime_dir}/d", "--group", "no-such-group"),
            "only its owner can enter": (store, f"unix:{runtime_dir}/e", "--group", str(os.getegid())),
        }
        for expected, said in zip(cases, pool.map(lambda case: refusal(*case), cases.values()), strict=True):
            assert expected in said
    assert precious.read_text() == "mine"
    assert sorted(path.name for path in runtime_dir.rglob("*")) == ["notes.txt", "open"]


def test_the_log_is_only_json_on_s3_too(s3_url, serve):
    daemon = serve(s3_url)
    with Client("run", address=daemon.address) as client:
        client.save({"x": 1}, step=1)
    eventually(lambda: "committed" in daemon.log())
    entries = map(json.loads, daemon.log().splitlines())
    assert [entry["event"] for entry in entries if entry["level"] != "warning"] == ["serving", "committed"]


def test_sigterm_leaves_time_for_a_last_save_and_ends_when_the_clients_have(store, serve):
    daemon = serve(store, "--drain", "1000000 days")
    with Client("run", address=daemon.address) as client:
        for warning in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
            daemon.process.send_signal(warning)
        assert health(daemon) == {SERVING} and tcp_listeners(daemon) == []
        daemon.process.terminate()
        eventually(lambda: health(daemon) == {NOT_SERVING})
        assert daemon.status().draining
        eventually(lambda: events(daemon, "draining"))  # only then has it stopped listening
        with pytest.raises(ckptd.DaemonError, match="no daemon"):
            Client("newcomer", address=daemon.address, timeout=0.1)
        client.save({"x": torch.arange(3)}, step=1)
    assert daemon.process.wait(60) == 0
    assert load("run", store=store)["x"].tolist() == [0, 1, 2]
    assert [entry["event"] for entry in events(daemon, "draining", "committed")] == ["draining", "committed"]


def test_an_idle_client_does_not_hold_up_a_restart_and_goes_on_with_the_next_daemon(store, serve):
    daemon = serve(store, "--drain", "0.5s", name="same")
    with Client("run", address=daemon.address) as client:
        client.save({"x": 1}, step=1)
        client.wait()
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        serve(store, name="same")
        assert client.save({"x": 2}, step=2).wait().step == 2


def test_a_save_that_cannot_finish_holds_the_daemon_only_until_the_deadline(store, serve):
    daemon = serve(store, "--drain", "1s")
    with stuck_save(daemon), pytest.raises(ckptd.DaemonError, match="ended before it had finished its saves"):
        control.stop(Address.parse(daemon.address), 60)
    assert daemon.process.wait(60) == 1
    assert [(entry["level"], entry["unfinished"]) for entry in events(daemon, "stopped")] == [("error", True)]


def test_a_second_signal_stops_waiting(store, serve):
    daemon = serve(store, "--drain", "1h")
    with stuck_save(daemon):
        daemon.process.terminate()
        with pytest.raises(ckptd.DaemonError, match="still draining"):
            control.stop(Address.parse(daemon.address), 0.3)
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 1


def test_strangers_on_the_sockets_do_no_harm_and_other_versions_are_told(store, serve, monkeypatch):
    daemon = serve(store)
    address = Address.parse(daemon.address)
    bad_run = pb.Hello(protocol=PROTOCOL, attach=pb.Attach(run="../x")).SerializeToString()
    with contextlib.ExitStack() as stack:
        for packet in (None, b"\xff" * 9000, bad_run, pb.Hello(protocol=PROTOCOL, arena=99).SerializeToString()):
            stranger = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            stranger.connect(address.slots)
            if packet:
                stranger.send(packet)
                with contextlib.suppress(ConnectionError):
                    assert socket.recv_fds(stranger, 1000, 1)[1] == []
        with monkeypatch.context() as newer:
            newer.setattr(greeting, "PROTOCOL", PROTOCOL + 1)
            both = rf"ckptd {ckptd.__version__}, protocol {PROTOCOL}\).*protocol {PROTOCOL + 1}\) are incompatible"
            with pytest.raises(ckptd.DaemonError, match=both):
                Client("run", address=daemon.address)
        assert not daemon.status().clients
        with Client("run", address=daemon.address) as client:
            assert client.save({"x": 1}, step=1).wait().step == 1


def test_a_daemon_that_runs_out_of_descriptors_says_so_and_recovers(store, serve):
    daemon = serve(store)
    eventually(lambda: events(daemon, "serving"))
    process = psutil.Process(daemon.process.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard
    process.rlimit(psutil.RLIMIT_NOFILE, (16, hard))
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            idler = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            idler.connect(Address.parse(daemon.address).slots)
        eventually(lambda: events(daemon, "client_refused"))
        assert "Too many open files" in events(daemon, "client_refused")[0]["reason"]
        process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    with Client("run", address=daemon.address) as client:
        assert client.save({"x": 1}, step=1).wait().step == 1


def serve_with_a_short_drain(_, store, path):
    server.DRAIN = SHORT
    return server.serve(server.Settings(store, Address(path), 64 << 20), Path(f"{path}.ready").touch)


def test_the_default_drain_lasts_for_as_long_as_a_save_moves(store, runtime_dir):
    with Job(serve_with_a_short_drain, None, store, str(runtime_dir / "d.sock")) as daemon:
        eventually((runtime_dir / "d.sock.ready").exists)
        with Client("models", store=store) as client:
            model = client.save(state_at(1), step=1).wait()
        with contextlib.closing(ByHand(store, "run")) as job:
            job.write(1, model)
            daemon.processes[0].terminate()
            eventually(lambda: daemon_of(store).draining)
            until = time.monotonic() + SHORT + 1
            while time.monotonic() < until:
                job.move(1)
                time.sleep(0.1)
            job.finish(1)
            assert daemon.results() == [True]
    assert whole_steps(store) == [1]
