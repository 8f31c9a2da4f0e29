"""Run the CUDA tests and the GPU benchmark from this bundle. It needs no network, and installs nothing."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

BUNDLE = Path(__file__).resolve().parent
RESULTS = ["summary.txt", "machine.txt", "tests.log", "tests.xml", "benchmark.log", "benchmark.json"]
GRACE = 15
"""Seconds in which an interrupted command may still write its results."""
TESTS_SHARE = 0.6
"""Of the time. The benchmark also gets what they leave."""
LOOK = """
import sys, torch
print("torch", torch.__version__, "with CUDA", torch.version.cuda)
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
sys.exit(not torch.cuda.is_available())
"""


def unpack(site, about):
    """Put in `site` the wheels that this Python lacks, or has in too old a release. Yields what is used, from where."""
    from packaging.requirements import Requirement  # transformers brings it
    from packaging.utils import canonicalize_name

    wheels = {canonicalize_name(path.name.partition("-")[0]): path for path in BUNDLE.glob("wheels/*.whl")}
    wanted, unpacked = [Requirement(text) for text in ("ckptd", *about["needs"])], set()
    for requirement in wanted:
        name, present = canonicalize_name(requirement.name), None
        if name in unpacked or name in about["unused"]:
            continue
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            present = importlib.metadata.version(name)
        if name != "ckptd" and present and requirement.specifier.contains(present, prereleases=True):
            yield f"{name} {present}: this machine's"
        elif name in wheels:
            with zipfile.ZipFile(wheels[name]) as wheel:
                wheel.extractall(site)
            unpacked.add(name)
            (ours,) = importlib.metadata.distributions(name=name, path=[str(site)])
            importlib.metadata.MetadataPathFinder().invalidate_caches()  # the folder changes faster than its mtime
            extras = requirement.extras or {""}
            for further in map(Requirement, ours.requires or ()):
                if not further.marker or any(further.marker.evaluate({"extra": extra}) for extra in extras):
                    wanted.append(further)
            yield f"{name} {ours.version}: the bundle's" + (f", in place of {present}" if present else "")
        else:
            yield f"{name} {present or 'is missing'}: {requirement} is wanted, and the bundle has none"


def run(arguments, environment, log, deadline):
    """The exit code of this Python with `arguments`, or None if it had to be stopped by `deadline`."""
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=BUNDLE,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait(max(deadline - GRACE - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def count_tests(report):
    counts = dict.fromkeys(("passed", "failure", "error", "skipped"), 0)
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
            counts[next((child.tag for child in case if child.tag in counts), "passed")] += 1
    return counts


def outcome(code):
    return "stopped at the time limit" if code is None else f"FAILED with exit code {code}" if code else "finished"


def check(options, scratch, say):
    """Whether everything ran and passed."""
    start, results = time.monotonic(), options.results
    end = start + options.seconds
    about = json.loads((BUNDLE / "bundle.json").read_text())
    if not platform.python_version().startswith(about["python"] + "."):
        say(f"The bundle is for Python {about['python']}, and this is {platform.python_version()}.")
        return False
    machine = [f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} CPUs"]
    (results / "machine.txt").write_text("\n".join([*machine, *sorted(set(unpack(scratch / "site", about))), ""]))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch / "site"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    no_gpu = run(["-c", LOOK], environment, results / "machine.txt", end) != 0
    if options.rehearse:
        say("A rehearsal on the CPU: it says nothing about GPUs.")
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif no_gpu:
        say("torch found no GPU, so nothing was run; see machine.txt. --rehearse tries the bundle on the CPU.")
        return False

    # The other files import packages that are not here.
    files = sorted(path for path in BUNDLE.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text())
    tests = ["-m", "pytest", "-m", "cuda", "-v", "-ra", "-p", "pytest_timeout", "-p", "no:cacheprovider", *files]
    tests += ["-p", "xdist.plugin", "-n", min(max((os.cpu_count() or 1) // 2, 1), 8), "--durations", 10]
    tests += ["--junit-xml", results / "tests.xml", "--basetemp", scratch / "tests", "-k", options.k]
    tested = run(tests, environment, results / "tests.log", start + TESTS_SHARE * options.seconds)
    counts = count_tests(results / "tests.xml")
    say(f"The tests {outcome(tested)}: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))

    rows = ["gpu", "best", "--quick"] if options.rehearse else ["gpu", "--rounds", 3]
    benchmark = ["-m", "benchmarks", *rows, "--dir", scratch, "--json", results / "benchmark.json"]
    measured = run(benchmark, environment, results / "benchmark.log", end)
    say(f"The benchmark {outcome(measured)}. In all, {time.monotonic() - start:.0f} s.")
    return tested == measured == 0 and counts["passed"] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=lambda text: Path(text).resolve(), help="the folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, to check the bundle itself")
    parser.add_argument("--seconds", type=float, default=560, help="stop by then, with what there is (default: 560)")
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure, for temporary files (default: .)")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest")
    options = parser.parse_args()
    if not os.path.isdir(options.dir):
        parser.error(f"{options.dir} is not a folder")
    options.results.mkdir(parents=True, exist_ok=True)
    for name in RESULTS:
        (options.results / name).unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored, and passes that on

    def say(line):
        print(line, flush=True)
        with (options.results / "summary.txt").open("a") as summary:
            print(line, file=summary)

    with tempfile.TemporaryDirectory(prefix="ckptd-bundle-", dir=options.dir, ignore_cleanup_errors=True) as scratch:
        passed = check(options, Path(scratch).resolve(), say)
    say("PASSED" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.exit(main())
