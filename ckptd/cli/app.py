"""The list of commands, and how errors become messages and exit codes."""

import contextlib
import io
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer

from ckptd.cli import checking, daemons, listing, managing, moving, show
from ckptd.cli.output import Code, complain
from ckptd.errors import CkptdError, DaemonError, DamageError, NotFoundError, UsageError
from ckptd.version import __version__

COMMANDS: dict[str, Callable[..., None]] = {
    "ls": listing.ls,
    "show": show.show,
    "diff": checking.diff,
    "verify": checking.verify,
    "tag": managing.tag,
    "untag": managing.untag,
    "rm": managing.rm,
    "prune": managing.prune,
    "cp": moving.cp,
    "import": moving.import_,
    "export": moving.export,
    "serve": daemons.serve,
    "status": daemons.status,
    "stop": daemons.stop,
}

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


@contextlib.contextmanager
def _warnings_shown() -> Iterator[None]:
    """Print what the library logs, unless a command such as `serve` sets up logging of its own."""
    usual, logging.lastResort = logging.lastResort, _Warnings(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = usual


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        callback=_top,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    for name, command in COMMANDS.items():
        app.command(name)(command)
    try:
        with _warnings_shown():
            return int(typer.main.get_command(app).main(arguments, "ckptd", standalone_mode=False) or 0)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        if not (sys.argv[1:] if arguments is None else arguments):
            print(error.format_message(), file=sys.stderr)
        else:
            complain(
                f"{error.format_message().rstrip('.')}; try: {context.command_path if context else 'ckptd'} --help"
            )
        return Code.MISUSE
    except typer.Abort:
        return Code.INTERRUPTED
    except CkptdError as error:
        complain(str(error))
        return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Code.FAILURE)
    except OSError as error:  # such as a full disk under stdout
        complain(str(error))
        return Code.FAILURE
