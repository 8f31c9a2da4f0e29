"""The `ckptd` command: arguments and output only. Each command imports what it needs when it runs."""

from ckptd.cli.app import main

__all__ = ["main"]
