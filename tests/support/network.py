"""Hosts that are network namespaces, joined by switches in another. They have no way out, and end with their maker."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path


@functools.cache
def allowed():
    """It takes root, if only in a user namespace, as under `unshare --map-root-user`."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "tc"))):
        return False
    probe = "unshare --net --uts ip link add probe type bridge"
    return not subprocess.run(probe.split(), capture_output=True).returncode


@dataclass(frozen=True)
class Host:
    number: int
    keeper: int
    """A process in its namespaces."""
    switch: "Host | None" = None

    @property
    def command(self):
        """How to begin a command that runs there."""
        return [] if self.keeper == os.getpid() else ["nsenter", f"--target={self.keeper}", "--net", "--uts"]

    def address(self, link=0):
        return f"10.{77 + link}.{self.number >> 8}.{self.number & 255}"

    def enter(self):
        """Move this thread there, with the threads and processes that it starts."""
        for kind in "net", "uts":
            with open(f"/proc/{self.keeper}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), "cannot enter a namespace")

    def run(self, program, *lines):
        """Commands of `ip` or `tc`."""
        subprocess.run([*self.command, program, "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def port(self, link):
        return f"port{self.number}-{link}"

    def cut(self, link=0):
        """Lose every packet, with no word to either end."""
        self.switch.run("ip", f"link set {self.port(link)} nomaster")

    def mend(self, link=0):
        self.switch.run("ip", f"link set {self.port(link)} master switch{link}")

    def limit(self, rate, link=0):
        """Cap each direction at that many bits a second, or with None, no longer."""
        # The bucket holds 4 ms of traffic.
        cap = f"tbf rate {rate:.0f}bit burst {max(rate // 2000, 4000):.0f} latency 20ms" if rate else "pfifo"
        self.run("tc", f"qdisc replace dev eth{link} root {cap}")
        self.switch.run("tc", f"qdisc replace dev {self.port(link)} root {cap}")

    def traffic(self, link=0):
        """The bytes that it has received and sent, headers included."""
        counts = Path(f"/proc/{self.keeper}/net/dev").read_text().partition(f" eth{link}:")[2].split()
        return int(counts[0]), int(counts[8])


class Network(contextlib.AbstractContextManager):
    """Each host has `links` interfaces, from `eth0` on, and each of those has a switch of its own."""

    def __init__(self, links=1):
        self._links, self._keepers, self._count = range(links), {}, 0
        self._switch = Host(0, self._new_namespaces("switch"))
        self._switch.run("ip", *(f"link add switch{link} up type bridge" for link in self._links))

    def __exit__(self, *_):
        for keeper in list(self._keepers):
            self._let_go(keeper)

    def add(self, name=None, *, here=False):
        """A new host. With `here` it is this process's namespace, which must be one that was made for the purpose."""
        self._count += 1
        keeper = os.getpid() if here else self._new_namespaces(name or f"node{self._count}")
        host = Host(self._count, keeper, self._switch)
        for link in self._links:
            pair = f"type veth peer name eth{link} netns {keeper}"
            self._switch.run("ip", f"link add {host.port(link)} up master switch{link} {pair}")
            host.run(
                "ip", f"address add {host.address(link)}/16 dev eth{link}", f"link set eth{link} up", "link set lo up"
            )
        return host

    def remove(self, host):
        self._switch.run("ip", *(f"link delete {host.port(link)}" for link in self._links))
        self._let_go(host.keeper)

    def _new_namespaces(self, name):
        # They last until this process's input is closed, however their maker ends.
        command = ["unshare", "--net", "--uts", "sh", "-c", 'hostname "$0" && echo && exec cat', name]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not keeper.stdout.readline():
            raise OSError("cannot make a network namespace")
        self._keepers[keeper.pid] = keeper
        return keeper.pid

    def _let_go(self, pid):
        with self._keepers.pop(pid) as keeper:
            keeper.kill()
