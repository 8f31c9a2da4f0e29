"""The one address at which a daemon listens for its peers."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from ckptd.errors import UsageError, some

_SIOCGIFADDR = 0x8915


def own_address(interface: str | None) -> str:
    """The address of `interface`, or else the node's own: that of its host name, or of its default route."""
    if interface:
        return _address_of(interface)
    with contextlib.suppress(OSError, UnicodeError):
        for family, _, _, _, where in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            # Debian gives the host name a loopback address, and a name server may give one that is not here.
            address = ipaddress.ip_address(where[0])
            if not (address.is_loopback or address.is_link_local or address.is_unspecified):
                with contextlib.suppress(OSError), socket.socket(family) as probe:
                    probe.bind(where)
                    return str(address)
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = [(int(route[6]), route[0]) for route in routes if route[7] == "00000000" and route[0] != "*"]
    if not defaults:
        raise UsageError(f"cannot tell by which network other nodes reach this one; {_choices()}")
    return _address_of(min(defaults)[1])


def _address_of(interface: str) -> str:
    name = os.fsencode(interface)
    with contextlib.suppress(OSError), socket.socket() as probe:
        if len(name) < 16:  # the kernel would cut a longer one short
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name))[20:24])
    with contextlib.suppress(OSError):
        for address, _, _, scope, _, device in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if device == interface and scope == "00":  # global
                return str(ipaddress.IPv6Address(int(address, 16)))
    raise UsageError(f"there is no interface {interface!r} with an address; {_choices()}")


def _choices() -> str:
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]  # a hardened service has no netlink to ask
    return f"set --interface or CKPTD_INTERFACE to one of {some(line.partition(':')[0].strip() for line in lines)}"
