"""The arguments that several commands share, and what they name."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from ckptd.errors import CkptdError, NotFoundError

if TYPE_CHECKING:
    from ckptd.repository import History, Repository
    from ckptd.snapshot import Snapshot


def complete_ref(context: typer.Context, incomplete: str) -> list[str]:
    """The runs, or after an '@' a run's tags and steps. Only a local store is asked, since the shell is waiting."""
    from ckptd.stores import store_url

    location, (run, at, _) = context.params.get("store"), incomplete.partition("@")
    try:
        if store_url(location).startswith("s3://"):
            return []
        repository = open_repository(location)
        if not at:
            return repository.runs()
        snapshots = repository.history(run).snapshots
    except CkptdError:
        return []
    selectors = ["latest", "best", *(tag for s in snapshots for tag in s.tags), *(s.step for s in snapshots)]
    return [f"{run}@{selector}" for selector in dict.fromkeys(selectors)]


Store = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="STORE", help="A directory or s3://bucket/prefix. Default: CKPTD_STORE, else ./checkpoints."
    ),
]
OneRef = Annotated[
    str,
    typer.Argument(
        metavar="REF", help="RUN (its latest), RUN@STEP, RUN@best, RUN@TAG or RUN@ID.", autocompletion=complete_ref
    ),
]
Paths = Annotated[
    list[str] | None,
    typer.Option(
        "--path", "-p", metavar="GLOB", help="Only this item or name, like model or 'model/fc.*'. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Print what would be done, and change nothing.")]


def open_repository(location: str | None) -> "Repository":
    """A store that is to be read, and so must exist."""
    from ckptd.repository import Repository
    from ckptd.stores import open_store

    store = open_store(location)
    if not store.url.startswith("s3://") and not store.children("") and not os.path.isdir(store.url):
        raise NotFoundError(f"there is no store at {store.url}; name one with --store or CKPTD_STORE")
    return Repository(store)


def find_snapshot(repository: "Repository", ref: str) -> "Snapshot":
    from ckptd.format.keys import Ref

    return repository.resolve(Ref.parse(ref))


def find_history(repository: "Repository", run: str) -> "History":
    history = repository.history(run)
    if not (history.snapshots or history.damaged or history.uncommitted):
        raise NotFoundError(f"{repository.store.url} has no snapshot of a run {run!r}; try: ckptd ls")
    return history


def pick_id(repository: "Repository", ref: str) -> str:
    """The id that a ref names. Unlike `find_snapshot`, it also finds what is damaged, and by id what is uncommitted."""
    from ckptd.format.keys import Ref

    run, selector = Ref.parse(ref)
    ids = repository.ids(run)
    if selector == "latest":
        found = next((id for id in reversed(ids) if repository.is_committed(run, id)), None)
    else:
        found = (dict(repository.tags(run)) | {id: id for id in ids}).get(str(selector))
    return found or find_snapshot(repository, ref).id
