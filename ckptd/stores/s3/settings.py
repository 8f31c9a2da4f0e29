"""The user's settings for S3, and how they reach a daemon that is started for them."""

import base64
import hashlib
import json
import os
import re
from typing import Any

from ckptd.stores.settings import environment_with, read_options

_PROTOCOLS = ("s3", "s3a")
_SWITCHES = ("anon", "requester_pays", "use_ssl")
_TABLES = ("client_kwargs", "config_kwargs", "s3_additional_kwargs")
_PATH_VARIABLE = re.compile(r"AWS_\w+_(FILE|BUNDLE|DIRECTORY)|BOTO_CONFIG")


def fsspec_options() -> dict[str, Any]:
    """s3fs's arguments."""
    return read_options(_PROTOCOLS, _parse)


def _parse(name: str, value: Any) -> Any:
    """INI files and variables give strings, of which even 'false' would count as true."""
    if name in _SWITCHES and isinstance(value, str):
        if (switch := {"true": True, "1": True, "false": False, "0": False}.get(value.lower())) is None:
            raise ValueError(f"{value!r} is neither true nor false")
        return switch
    if name not in _TABLES:
        return value
    if hasattr(value, "to_kwargs"):  # s3fs's SSEParams
        value = value.to_kwargs()
    table = dict(json.loads(value) if isinstance(value, str) else value or {})
    if isinstance(key := table.get("SSECustomerKey"), bytes):  # botocore takes it encoded, if its digest comes too
        table["SSECustomerKey"] = base64.b64encode(key).decode()
        table["SSECustomerKeyMD5"] = base64.b64encode(hashlib.md5(key, usedforsecurity=False).digest()).decode()
    return table


def object_settings() -> set[str]:
    """What is asked of each object that is written, such as its encryption, in a form that gives no key away."""
    asked = fsspec_options().get("s3_additional_kwargs", {})
    spelled = {name: json.dumps(value, sort_keys=True).encode() for name, value in asked.items()}
    return {f"{name}={hashlib.sha256(value).hexdigest()[:16]}" for name, value in spelled.items()}


def daemon_environment() -> dict[str, str]:
    """This process's variables, spelled so that they say by themselves how S3 is reached."""
    environment = environment_with(_PROTOCOLS, fsspec_options())
    for name, value in environment.items():
        if _PATH_VARIABLE.fullmatch(name) and value and not value.startswith(("/", "~", "$")):
            environment[name] = os.path.join(os.getcwd(), value)
    return environment
