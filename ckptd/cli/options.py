"""The arguments that several commands share, and what they name."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptd.errors import CkptdError, NotFoundError, UsageError
from ckptd.format.keys import ID, LAUNCHES, Ref, is_name

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from ckptd.repository import Repository
    from ckptd.repository.history import History
    from ckptd.repository.snapshot import Snapshot

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _Argument(click.Argument):
    """With a description, which only the newest releases of click have."""

    def __init__(self, *arguments: Any, about: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.about = about


class _Command(click.Command):
    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        if rows := [(each.human_readable_name, each.about) for each in self.params if isinstance(each, _Argument)]:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)


def subcommand(name: str) -> Callable[[Callable[..., None]], click.Command]:
    return click.command(name, cls=_Command)


def argument(name: str, usage: str, about: str, **settings: Any) -> Decorator:
    """`usage` has brackets if it may be left out, and dots if it may be repeated."""
    count, required = -1 if "..." in usage else 1, not usage.startswith("[")
    return click.argument(name, cls=_Argument, metavar=usage, about=about, nargs=count, required=required, **settings)


def _complete_ref(context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[str]:
    """The runs, or after an '@' a run's tags and steps. Only a local store is asked, since the shell is waiting."""
    from ckptd.stores import store_url

    location, (run, at, _) = context.params.get("store"), incomplete.partition("@")
    try:
        if "://" in store_url(location):
            return []
        repository = open_repository(location)
        if not at:
            return [name for name in repository.runs() if name.startswith(incomplete)]
        snapshots = repository.history(run).snapshots
    except CkptdError:
        return []
    selectors = ["latest", "best", *(tag for s in snapshots for tag in s.tags), *(s.step for s in snapshots)]
    return [ref for selector in dict.fromkeys(selectors) if (ref := f"{run}@{selector}").startswith(incomplete)]


def complete_path(_context: click.Context, _parameter: click.Parameter, incomplete: str) -> "list[CompletionItem]":
    """Leave it to the shell. `click.Path` would too, but looks at the path, and so may wait for ever on a mount."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


def ref_argument(name: str, usage: str, about: str) -> Decorator:
    return argument(name, usage, about, shell_complete=_complete_ref)


one_ref = ref_argument("ref", "REF", "RUN (its latest), RUN@STEP, RUN@best, RUN@TAG or RUN@ID.")
store_option = click.option(
    "--store",
    metavar="STORE",
    shell_complete=complete_path,
    help="A directory, or a URL like s3://bucket/prefix. Default: CKPTD_STORE, else ./checkpoints.",
)
paths_option = click.option(
    "--path",
    "-p",
    "paths",
    multiple=True,
    metavar="GLOB",
    help="Only this item or name, like model or 'model/fc.*'. Repeatable.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Print what would be done, and change nothing.")


def open_repository(location: str | None) -> "Repository":
    """A store that is to be read, and so must exist."""
    from ckptd.repository import Repository
    from ckptd.stores import open_store

    store = open_store(location)
    if "://" not in store.url and not store.children("") and not os.path.isdir(store.url):
        raise NotFoundError(f"there is no store at {store.url}; name one with --store or CKPTD_STORE")
    repository = Repository(store)
    if _is_run(store.url) and not repository.runs():
        raise NotFoundError(f"{store.url} is a run, not a store; {_how_to_name(store.url)}")
    return repository


def find_snapshot(repository: "Repository", ref: str) -> "Snapshot":
    _refuse_path(repository, ref.partition("@")[0])
    return repository.resolve(Ref.parse(ref))


def find_history(repository: "Repository", run: str) -> "History":
    _refuse_path(repository, run)
    history = repository.history(run)
    if not (history.snapshots or history.damaged or history.uncommitted):
        raise NotFoundError(f"{repository.store.url} has no snapshot of a run {run!r}; try: ckptd ls")
    return history


def pick_id(repository: "Repository", ref: str) -> str:
    """The id that a ref names. Unlike `find_snapshot`, it also finds what is damaged, and by id what is uncommitted."""
    run, selector = Ref.parse(ref)
    ids = repository.ids(run)
    if selector == "latest":
        found = next((id for id in reversed(ids) if repository.is_committed(run, id)), None)
    else:
        found = (dict(repository.tags(run)) | {id: id for id in ids}).get(str(selector))
    return found or find_snapshot(repository, ref).id


def _refuse_path(repository: "Repository", word: str) -> None:
    """Other tools take a checkpoint's path. If that was given for a run, say what to write instead."""
    if "://" in word:
        raise UsageError("a URL is not a run name; name the store with --store, and the run by itself")
    if not os.path.exists(word) or (is_name(word) and repository.ids(word)):
        return
    error = NotFoundError if is_name(word) else UsageError
    if os.path.isfile(word):
        raise error(f"{word!r} is a file, not a run; to make a snapshot of a checkpoint, use: ckptd import FILE RUN")
    if advice := _how_to_name(word):
        raise error(f"{word!r} is a folder, not a run name; {advice}")


def _how_to_name(folder: str) -> str | None:
    """The arguments that stand for the folder of a snapshot, a run or a store."""
    path = Path(os.path.abspath(folder))
    if _is_run(path):
        words = [path.name, "--store", str(path.parent)]
    elif _is_run(path.parent) and ID.fullmatch(path.name):
        words = [f"{path.parent.name}@{path.name}", "--store", str(path.parent.parent)]
    elif any(path.glob(f"*/{LAUNCHES}")):
        words = ["--store", str(path)]
    else:
        return None
    return f"name it as: {shlex.join(words)}"


def _is_run(folder: str | Path) -> bool:
    return os.path.isdir(os.path.join(folder, LAUNCHES))
