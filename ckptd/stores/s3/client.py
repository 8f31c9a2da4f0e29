"""The S3 client that s3fs makes from the user's settings, with credentials that can be looked up afresh."""

import asyncio
import base64
import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

from aiobotocore.credentials import AioCredentials
from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError, NoCredentialsError
from s3fs import S3FileSystem

from ckptd.stores.s3 import models
from ckptd.stores.s3.retry import is_outage
from ckptd.stores.s3.upload import CHECKSUMS

_CONFIG = {
    # Retries and stalls are handled by the requester, in one place.
    "retries": {"mode": "standard", "total_max_attempts": 1},
    "read_timeout": None,
    # The callers' threads bound the connections; a wait for the pool would look like a stall.
    "max_pool_connections": 256,
    # Uploads bring their own checksum and readers verify their own digests, so botocore need not hash anything.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


class Credentials(AioCredentials):  # type: ignore[misc]
    """The standard chain of AWS credentials, which `forget` starts afresh: botocore itself reads a file only once."""

    def __init__(self, new_session: Callable[[], Any]) -> None:
        super().__init__("", "")
        self._new_session = new_session
        self._found: Any = None
        self._lock = asyncio.Lock()

    def forget(self) -> None:
        self._found = None

    async def load_credentials(self) -> "Credentials":
        return self

    async def get_frozen_credentials(self) -> Any:
        found = None
        try:
            async with self._lock:
                found = self._found = self._found or await self._new_session().get_credentials()
            if found:
                return await found.get_frozen_credentials()
        except Exception as error:
            # Each source has errors of its own for what has expired or is being replaced.
            if is_outage(error) or isinstance(error, CredentialRetrievalError):
                raise
            source = found.method if found else "the AWS settings"
            raise CredentialRetrievalError(provider=source, error_msg=str(error)) from error
        raise NoCredentialsError


class ClientMaker:
    """Settles what the options mean, without a request, and makes the client."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.settings = repr([options, *sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))])
        # `asynchronous` keeps s3fs from adding an exit handler, which would block in a forked child. botocore follows
        # a redirect to the bucket's region by itself.
        own = {"asynchronous": True, "skip_instance_cache": True, "cache_regions": False}
        self._files = files = S3FileSystem(**options | own)
        new_session = functools.partial(_session, files.kwargs)
        files.session = session = new_session()

        self.credentials: Credentials | None = None
        """None where the options themselves say who is asking."""
        if not (files.anon or files.key or files.client_kwargs.get("aws_access_key_id")):
            self.credentials = Credentials(new_session)
            session.register_component("credential_provider", self.credentials)

        def setting(name: str) -> Any:
            return files.config_kwargs.get(name) or session.get_config_variable(name)

        self._extras = {"ACL" if name == "acl" else name: value for name, value in files.s3_additional_kwargs.items()}
        self._extras |= files.req_kw
        self._extras |= {f"CopySource{name}": v for name, v in self._extras.items() if name.startswith("SSECustomer")}

        calculation = setting("request_checksum_calculation").lower()
        if calculation not in ("when_supported", "when_required"):
            raise ValueError(f"request_checksum_calculation is {calculation!r}, not when_supported or when_required")
        usual = "MD5" if calculation == "when_required" else "CRC32C"
        self.checksum: str = self._extras.pop("ChecksumAlgorithm", usual).upper()
        """What the server is to check an upload with."""
        if self.checksum not in CHECKSUMS:
            raise ValueError(f"ChecksumAlgorithm is {self.checksum!r}, not one of {', '.join(CHECKSUMS)}")

        s3 = {"payload_signing_enabled": False} | (session.get_config_variable("s3") or {}) | (setting("s3") or {})
        files.config_kwargs = files.config_kwargs | _CONFIG | {"s3": s3}

    async def make(self, on_answer: Callable[..., None]) -> Any:
        # Its file methods glob, cache listings, drop delete errors and copy bodies, so use its client.
        client = await self._files.set_session()
        model = client.meta.service_model
        known = (_parameters(model.operation_model(name)) for name in model.operation_names)
        if self._extras and (unknown := set(self._extras).difference(*known)):
            await client.close()
            # s3fs drops these, and a misspelled key would leave the data without its encryption.
            raise ValueError(f"fsspec's s3_additional_kwargs has {', '.join(sorted(unknown))}, which S3 does not know")
        client.meta.events.register("provide-client-params.s3", self._add_extras)
        client.meta.events.register("before-sign.s3.DeleteObjects", self._add_md5)
        client.meta.events.register("before-sign.s3.PutObject", _send_small_at_once)
        client.meta.events.register("before-parse.s3", on_answer)
        return client

    def _add_extras(self, params: dict[str, Any], model: Any, **_: object) -> None:
        for name, value in self._extras.items():
            if name in _parameters(model) and value is not None:
                params.setdefault(name, value)

    def _add_md5(self, request: Any, **_: object) -> None:
        """Many S3-compatible servers refuse a bulk delete without this header, and some with its successors."""
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
        if self.checksum == "MD5":
            for name in [name for name in request.headers if "checksum" in name.lower()]:
                del request.headers[name]


def _session(options: dict[str, Any]) -> Any:
    """`options` are such as `profile`."""
    session = AioSession(**options)
    session.register_component("data_loader", models.loader(session.get_config_variable("data_path")))
    return session


def _parameters(operation: Any) -> Any:
    return operation.input_shape.members if operation.input_shape else ()


def _send_small_at_once(request: Any, **_: object) -> None:
    """Waiting for '100 Continue' costs a round trip, which only a large body is worth."""
    if len(request.data) < 256 << 10:
        del request.headers["Expect"]
