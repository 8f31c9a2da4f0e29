"""gRPC calls that have deadlines, raise ckptd's errors, and stay out of forks."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from ckptd.errors import DaemonError, rebuild
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address

_FIRST_ATTEMPT = 5.0


class _ForkGuard:
    """Holds a fork back until no call is in flight. Otherwise gRPC logs warnings, and may hang the child."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._before, after_in_parent=self._after, after_in_child=self._reset)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        me = object()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forks)
                self._calls[me] = threading.get_ident()
            yield
        finally:
            with self._changed:
                self._calls.pop(me, None)
                self._changed.notify_all()

    def _reset(self) -> None:
        self._changed, self._calls, self._forks = threading.Condition(), dict[object, int](), 0

    def _before(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: set(self._calls.values()) <= {threading.get_ident()}, 2 * _FIRST_ATTEMPT)

    def _after(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_forks = _ForkGuard()


class Channel:
    def __init__(self, address: Address, timeout: float, alive: Callable[[], bool]) -> None:
        """A call is repeated for up to `timeout` seconds, as long as the daemon is known to be `alive`."""
        self.address, self._timeout, self._alive = address, timeout, alive
        options = [
            ("grpc.max_receive_message_length", -1),
            # Channels otherwise share a connection by address, and with it the back-off from a daemon that died.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.default_authority", "localhost"),
        ]
        with _forks.calling():
            self._channel = grpc.insecure_channel(address.grpc, options)

    def call(self, method: str, patience: float | None = None, /, **fields: Any) -> Any:
        """Make the call of this name in daemon.proto, with the fields of its request."""
        request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        parse = getattr(pb, f"{method}Response").FromString
        send: Any = self._channel.unary_unary(f"/ckptd.v1.Daemon/{method}", response_deserializer=parse)
        patience = patience or self._timeout
        deadline, attempt = time.monotonic() + patience, _FIRST_ATTEMPT
        while True:
            with _forks.calling():
                try:
                    return send(request, timeout=min(attempt, deadline - time.monotonic()))
                except grpc.RpcError as error:
                    code, details = error.code(), error.details() or ""
                    trailers: dict[str, object] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
                except ValueError:
                    raise DaemonError(f"the connection to the daemon at {self.address} is closed") from None
            if "ckptd-error" in trailers:
                raise rebuild(str(trailers["ckptd-error"]), details)
            if code not in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise DaemonError(f"the daemon at {self.address} failed in {method}: {details}")
            if time.monotonic() >= deadline:
                raise DaemonError(f"the daemon at {self.address} did not answer for {patience:g} s")
            if not self._alive():
                raise DaemonError(f"the daemon at {self.address} is not running")
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                attempt *= 2
            else:
                time.sleep(0.02)

    def close(self) -> None:
        with _forks.calling():
            self._channel.close()
