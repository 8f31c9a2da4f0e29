"""Runs that are too long for CI: `python -m tests.soak --help`, from the repository's root."""

import sys
from pathlib import Path

# They use the tests' helpers for real ranks and servers, which import each other as `support`.
sys.path.append(str(Path(__file__).parents[1]))
