"""Build a folder that runs the CUDA tests and the GPU benchmark on a machine with no network.

Usage, under a Python that has pip and uv: python tools/bundle.py FOLDER
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 64 << 20
PYTHON = "3.12"
PLATFORMS = [f"manylinux{name}_x86_64" for name in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "_2_5", "1")]
NEEDS = ["accelerate", "psutil", "pytest>=8.4", "pytest-timeout", "pytest-xdist", "safetensors", "torchdata"]
"""Besides ckptd."""
PRESENT = ["fsspec", "grpcio", "huggingface-hub", "lightning", "numpy", "torch", "transformers"]
UNUSED = ["aiobotocore", "aiohttp", "s3fs"]
"""Nothing in the bundle uses S3, and s3fs would need an fsspec of its own release."""


def tool(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments), "--quiet"], check=True, stdout=subprocess.DEVNULL)


def build(folder, scratch):
    wheels = folder / "wheels"
    tool("uv", "build", "--wheel", "--no-create-gitignore", "--out-dir", wheels, ROOT)
    wanted, unwanted, pins = scratch / "wanted", scratch / "unwanted", scratch / "pins"
    wanted.write_text("\n".join([*map(str, wheels.glob("*.whl")), *NEEDS]))
    unwanted.write_text("\n".join(PRESENT + UNUSED))
    target = ["--python-version", PYTHON, "--only-binary", ":all:"]
    choice = [wanted, "--excludes", unwanted, "--no-emit-package", "ckptd", "--output-file", pins]
    tool("uv", "pip", "compile", *choice, *target, "--python-platform", "x86_64-manylinux_2_28")
    platforms = [f"--platform={name}" for name in PLATFORMS]
    tool("pip", "download", "--no-deps", "--requirement", pins, "--dest", wheels, *target, *platforms)

    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    shutil.copy(ROOT / "tools/run_bundle.py", folder / "run.py")
    (folder / "bundle.json").write_text(json.dumps({"python": PYTHON, "needs": NEEDS, "unused": UNUSED}))


def main(folder):
    if folder.exists() and any(folder.iterdir()) and not (folder / "bundle.json").exists():
        sys.exit(f"{folder} holds something other than a bundle")
    with tempfile.TemporaryDirectory() as scratch:
        build(new := Path(scratch, "bundle"), Path(scratch))
        size = sum(path.stat().st_size for path in new.rglob("*") if path.is_file())
        if size >= LIMIT:
            sys.exit(f"the bundle would take {size / 2**20:.0f} MiB, and must stay under {LIMIT >> 20}")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(new, folder)
    print(f"{folder} takes {size / 2**20:.1f} MiB. On the GPU machine: python3 {folder}/run.py RESULTS")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
