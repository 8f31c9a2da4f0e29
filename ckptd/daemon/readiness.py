"""gRPC's standard health service, `grpc.health.v1.Health`.

Its two messages have one field each, as protobuf's own wrappers do. The package that implements it is tied to the
grpcio and protobuf of its release, so installing it would upgrade those under the user's other libraries.
"""

import threading
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

_SERVICES = ("", "ckptd.v1.Daemon")
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3


class Readiness:
    def __init__(self) -> None:
        self._status = _SERVING
        self._changed = threading.Condition()

    def add_to(self, server: grpc.Server) -> None:
        coding: Any = StringValue.FromString, Int32Value.SerializeToString
        methods: Any = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)])

    def stop_serving(self) -> None:
        self._status = _NOT_SERVING
        self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _check(self, service: StringValue, context: grpc.ServicerContext) -> Int32Value:
        if service.value not in _SERVICES:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return Int32Value(value=self._status)

    def _watch(self, service: StringValue, context: grpc.ServicerContext) -> Iterator[Int32Value]:
        context.add_callback(self._wake)
        sent = None
        while context.is_active():
            with self._changed:
                status = self._status if service.value in _SERVICES else _SERVICE_UNKNOWN
                if status == sent and context.is_active():
                    self._changed.wait()
                    continue
            yield Int32Value(value=(sent := status))
