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

import click

from ckptd.cli.completion import completion_options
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

_CODES = {UsageError: Code.MISUSE, NotFoundError: Code.MISSING, DamageError: Code.DAMAGE, DaemonError: Code.NO_DAEMON}


class _Commands(click.Group):
    """Each is imported when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # the shell is completing
                return None
            import difflib

            guesses = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(cmd_name, COMMANDS, 1))
            ctx.fail(f"No such command {cmd_name!r}.{guesses}")
        module = importlib.import_module(f"ckptd.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name + "_" * keyword.iskeyword(cmd_name))
        return command


@click.group(
    cls=_Commands,
    no_args_is_help=False,  # `main` prints it, since click 8.1 would call that a success
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
@click.version_option(__version__, message="ckptd %(version)s", help="Print the version.")
@completion_options
def _top() -> None:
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
    logging.lastResort = _Warnings(logging.WARNING)  # unused once a command such as `serve` sets up logging
    try:
        return int(_top.main(words, "ckptd", standalone_mode=False) or 0)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        if context and not words:
            print(context.get_help(), file=sys.stderr)
        elif words[0].partition("=")[0] == "--store":
            complain("--store goes after the command, as in: ckptd ls --store STORE")
        else:
            command = context.command_path if context else "ckptd"
            complain(f"{error.format_message().rstrip('.')}; try: {command} --help".replace("?; try", "? Or try"))
        return Code.MISUSE
    except click.Abort:
        return Code.INTERRUPTED
    except CkptdError as error:
        complain(in_store(str(error), _only_store(words)))
        return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Code.FAILURE)
    except OSError as error:  # such as a full disk under stdout
        complain(str(error))
        return Code.FAILURE
