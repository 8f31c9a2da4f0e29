"""The list of commands, and how errors become messages and exit codes."""

import atexit
import gc
import importlib
import io
import itertools
import keyword
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ckptd.cli.output import Code, complain, in_store
from ckptd.errors import CkptdError, DaemonError, DamageError, NotFoundError, UsageError
from ckptd.version import __version__

COMMANDS = {
    "ls": "listing",
    "show": "show",
    **dict.fromkeys(["diff", "verify"], "checking"),
    **dict.fromkeys(["tag", "untag", "rm", "prune"], "managing"),
    **dict.fromkeys(["follow", "report"], "following"),
    "average": "averaging",
    **dict.fromkeys(["cp", "import", "export"], "moving"),
    **dict.fromkeys(["serve", "status", "stop"], "daemons"),
}
"""The module that holds each command's function."""

# Older releases of typer raise click's errors, and newer ones their own copies.
_ClickError: Any = next(kind for kind in typer.BadParameter.__mro__ if kind.__name__ == "ClickException")
_CODES = {UsageError: Code.MISUSE, NotFoundError: Code.MISSING, DamageError: Code.DAMAGE, DaemonError: Code.NO_DAEMON}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckptd {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Fast, safe, asynchronous checkpoints for PyTorch.

    A REF names a snapshot: RUN (its latest), RUN@STEP, RUN@best, RUN@TAG or RUN@ID.

    \b
    Example:
      ckptd ls gpt2 --store checkpoints
    """


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage().removeprefix("ckptd: "))


def _only_store(words: list[str]) -> str | None:
    """What `--store` names, unless the command reads another store too."""
    values = dict(itertools.pairwise(words)) | dict(word.partition("=")[::2] for word in words if "=" in word)
    return None if "--other-store" in values else values.get("--store")


def _tune_for_one_command() -> None:
    # A full collection goes through all of torch and of a snapshot's metadata, and finds next to nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's other threads would only spin for a while


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None and words[:1] not in (["serve"], ["follow"]):  # those go on, and one runs the user's programs
        _tune_for_one_command()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    app = typer.Typer(
        callback=_top,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    # Building every command would take as long as listing a thousand snapshots.
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"ckptd.cli.{COMMANDS[name]}")
        app.command(name)(getattr(module, name + "_" * keyword.iskeyword(name)))
    logging.lastResort = _Warnings(logging.WARNING)  # unused once a command such as `serve` sets up logging
    try:
        return int(typer.main.get_command(app).main(words, "ckptd", standalone_mode=False) or 0)
    except _ClickError as error:
        context = getattr(error, "ctx", None)
        if not words:
            print(error.format_message(), file=sys.stderr)
        elif words[0].partition("=")[0] == "--store":
            complain("--store goes after the command, as in: ckptd ls --store STORE")
        else:
            command = context.command_path if context else "ckptd"
            complain(f"{error.format_message().rstrip('.')}; try: {command} --help".replace("?; try", "? Or try"))
        return Code.MISUSE
    except typer.Abort:
        return Code.INTERRUPTED
    except CkptdError as error:
        complain(in_store(str(error), _only_store(words)))
        return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Code.FAILURE)
    except OSError as error:  # such as a full disk under stdout
        complain(str(error))
        return Code.FAILURE
