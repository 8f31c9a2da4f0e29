"""gRPC's standard health service, with its stock client."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ckptd_client import Client

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def test_health_can_be_watched_and_knows_no_other_service(store, serve):
    daemon = serve(store)
    with grpc.insecure_channel(daemon.address) as channel, Client("run", address=daemon.address):
        stub, other = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest(service="other")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            stub.Check(other, 60)
        assert next(stub.Watch(other, 60)).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
        watch = stub.Watch(health_pb2.HealthCheckRequest(), 60)
        assert next(watch).status == SERVING
        daemon.process.terminate()
        assert next(watch).status == NOT_SERVING
    assert daemon.process.wait(60) == 0
