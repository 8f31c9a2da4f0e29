"""An HTTP proxy that stands before an S3 server on loopback, to log requests, slow them and make them fail.

    with Proxy("http://127.0.0.1:9000", delay=0.03, rate=80e6) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        proxy.inject("error", "PUT", r"zarr\\.json$", times=2, status=503, code="SlowDown")
        ...
        downloaded = sum(request.served for request in proxy.requests("GET"))

Operations are named PUT, GET, HEAD, LIST, COPY, DELETE (single or bulk) and POST.
"""

import contextlib
import http.client
import re
import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PIECE = 256 << 10

KINDS = {
    "error": "answer with `status` and the S3 error `code`, or with `body`",
    "reset": "reset the connection without passing the request on",
    "stall": "neither read the request's body nor answer",
    "lose_reply": "pass the request on, then reset the connection",
    "cut_body": "close the connection half way through the reply's body",
    "stall_body": "go silent half way through the reply's body",
    "corrupt_upload": "flip a bit of the request's body",
}


@dataclass
class Request:
    operation: str
    key: str
    """The key within the bucket, or the prefix of a listing. Empty for a bulk delete."""
    headers: http.client.HTTPMessage
    fault: str | None = None
    status: int | None = None
    received: int = 0
    served: int = 0
    """Bytes of the reply's body."""


@dataclass
class Fault:
    kind: str
    operation: str | None = None
    """None matches all."""
    key: str = ""
    """A regular expression that is searched for in the request's key."""
    times: int | None = 1
    """None is for ever."""
    skip: int = 0
    """How many matching requests to let through first."""
    access_key: str | None = None
    status: int = 503
    code: str = "SlowDown"
    body: bytes | None = None
    hits: int = 0

    def strikes(self, request):
        if (
            self.hits == self.times
            or self.operation not in (None, request.operation)
            or not re.search(self.key, request.key)
            or (self.access_key and f"Credential={self.access_key}/" not in request.headers.get("Authorization", ""))
        ):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits += 1
        return True


class Proxy(ThreadingHTTPServer):
    """`delay` seconds are added to each request, and each connection is held to `rate` bytes a second."""

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0, rate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(upstream).netloc
        self.delay = delay
        self.rate = rate
        self.log = []
        self._faults = []
        self._lock = threading.Lock()
        self._healed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.heal()
        self.shutdown()
        self.server_close()

    def inject(self, kind, operation=None, key="", **options):
        """Add a `Fault` of one of the `KINDS`, and return it: its `hits` counts the requests that it struck."""
        if kind not in KINDS:
            raise ValueError(f"no such fault: {kind}")
        fault = Fault(kind, operation, key, **options)
        with self._lock:
            self._faults.append(fault)
        return fault

    def heal(self):
        """Remove all faults, and reset the stalled connections."""
        with self._lock:
            self._faults.clear()
            self._healed.set()
            self._healed = threading.Event()

    def requests(self, operation=None, key=""):
        """The logged requests that match, oldest first."""
        return [seen for seen in list(self.log) if operation in (None, seen.operation) and re.search(key, seen.key)]

    def admit(self, request):
        """Log `request`, and return its fault, if any, and the event that ends a stall."""
        with self._lock:
            fault = next((fault for fault in self._faults if fault.strikes(request)), None)
            request.fault = fault and fault.kind
            self.log.append(request)
            return fault, self._healed


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        request = self.describe()
        fault, healed = self.server.admit(request)
        time.sleep(self.server.delay)
        if request.fault == "error":
            return self.refuse(request, fault)
        if request.fault == "stall":
            healed.wait()
        if request.fault in ("reset", "stall"):
            return self.reset()

        reply = self.forward(request)
        if request.fault == "lose_reply":
            return self.reset()
        length = reply.length
        pieces = iter(lambda: reply.read(PIECE), b"")
        if length is None:
            pieces = [reply.read()]
            length = len(pieces[0])
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", reply.getheader("Content-Length", length))
        self.end_headers()
        cut = request.fault in ("cut_body", "stall_body")
        for piece in self.paced(pieces):
            piece = piece[: length // 2 - request.served] if cut else piece
            request.served += len(piece)
            self.wfile.write(piece)
        if request.fault == "stall_body":
            healed.wait()
        self.close_connection |= cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def describe(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        operation, key = self.command, unquote(url.path).lstrip("/").partition("/")[2]
        if "list-type" in query:
            operation, key = "LIST", query.get("prefix", [""])[0]
        elif "delete" in query:
            operation = "DELETE"
        elif "x-amz-copy-source" in self.headers:
            operation = "COPY"
        return Request(operation, key, self.headers)

    def body(self, request):
        length = int(self.headers.get("Content-Length", 0))
        while request.received < length:
            piece = self.rfile.read(min(PIECE, length - request.received))
            if not piece:
                raise ConnectionError("the client left")
            if request.fault == "corrupt_upload" and not request.received:
                piece = bytes([piece[0] ^ 1]) + piece[1:]
            request.received += len(piece)
            yield piece

    def forward(self, request):
        # The Host header goes on unchanged, since it is signed.
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                self.upstream.putheader(name, value)
        self.upstream.endheaders()
        for piece in self.paced(self.body(request)):
            with contextlib.suppress(ConnectionError):  # a server that refuses early still has a reply to read
                self.upstream.send(piece)
        reply = self.upstream.getresponse()
        request.status = reply.status
        return reply

    def refuse(self, request, fault):
        for _ in self.body(request):
            pass
        body = fault.body
        if body is None:
            body = f"<Error><Code>{fault.code}</Code><Message>injected</Message></Error>".encode()
        request.status = fault.status
        self.send_response_only(fault.status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def paced(self, pieces):
        start, count = time.monotonic(), 0
        for piece in pieces:
            count += len(piece)
            if rate := self.server.rate:
                time.sleep(max(0, start + count / rate - time.monotonic()))
            yield piece
