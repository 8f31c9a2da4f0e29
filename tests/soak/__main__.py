"""Runs that are too long for CI. Each prints what it counted, and exits with 1 if it found a fault."""

import argparse
import importlib
import random
import sys
import time

from tests.soak.site import open_site

RUNS = {
    "kills": (500, "kill -9s of trainers, single ranks and daemons"),
    "nodes": (300, "losses of nodes that hold at every step"),
    "leak": (1000, "saves, with memory and descriptors watched"),
    "contention": (50, "saves by each of four jobs on one tight budget"),
    "fuzz": (5000, "mutated snapshots, and five times as many refs"),
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    runs = parser.add_subparsers(dest="run", required=True)
    for name, (count, what) in RUNS.items():
        run = runs.add_parser(name, help=f"{count} {what}")
        run.add_argument("--count", type=int, default=count, help=f"how many {what} (default {count})")
        run.add_argument("--seed", type=int, default=0)
        # Far below a client's timeout, so that waiting one out counts as a hang.
        run.add_argument("--patience", type=float, default=60, help="seconds after which a job has hung (default 60)")
        if name not in ("fuzz", "nodes"):
            run.add_argument("--s3", action="store_true", help="use an S3 server on loopback in place of a folder")
    options, began = parser.parse_args(arguments), time.monotonic()
    importlib.import_module("conftest")  # which keeps S3 clients and gloo on loopback
    with open_site(s3=getattr(options, "s3", False), patience=options.patience) as site:
        importlib.import_module(f"tests.soak.{options.run}").run(site, random.Random(options.seed), options.count)
    for name, figure in site.figures.items():
        print(f"{name}: {figure}")
    print(f"{len(site.faults)} faults in {time.monotonic() - began:.0f} s, with seed {options.seed}")
    if site.faults:
        print(f"The stores and logs are in {site.folder}")
    return bool(site.faults)


if __name__ == "__main__":
    sys.exit(main())
