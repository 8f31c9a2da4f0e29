"""The list of commands, and how errors become messages and exit codes."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from ckptd.cli import daemons
from ckptd.cli.output import Code, complain
from ckptd.errors import CkptdError, DaemonError, DamageError, NotFoundError, UsageError
from ckptd.version import __version__

COMMANDS: dict[str, Callable[..., None]] = {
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


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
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
