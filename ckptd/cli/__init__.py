"""The `ckptd` command: arguments and output only.

It may import anything, and each command does so only when it runs.
"""

from ckptd.cli.app import main

__all__ = ["main"]
