"""Run rows of the benchmark, each in a new process, and print them as Markdown."""

import argparse
import compileall
import dataclasses
import importlib.metadata
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

import ckptd
import ckptd_client
from benchmarks.measure import Settings
from benchmarks.ours import stop_all
from benchmarks.processes import CORES, launch
from benchmarks.rows import (
    commands,
    compression,
    engines,
    gpu,
    holds,
    libraries,
    long_runs,
    nodes,
    ranks,
    resources,
    s3,
    scale,
    shapes,
    training,
)

HEADLINE = [shapes.best, shapes.overlap, shapes.many, shapes.small, training.lora]
OTHERS = [
    *(training.first, training.loop, ranks.ddp, ranks.fsdp),
    *(engines.fsdp1, engines.zero1, engines.zero2, engines.zero3),
    *(libraries.muon, libraries.torchao, libraries.cpu_adam, libraries.lightning, libraries.trainer),
    *(shapes.resnet, shapes.bfloat16, shapes.experts, shapes.embedding, shapes.huge, shapes.tiny),
    *(shapes.budget, shapes.gpt2),
    *(resources.memory, resources.daemon, resources.growth, s3.s3, s3.s3_slow, s3.s3_ddp, nodes.nodes_ddp),
    *(holds.holds, holds.failures),
    *(commands.commands, commands.torch_files, commands.arithmetic),
    *(compression.compression, scale.scale, long_runs.history, long_runs.should_stop, gpu.gpu),
]
ROWS = {row.__name__.replace("_", "-"): row for row in HEADLINE + OTHERS}
OFFLINE = {s3.s3, s3.s3_slow, s3.s3_ddp, nodes.nodes_ddp, holds.holds, holds.failures}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12}{'*' if row in HEADLINE else ' '} {row.__doc__}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Run ckptd beside other checkpointers. Exits with 1 if a row fails; a missed target is no failure.",
        epilog=f"rows (* are run by default):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows to run, or 'all'")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and one round: a check, not a measurement")
    parser.add_argument("--rounds", type=int, help="timed rounds after the warm-up (default: 5)")
    parser.add_argument("--dir", type=Path, default=Path(), help="a folder on the disk to measure (default: .)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to FILE")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *ROWS}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}; choose from all, {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for folder in options.dir, (options.json or Path()).parent:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return options


def main() -> int:
    options = parse()
    # The user's own store, daemon and AWS account play no part.
    for name in [name for name in os.environ if name.startswith(("AWS_", "CKPTD_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(s3.ENVIRONMENT, FSSPEC_CONFIG_DIR=os.devnull)
    for package in ckptd, ckptd_client:  # as installing does, and as the peers have been
        compileall.compile_dir(package.__path__[0], quiet=2)
    chosen = list(ROWS) if "all" in options.rows else options.rows or [n for n, row in ROWS.items() if row in HEADLINE]
    rounds = options.rounds or (1 if options.quick else 5)
    setup = {
        "cores": CORES,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "torch": importlib.metadata.version("torch"),
        "ckptd": ckptd.__version__,
        "rounds": rounds,
        "quick": options.quick,
    }
    print(", ".join(f"{key}: {value}" for key, value in setup.items()), end="\n\n", flush=True)
    tables, failed = {}, []
    for name in chosen:
        row, start = ROWS[name], time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ckptd-benchmark-", dir=options.dir) as folder:
            settings = Settings(Path(folder).resolve(), options.quick, rounds)
            try:
                tables[name] = launch(row, settings, offline=row in OFFLINE)
                print(tables[name].render(), flush=True)
            except ChildProcessError as error:
                failed.append(name)
                print(error, file=sys.stderr)
            finally:
                stop_all(settings.root)
        print(f"({name} took {time.monotonic() - start:.0f} s)\n", file=sys.stderr)
        if options.json:
            rows = {name: dataclasses.asdict(table) for name, table in tables.items()}
            options.json.write_text(json.dumps(setup | {"rows": rows, "failed": failed}, indent=1) + "\n")
    verdicts = [verdict.met for table in tables.values() for verdict in table.verdicts]
    print(f"Targets met: {sum(verdicts)} of {len(verdicts)}." + (f" Failed: {', '.join(failed)}." if failed else ""))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
