"""fsspec's file systems, made from the user's settings, and shared by the threads of one process."""

import contextlib
import importlib
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.asyn import sync

from ckptd.errors import StoreError, UsageError, printable
from ckptd.stores import settings, urls
from ckptd.stores.loop import loop_of, never_finalize
from ckptd.stores.s3.settings import fsspec_options

_MENDED = {
    "az": ("ckptd.stores.generic.azure", "adlfs"),
    "gs": ("ckptd.stores.generic.google", "gcsfs"),
    "hdfs": ("ckptd.stores.generic.hadoop", "pyarrow"),
}
_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)
_SECRET_FIELD = re.compile(r"\b(sig|signature|accountkey|token|access_token|delegation)=[^\s&;'\"]+", re.IGNORECASE)


def file_system_class(protocol: str) -> Any:
    module, package = _MENDED.get(protocol, ("", ""))
    try:
        return importlib.import_module(module).FileSystem if module else fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        # fsspec's own message says what to install.
        need = f"needs the package {package} ({error}); try: pip install {package}" if package else f"fails: {error}"
        raise StoreError(f"a store at {protocol}:// {need}") from error
    except ValueError:
        raise UsageError(f"{protocol}:// is not a store: no installed package gives fsspec that protocol") from None


class Connections:
    def __init__(self, url: str) -> None:
        protocol = urls.protocol_of(url)
        self.kind = file_system_class(protocol)
        names = [self.kind.protocol] if isinstance(self.kind.protocol, str) else self.kind.protocol
        self._protocols = [protocol, *(name for name in names if name != protocol)]
        self._settings = fsspec_options() if protocol == "s3" else settings.read_options(self._protocols)
        self._variables = {name: v for name, v in os.environ.items() if name.startswith(urls.variables_of(url))}
        try:
            self.root: str = self.kind._strip_protocol(url).rstrip("/")  # noqa: SLF001
            self._options = self._settings | self.kind._get_kwargs_from_urls(url)  # noqa: SLF001
        except ValueError as error:
            raise UsageError(f"{url!r} is not a store: {error}") from error
        self._identity = json.dumps([protocol, self._options, self._variables], sort_keys=True, default=str)

    def daemon_environment(self) -> dict[str, str]:
        environment = settings.environment_with(self._protocols, self._settings)
        texts = (text for _, text in _texts(self._settings | self._variables))
        if any(not os.path.isabs(text) and os.path.isfile(text) for text in texts):
            environment[urls.SETTINGS_FOLDER] = os.getcwd()
        return environment

    def call(self, method: str, timeout: float, *args: object, **options: object) -> Any:
        with self._borrow() as files:
            if files.async_impl:  # so that a request that is given up is also cancelled
                return sync(files.loop, getattr(files, f"_{method}"), *args, timeout=timeout, **options)
            return getattr(files, method)(*args, **options)

    def describe(self, error: Exception) -> str:
        """Libraries quote URLs and settings in their errors."""
        text = str(error)
        for name, secret in _texts(self._options | self._variables):
            if _SECRET_NAME.search(name) and len(secret) > 5 and not os.path.exists(secret):
                text = text.replace(secret, "***")
        text = " ".join(_SECRET_FIELD.sub(r"\1=***", text).split())
        return printable(f"{text:.500} ({type(error).__name__})".lstrip())

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Any]:
        """An asynchronous file system serves all threads. Any other serves one at a time, until it fails."""
        idle = _idle.setdefault(self._identity, [])
        if self.kind.async_impl:
            with _making.setdefault(self._identity, threading.Lock()):
                if not idle:
                    idle.append(self._make(loop=loop_of(os.getpid())))
            yield idle[0]
            return
        try:
            files = idle.pop()
        except IndexError:
            files = self._make()
        try:
            yield files
        except (FileNotFoundError, NotImplementedError):
            idle.append(files)
            raise
        idle.append(files)

    def _make(self, **own: object) -> Any:
        try:
            files = self.kind(**self._options | own | {"skip_instance_cache": True, "use_listings_cache": False})
        except (FileNotFoundError, NotADirectoryError) as error:  # a file of credentials is no absent object
            raise ValueError(f"a file that its settings name is missing: {error}") from None
        _made.add(files)
        return files


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """The strings in nested settings, each with the names that lead to it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, f"{name}/{key}")


_idle: dict[str, list[Any]] = {}
"""By settings. They outlive a store, since adlfs's can never be freed."""
_making: dict[str, threading.Lock] = {}
_made = weakref.WeakSet[Any]()


def _leave_to_parent() -> None:
    for files in _made:
        never_finalize(files)
        # At its exit, the child would close the parent's connections, or wait for ever for the parent's loop to.
        for reference in weakref.getweakrefs(files):
            if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
                finalizer.detach()
    _idle.clear()
    _making.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
