"""A small Python runtime for poolmgr. It needs only the standard library.

It starts generic, loads one function when it gets POST /v2/specialize, and passes every later
request to that function:

    def main(request):
        return f"Hello from {request.path}"

A function returns str, bytes, or (body, status). The entry point is "module.function", or
"function" for one in main.py or in a single file; the default is "main". The request's "env",
if any, is added to os.environ before the code is imported.

It listens on $RUNTIME_HOST (default: all addresses) and $RUNTIME_PORT (default: 8888). On
SIGTERM it stops listening, finishes the requests that are running, and exits.
"""

from __future__ import annotations

import importlib
import io
import json
import os
import select
import signal
import socket
import socketserver
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler
from types import ModuleType
from typing import NamedTuple
from urllib.parse import parse_qsl

MAX_BODY = 64 << 20
TEXT = "text/plain; charset=utf-8"


class Request(NamedTuple):
    """What a function is called with."""

    method: str
    path: str  # As it was sent, with its escapes.
    query: dict[str, str]  # The last value of each parameter.
    headers: Message  # headers["name"] ignores case.
    body: bytes


class Response(NamedTuple):
    """What is sent back."""

    status: int
    body: bytes
    content_type: str = TEXT
    headers: str = ""  # More lines for the head, each with its end.


class BadRequestError(Exception):
    """A request that cannot be read. Its arguments are the status and the reason."""


Function = Callable[[Request], object]


def load(path: str, entry_point: str) -> Function:
    """Import a function from a file or a folder."""
    module_name, _, name = entry_point.rpartition(".")
    if os.path.isdir(path):
        sys.path.insert(0, path)
        module = importlib.import_module(module_name or "main")
    else:
        # The import system would want the name to end in .py.
        module = sys.modules["main"] = ModuleType("main")
        module.__file__ = path
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, module.__dict__)  # noqa: S102
    function: Function = getattr(module, name or "main")
    if not callable(function):
        raise TypeError(f"{name or 'main'} is not a function")
    return function


def describe(error: BaseException) -> str:
    """Say what went wrong, cause first, since the loader keeps only the start of a message."""
    text = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    own = describe.__code__.co_filename  # there is no __file__ under python -c
    for frame in reversed(frames):
        if frame.filename != own and not frame.filename.startswith("<"):
            return f"{text} ({os.path.basename(frame.filename)}, line {frame.lineno})"
    return text


def to_response(result: object) -> Response:
    """Check what a function returned."""
    body, status = result if isinstance(result, tuple) else (result, 200)
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise TypeError(f"a status must be a number from 200 to 599, not {status!r}")
    if isinstance(body, str):
        return Response(status, body.encode())
    if isinstance(body, bytes):
        return Response(status, body, "application/octet-stream")
    raise TypeError(f"a body must be str or bytes, not {type(body).__name__}")


class Runtime:
    """The one function of this process."""

    def __init__(self) -> None:
        # Never released: even a load that failed may have run some of its code.
        self.claimed = threading.Lock()
        self.function: Function | None = None

    def serve(self, request: Request) -> Response:
        """Answer one request."""
        if (request.method, request.path) == ("POST", "/v2/specialize"):
            # Without the header, the loader takes it that "env" was ignored.
            return self.specialize(request.body)._replace(headers="Poolmgr-Env: 1\r\n")
        if self.function is None:
            return Response(503, b"no function is loaded\n")
        try:
            return to_response(self.function(request))
        except BaseException:  # noqa: BLE001
            # Even sys.exit() fails only its own request.
            traceback.print_exc()
            return Response(500, b"the function failed\n")

    def specialize(self, body: bytes) -> Response:
        """Load the function, if this is the first valid request to."""
        try:
            fields = json.loads(body)
            path, entry_point = fields["filepath"], fields.get("functionName") or ""
            env = fields.get("env") or {}
        except (ValueError, KeyError, TypeError):
            path = entry_point = None
        if not isinstance(path, str) or not isinstance(entry_point, str):
            return Response(400, b"the body must be JSON with a filepath\n")
        if not self.claimed.acquire(blocking=False):
            return Response(400, b"already specialized\n")
        try:
            os.environ.update(env)
            self.function = load(path, entry_point)
        except BaseException as error:  # noqa: BLE001
            # It is not logged: it may quote a secret, which only the loader can take out.
            return Response(500, describe(error).encode(errors="replace"))
        return Response(200, b"")


class Traffic:
    """The requests that are running."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running = 0
        self.stopping = False

    @contextmanager
    def request(self) -> Iterator[None]:
        """Keep the process from exiting."""
        with self.changed:
            self.running += 1
        try:
            yield
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify()

    def exit_when_idle(self) -> None:
        """End the process, without waiting for connections or for the function's own threads."""
        with self.changed:
            self.changed.wait_for(lambda: self.running == 0)
            os._exit(0)


RUNTIME = Runtime()
TRAFFIC = Traffic()


class Handler(BaseHTTPRequestHandler):
    """Turns HTTP into calls of the runtime."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name: str) -> Callable[[], None]:
        """Take every HTTP method: the base class looks for do_GET and the like."""
        if name.startswith("do_"):
            return self.answer
        raise AttributeError(name)

    @TRAFFIC.request()
    def answer(self) -> None:
        """Read the rest of a request and reply to it."""
        try:
            body = self.read_body()
        except BadRequestError as error:
            self.close_connection = True
            self.reply(Response(error.args[0], f"{error.args[1]}\n".encode()))
            return
        path, _, query = self.path.partition("?")
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, path, parameters, self.headers, body)
        self.reply(RUNTIME.serve(request))

    def read_body(self) -> bytes:
        """Read a body of stated length, or a chunked one, as proxies send when they stream."""
        encoding = self.headers.get("Transfer-Encoding")
        if encoding is None:
            return self.read_part(self.headers.get("Content-Length", "0"), 10, MAX_BODY)
        if encoding.lower() != "chunked":
            raise BadRequestError(501, "unknown transfer encoding")
        body = bytearray()
        while True:
            size = self.rfile.readline(1024).partition(b";")[0].decode("latin-1")
            chunk = self.read_part(size, 16, MAX_BODY - len(body))
            if not chunk:
                break
            body += chunk
            self.rfile.readline(2)
        while self.rfile.readline(1024).strip():  # Trailers.
            pass
        return bytes(body)

    def read_part(self, length: str, base: int, limit: int) -> bytes:
        """Read as many bytes as length says."""
        try:
            size = int(length, base)
        except ValueError:
            size = -1
        if size < 0:
            raise BadRequestError(400, "invalid length")
        if size > limit:
            raise BadRequestError(413, f"the body is larger than {MAX_BODY} bytes")
        part = self.rfile.read(size)
        if len(part) < size:
            raise BadRequestError(400, "the body is cut short")
        return part

    def reply(self, response: Response) -> None:
        """Send a response in one write."""
        status, body, content_type, headers = response
        head = f"HTTP/1.1 {status} {self.responses.get(status, ('',))[0]}\r\n{headers}"
        has_body = status not in (204, 304)
        if has_body:
            head += f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n"
        if self.close_connection or TRAFFIC.stopping:
            self.close_connection = True
            head += "Connection: close\r\n"
        sent = body if has_body and self.command != "HEAD" else b""
        self.wfile.write(head.encode() + b"\r\n" + sent)


class Server(socketserver.ThreadingTCPServer):
    """One thread for each connection. Unlike HTTPServer, it looks up no name at its start."""

    allow_reuse_address = True
    daemon_threads = True
    timeout = 0
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int) -> None:
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        super().__init__((host, port), Handler)

    def server_bind(self) -> None:
        """Take IPv4 too on an IPv6 socket."""
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def handle_error(self, request: object, client_address: object) -> None:
        """Log a failure, unless the client just hung up."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            traceback.print_exc()


def main() -> None:
    """Serve until told to stop."""
    signalled, signaller = socket.socketpair()
    pid = os.getpid()

    def stop(*_: object) -> None:
        if os.getpid() != pid:  # The function forked, as multiprocessing does.
            os._exit(0)
        TRAFFIC.stopping = True
        signaller.send(b".")

    # The first process of a container ignores signals that it does not handle.
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    # So that what a function prints is neither late nor lost at the exit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # Code is imported once, so a cache only slows that down.
    sys.dont_write_bytecode = True
    # The first compile() is slow, and now nobody is waiting.
    compile("def warm(): pass", "", "exec")
    port = int(os.environ.get("RUNTIME_PORT", "8888"))
    server = Server(os.environ.get("RUNTIME_HOST", ""), port)
    print(f"listening on port {server.server_address[1]}")
    while not TRAFFIC.stopping:
        # The timeout is for a signal that reaches another thread, and so does not wake this one.
        if server.socket in select.select([server.socket, signalled], [], [], 0.5)[0]:
            server.handle_request()
    server.server_close()
    TRAFFIC.exit_when_idle()


if __name__ == "__main__":
    main()
