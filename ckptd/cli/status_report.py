"""What `status` prints, once or again and again."""

import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from ckptd.cli.output import complain, duration, print_json, rank_list, styled, table
from ckptd.errors import DaemonError, some
from ckptd.system.units import format_size

Daemon = dict[str, Any]


def lines(daemons: list[Daemon]) -> list[str]:
    return [line for daemon in daemons for line in ("", *_lines(daemon))][1:]


def watch(describe: Callable[[], list[Daemon]], pause: float, as_json: bool) -> None:
    """Redraw in place on a terminal, and otherwise print one report after another."""
    if sys.stdout.isatty() and not as_json:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            for daemons, trouble in _looks(describe, pause):
                live.update(Text.from_ansi("\n".join(lines(daemons)) or styled(trouble)), refresh=True)
    else:
        for daemons, trouble in _looks(describe, pause):
            if trouble:
                complain(trouble)
            if as_json:
                print_json(daemons)
            elif daemons:
                print(*lines(daemons), "", sep="\n")


def _looks(describe: Callable[[], list[Daemon]], pause: float) -> Iterator[tuple[list[Daemon], str]]:
    """Daemons come and go with their jobs, so that there is none is no reason to stop."""
    before: dict[object, Daemon] = {}
    while True:
        try:
            daemons, trouble = describe(), ""
        except DaemonError as error:
            daemons, trouble = [], str(error)
        for daemon in daemons:
            last = before.get((daemon["address"], daemon["pid"]), daemon)
            if (seconds := daemon["uptime_seconds"] - last["uptime_seconds"]) > 0:
                daemon["written_bytes_per_second"] = round((daemon["written_bytes"] - last["written_bytes"]) / seconds)
        before = {(daemon["address"], daemon["pid"]): daemon for daemon in daemons}
        yield daemons, trouble
        time.sleep(pause)


def _lines(daemon: Daemon) -> list[str]:
    size = {name.removesuffix("_bytes"): format_size(daemon[name]) for name in daemon if "_bytes" in name}
    about = f"pid {daemon['pid']}, version {daemon['version']}, up {duration(daemon['uptime_seconds'])}"
    rate = size.get("written_bytes_per_second")
    by_run: dict[str, list[dict[str, Any]]] = {}
    for client in daemon["clients"]:
        by_run.setdefault(client["run"], []).append(client)
    facts = [
        ("store", daemon["store"]),
        ("daemon", about + ", started by a client" * daemon["private"] + ", draining" * daemon["draining"]),
        ("memory", f"{size['busy']} busy, {size['slot']} allocated, {size['budget']} budget"),
        ("written", f"{size['written']}, and {size['reused']} unchanged" + f"; now {rate}/s" * bool(rate)),
        ("saves", f"{daemon['commits']:,} committed, {daemon['failures']:,} failed, {len(daemon['saves'])} in flight"),
        *(("run", _run(run)) for run in daemon["runs"]),
        *(("saving", _save(save)) for save in daemon["saves"]),
        *(("held", _hold(hold)) for hold in daemon["holds"]),
        *(("client", _clients(run, clients)) for run, clients in by_run.items()),
    ]
    return [styled(daemon["address"], bold=True), *table([(styled(k, dim=True), v) for k, v in facts], "<<")]


def _run(run: dict[str, Any]) -> str:
    state = "closed" if run["closed"] else f"no commit for {duration(run['idle_seconds'])}"
    if not (last := run["last_commit"]):
        return f"{run['run']}, {state}"
    when = f"{datetime.fromisoformat(last['time']).astimezone():%Y-%m-%d %H:%M:%S}"
    return f"{run['run']}, step {last['step']} committed at {when} in {duration(last['seconds'])}, {state}"


def _save(save: dict[str, Any]) -> str:
    step = "" if save["step"] is None else f" step {save['step']},"
    durable = f"{format_size(save['durable_bytes'])} of {format_size(save['bytes'])} durable"
    awaited = f", awaiting {rank_list(sorted(save['awaited']))}" if save["awaited"] else ""
    return f"{save['run']}@{save['id']}{step} {durable} after {duration(save['age_seconds'])}{awaited}"


def _hold(hold: dict[str, Any]) -> str:
    sizes = [
        f"{format_size(hold[f'{place}_bytes'])} in {place}" for place in ("memory", "scratch") if hold[f"{place}_bytes"]
    ]
    copies = f" and a copy of {rank_list(hold['copies'])}" if hold["copies"] else ""
    facts = [f"step {hold['step']}", f"{duration(hold['age_seconds'])} old", rank_list(hold["ranks"]) + copies, *sizes]
    return f"{hold['run']}@{hold['id']} {', '.join(facts)}{', committed since' * hold['committed']}"


def _clients(run: str, clients: list[dict[str, Any]]) -> str:
    pids = sorted(client["pid"] for client in clients)
    ranks = rank_list(sorted({client["rank"] for client in clients}))
    return f"{run}, {ranks}, pid{'s' * (len(pids) > 1)} {some(pids)}"
