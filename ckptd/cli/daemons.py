"""`serve`, `status` and `stop`."""

import logging
import os
import re
import socket
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import status_report
from ckptd.cli.options import Decorator, complete_path, json_option, quiet_option, store_option, subcommand
from ckptd.cli.output import complain, print_json, say
from ckptd.errors import DaemonError, UsageError
from ckptd.system.units import parse_duration

if TYPE_CHECKING:
    from ckptd.ipc.addresses import Address

_address_option = click.option(
    "--address", metavar="unix:PATH", help="One daemon. Default: CKPTD_ADDRESS, else the store's."
)


def _setting(variable: str, metavar: str, help: str, **settings: Any) -> Decorator:
    """An option that a variable of the same name can give."""
    flag = f"--{variable.removeprefix('CKPTD_').lower()}"
    return click.option(flag, envvar=variable, show_envvar=True, metavar=metavar, help=help, **settings)


@subcommand("serve")
@store_option
@_setting(
    "CKPTD_ADDRESS", "unix:PATH", "Where to listen. Default: where this user's clients look for the store's daemon."
)
@_setting("CKPTD_BUDGET", "SIZE", "The most memory for saves, like 8GiB. Default: a quarter of the memory limit.")
@_setting(
    "CKPTD_DRAIN", "TIME", "The longest time from SIGTERM to exit, like 2m. Default: until no save has moved for 60s."
)
@_setting("CKPTD_GROUP", "GROUP", "Let this Unix group connect too.")
@_setting("CKPTD_METRICS", "[HOST:]PORT", "Serve Prometheus metrics, on 127.0.0.1 unless a host is given.")
@_setting(
    "CKPTD_SCRATCH",
    "DIR",
    "A folder on this node's disk, for holds that exceed the budget.",
    shell_complete=complete_path,
)
@_setting("CKPTD_INTERFACE", "NAME", "The network for holds. Default: that of the host name.")
@_setting("CKPTD_PORT", "PORT", "Where other nodes reach the holds. Default: any free port.")
def serve(
    store: str | None,
    address: str | None,
    budget: str | None,
    drain: str | None,
    group: str | None,
    metrics: str | None,
    scratch: str | None,
    interface: str | None,
    port: str | None,
) -> None:
    """Run a daemon for a store, in the foreground.

    A client starts one by itself, so this is for a daemon that should outlive the job or serve several.

    \b
    Example:
      ckptd serve --store /data/checkpoints --budget 16GiB --metrics 9464
    """
    from ckptd.daemon import server
    from ckptd.daemon.holds.keeper import Options
    from ckptd.daemon.memory.budget import choose_budget
    from ckptd.ipc.addresses import Address, default_address
    from ckptd.stores import store_url

    url = store_url(store)
    settings = server.Settings(
        url,
        default_address(url) if address is None else Address.parse(address),
        choose_budget(budget),
        drain=None if drain is None else parse_duration(drain),
        group=group,
        metrics=None if metrics is None else _endpoint(metrics),
        holds=Options.of(scratch, interface, port),
    )
    logging.basicConfig(level=logging.INFO, format="%(message)s", force=True)
    os._exit(0 if server.serve(settings, _notify_ready) else 1)


@subcommand("status")
@store_option
@_address_option
@click.option("--watch", "-w", is_flag=True, help="Go on, with throughput, until Ctrl-C.")
@click.option("--interval", default="1s", show_default=True, metavar="TIME", help="How often --watch looks.")
@json_option
def status(store: str | None, address: str | None, watch: bool, interval: str, as_json: bool) -> None:
    """Show the daemons of a store.

    That is their clients, each run's last commit, saves in flight and memory. Exits with 5 if there is none.

    \b
    Example:
      ckptd status --store checkpoints
    """
    pause = parse_duration(interval)
    if not 0.01 <= pause <= 86400:
        raise UsageError(f"an interval of {interval} is not between 10ms and 1d")
    if watch:
        status_report.watch(lambda: _describe(store, address), pause, as_json)
    elif as_json:
        print_json(_describe(store, address))
    else:
        print(*status_report.lines(_describe(store, address)), sep="\n")


@subcommand("stop")
@store_option
@_address_option
@click.option("--timeout", default="5m", show_default=True, metavar="TIME", help="How long to wait for each.")
@quiet_option
def stop(store: str | None, address: str | None, timeout: str, quiet: bool) -> None:
    """Stop the daemons of a store, once their saves are committed.

    \b
    Example:
      ckptd stop --store checkpoints
    """
    from ckptd.connection import control

    patience = parse_duration(timeout)
    found, nobody = _find(store, address)
    if not found and not quiet:
        complain(nobody)
    for one in found:
        control.stop(one, patience)
        if not quiet:
            say(f"stopped the daemon at {one}")


def _find(store: str | None, address: str | None) -> "tuple[list[Address], str]":
    """The running daemons that were asked for, and what to say if there are none."""
    from ckptd.connection import control
    from ckptd.ipc.addresses import Address
    from ckptd.stores import store_url

    if address is None and store is None:
        address = os.environ.get("CKPTD_ADDRESS") or None
    if address is not None:
        one = Address.parse(address)
        return [one] if control.is_running(one) else [], f"no daemon is running at {one}"
    url = store_url(store)
    return control.running(url), f"no daemon of this user is serving {url} on this node"


def _describe(store: str | None, address: str | None) -> list[dict[str, Any]]:
    from ckptd.connection import control

    found, nobody = _find(store, address)
    described = []
    for one in found:
        try:
            described.append({"address": str(one), **_fields(control.status(one))})
        except DaemonError:
            if control.is_running(one):  # one that a client started may exit at any moment
                raise
    if not described:
        raise DaemonError(f"{nobody}; a client starts one by itself, or try: ckptd serve")
    return described


def _fields(message: Any) -> Any:
    """A protobuf message as plain data. Its own JSON form turns byte counts into strings."""
    if isinstance(message, str | int | float):
        return message
    if not hasattr(message, "ListFields"):
        return [_fields(one) for one in message]
    return {
        field.name: _fields(getattr(message, field.name))
        if not field.has_presence or message.HasField(field.name)
        else None
        for field in message.DESCRIPTOR.fields
    }


def _endpoint(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]*):)?([0-9]{1,5})", text)
    if not match or not 0 < int(match[3]) < 65536:
        raise UsageError(f"{text!r} is not a place for metrics; write it like 9464, 0.0.0.0:9464 or [::1]:9464")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def _notify_ready() -> None:
    """Tell systemd, if it is waiting to hear."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            try:
                manager.sendto(b"READY=1", re.sub("^@", "\0", path))
            except OSError as error:
                raise DaemonError(f"cannot report readiness to NOTIFY_SOCKET={path}: {error}") from error
