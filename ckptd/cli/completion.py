"""`--install-completion` and `--show-completion`."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from ckptd.cli.output import say
from ckptd.errors import UsageError

_SHELLS = {
    "bash": (".bash_completions/ckptd.sh", ".bashrc", "source ~/.bash_completions/ckptd.sh"),
    "zsh": (".zfunc/_ckptd", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": (".config/fish/completions/ckptd.fish", "", ""),
}
"""Where the script goes in the home folder, and a line that the shell's start-up file needs to find it."""


def completion_options(function: Callable[..., None]) -> Callable[..., None]:
    for flag, act, help in (
        ("--show-completion", _show, "Print the script that does so."),
        ("--install-completion", _install, "Make your shell complete commands and refs."),
    ):
        function = click.option(flag, is_flag=True, expose_value=False, callback=act, help=help)(function)
    return function


def _show(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        print(_script(context)[1], end="")
        context.exit()


def _install(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        shell, script = _script(context)
        place, start_up, line = _SHELLS[shell]
        (path := Path.home() / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script)
        if start_up:
            with (Path.home() / start_up).open("a+b") as file:
                file.seek(0)
                if line.encode() not in file.read().splitlines():
                    file.write(f"\n{line}\n".encode())
        say(f"installed {path}; it takes effect in a new shell")
        context.exit()


def _script(context: click.Context) -> tuple[str, str]:
    """The user's shell, and its script."""
    from click.shell_completion import get_completion_class

    shell = os.path.basename(os.environ.get("SHELL", ""))
    if shell not in _SHELLS or not (kind := get_completion_class(shell)):
        raise UsageError(f"there is no completion for the shell {shell!r}; set SHELL to bash, zsh or fish")
    return shell, kind(context.command, {}, "ckptd", "_CKPTD_COMPLETE").source()
