"""fsspec's settings, and how they reach a daemon that a client starts."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import fsspec.config

from ckptd.errors import StoreError, printable


def read_options(protocols: Sequence[str], parse: Callable[[str, Any], Any] = lambda _, value: value) -> dict[str, Any]:
    """A file system's arguments from fsspec's files, its variables and `fsspec.config.conf`, as plain JSON values."""
    # fsspec read the first two when it was imported, which may be before the program had set them.
    current: dict[str, Any] = {}
    try:
        fsspec.config.set_conf_files(os.environ.get("FSSPEC_CONFIG_DIR", fsspec.config.default_conf_dir), current)
        fsspec.config.set_conf_env(current)
    except Exception as error:
        raise StoreError(f"cannot read fsspec's settings: {printable(str(error))}") from error
    options = {
        name: value
        for source in (current, fsspec.config.conf)
        for protocol in protocols
        for name, value in source.get(protocol, {}).items()
    }
    for name, value in options.items():
        try:
            options[name] = json.loads(json.dumps(parse(name, value), default=os.fspath))
        except (TypeError, ValueError) as error:
            problem = printable(str(error))
            raise StoreError(f"cannot use fsspec's {protocols[0].upper()} setting {name!r}: {problem}") from error
    return options


def environment_with(protocols: Sequence[str], options: dict[str, Any]) -> dict[str, str]:
    """This process's variables, with `options` in one of them as all that fsspec says of the protocols."""
    names = tuple(f"FSSPEC_{protocol.upper()}" for protocol in protocols)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(names)}
    return environment | {"FSSPEC_CONFIG_DIR": os.devnull, names[0]: json.dumps(options, sort_keys=True)}
