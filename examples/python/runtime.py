"""A small Python runtime for poolmgr. It needs only the standard library.

It starts generic, loads one function when it gets POST /v2/specialize, and passes every later
request to that function:

    def main(request):
        return f"Hello from {request.path}"

A function may be async. It returns a body, (body, status) or (body, status, headers). A body is
str, bytes, or an iterator or async iterator of those, which is streamed. The entry point is
"module.function", or "function" for one in main.py or in a single file; the default is "main".
The request's "env", if any, is added to os.environ before the code is imported.

It listens on $RUNTIME_HOST (default: all addresses) and $RUNTIME_PORT (default: 8888). On
SIGTERM it stops listening, finishes the requests that are running, and exits.

It is one file, so that "python3 -c" can run it.
"""

from __future__ import annotations

import sys

# What any script finds imported. The function's own modules may take every other name.
PRELOADED = frozenset(sys.modules) - {"__future__"}

import atexit
import importlib.util
import io
import json
import os
import re
import select
import signal
import site
import socket
import socketserver
import threading
import time
import traceback
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import parse_qsl

if TYPE_CHECKING:
    import asyncio  # It takes long, so only an async function pays for it.
    import concurrent.futures

MAX_BODY = 64 << 20
EXIT_SECONDS = 2  # For the function's own clean-up.
TEXT = "text/plain; charset=utf-8"
BINARY = "application/octet-stream"
HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")
FRAMING = ("connection", "content-length", "transfer-encoding")
PID = os.getpid()

T = TypeVar("T")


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
    headers: str = f"Content-Type: {TEXT}\r\n"  # Lines for the head, each with its end.
    rest: Generator[str | bytes, None, None] | None = None  # Of a stream, after body.


class BadRequestError(Exception):
    """A request that cannot be read. Its arguments are the status and the reason."""


Function = Callable[[Request], object]


# Loading: the code finds what it would as a script.


def load(path: str, entry_point: str, env: dict[str, str]) -> Function:
    """Import a function from a file or a folder."""
    os.environ.update(env)
    if "TZ" in env:
        time.tzset()
    path = os.path.abspath(path)
    module_name, _, name = entry_point.rpartition(".")
    if os.path.isdir(path):
        module_name = module_name or "main"
        file = os.path.join(path, *module_name.split(".")) + ".py"
        with suppress(OSError):  # The code may be on a volume that is read-only.
            link_package(path)
        folders = [path]
    else:
        module_name, file, folders = "main", path, []
        parent = os.path.dirname(path)
        if os.path.basename(parent) == "userfunc":
            with suppress(OSError):  # For the processes that multiprocessing spawns.
                os.symlink(path, os.path.join(parent, "main.py"))
    folders += [os.path.abspath(p) for p in env.get("PYTHONPATH", "").split(":") if p]
    search_first(folders)
    if os.path.dirname(file) not in sys.path:
        sys.path.append(os.path.dirname(file))
    sys.argv = [file]

    taken = module_name in sys.modules or module_name in sys.builtin_module_names
    if file == path or (taken and os.path.isfile(file)):
        stand_in_for_main("main")
        module = import_file(file)
    else:
        stand_in_for_main(module_name)
        module = importlib.import_module(module_name)
    function: Function = getattr(module, name or "main")
    if not callable(function):
        raise TypeError(f"{name or 'main'} is not a function")
    LOOP.adopt(function)
    return function


def link_package(package: str) -> None:
    """Let relative paths reach a package's files, as well as secrets, configs and userfunc.

    Entering the package would take links to the secrets in it, and a function may serve its folder.
    """
    userfunc = os.path.dirname(package)
    root, name = os.path.split(userfunc)
    if name != "userfunc":
        return
    if os.getcwd() == "/":  # A container's, which is not ours to write to.
        work = os.path.join(userfunc, ".work")
        for name in ("secrets", "configs", "userfunc"):
            os.makedirs(os.path.join(work, name), exist_ok=True)
            if os.path.isdir(os.path.join(root, name)):
                link_entries(os.path.join(root, name), os.path.join(work, name))
        os.chdir(work)
    elif not os.path.samefile(root, "."):
        return
    link_entries(package, ".")


def link_entries(source: str, folder: str) -> None:
    """Give folder a link to each entry of source that it lacks."""
    for name in set(os.listdir(source)) - {".work"}:
        target, link = os.path.join(source, name), os.path.join(folder, name)
        try:
            os.symlink(target, link)
        except FileExistsError:
            if (
                os.path.isdir(target)
                and os.path.isdir(link)
                and not os.path.islink(link)
            ):
                link_entries(target, link)


def search_first(folders: list[str]) -> None:
    """Have imports look in folders, and in a virtualenv there, before all that is installed."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        own = sys.path.pop(0)  # Under -c it is "", the working directory.
        sys.path += [own] if own else []
    sys.path[:0] = folders
    names = {
        entry.partition(".")[0]
        for folder in filter(os.path.isdir, folders)
        for entry in os.listdir(folder)
    }
    for name in (
        names.intersection(sys.modules) - PRELOADED - set(sys.builtin_module_names)
    ):
        spec = PathFinder.find_spec(name, folders)
        if spec and spec.origin:  # A mere folder of that name hides nothing.
            for loaded in [m for m in sys.modules if m.partition(".")[0] == name]:
                del sys.modules[loaded]  # The runtime keeps its own reference.
    if folders and (packages := find_virtualenv(folders[0])):
        before = sys.path[:]
        site.addsitedir(packages)
        at = next(
            (i for i, p in enumerate(before) if i and p.endswith("-packages")),
            len(before),
        )
        sys.path[:] = (
            before[:at] + [p for p in sys.path if p not in before] + before[at:]
        )


def find_virtualenv(folder: str) -> str | None:
    """Return the site-packages of a virtualenv that is folder, or is directly in it."""
    for name in ["", *sorted(os.listdir(folder))] if os.path.isdir(folder) else []:
        if os.path.isfile(os.path.join(folder, name, "pyvenv.cfg")):
            lib = os.path.join(folder, name, "lib")
            versions = sorted(os.listdir(lib)) if os.path.isdir(lib) else []
            ours = f"python{sys.version_info.major}.{sys.version_info.minor}"
            for version in [ours, *versions, "../Lib"]:  # The last is Windows's.
                packages = os.path.normpath(os.path.join(lib, version, "site-packages"))
                if os.path.isdir(packages):
                    return packages
    return None


def stand_in_for_main(module_name: str) -> None:
    """Have __main__ show the function's module, which is where a script's pickles look."""

    def find(name: str) -> object:
        if module_name == "__main__":
            raise AttributeError(name)
        return getattr(sys.modules.get(module_name), name)

    # With that name in its spec, multiprocessing does not run it again in each child.
    module = importlib.util.module_from_spec(ModuleSpec("__main__", None))
    vars(module)["__getattr__"] = find
    sys.modules["__main__"] = module


def import_file(path: str) -> ModuleType:
    """Import a file as "main", whatever its name."""
    spec = ModuleSpec("main", SourceFileLoader("main", path), origin=path)
    spec.has_location = True
    module = sys.modules["main"] = importlib.util.module_from_spec(spec)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, module.__dict__)  # noqa: S102
    return module


def describe(error: BaseException) -> str:
    """Say what went wrong, cause first, since the loader keeps only the start of a message."""
    text = f"{type(error).__name__}: {error}"
    own = describe.__code__.co_filename  # there is no __file__ under python -c
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if file not in (own, importlib.__file__) and not file.startswith("<"):
            return f"{text} ({os.path.basename(file)}, line {line})"
    return text


# Calling: where the function runs, and what it may return.


class MainThread:
    """Runs the function whenever it is free.

    Signal handlers, SQLite connections and thread-local values work only on the thread that
    imported the code, or on the main one.
    """

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.jobs: SimpleQueue[Callable[[], Any] | None] = (
            SimpleQueue()
        )  # None ends serve.
        self.results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(self, job: Callable[[], T]) -> T:
        """Run job on the main thread, or on this one if that is busy."""
        if not self.busy.acquire(blocking=False):
            return job()
        self.jobs.put(job)
        result: T
        result, error = self.results.get()
        self.busy.release()
        if error is not None:
            raise error
        return result

    def serve(self, after_job: Callable[[], None]) -> None:
        """Be the main thread."""
        while True:
            try:
                # The timeout is for a signal that reaches another thread, and does not wake this.
                job = self.jobs.get(timeout=0.5)
            except Empty:
                continue
            except Exception:  # noqa: BLE001
                report_failure()  # Of a signal handler, such as that of an alarm left running.
                continue
            if job is None:
                return
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = job(), None
            except BaseException as error:  # noqa: BLE001
                exit_if_forked(error)
                outcome = None, error
            after_job()
            self.results.put(outcome)


class Loop:
    """The one event loop of an async function. It has a thread, so tasks run between requests."""

    def __init__(self) -> None:
        self.starting = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None

    def adopt(self, function: Function) -> None:
        """Take the loop that the import has used, since its connections work on no other."""
        if "asyncio" not in sys.modules:
            return
        import asyncio
        import inspect

        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(
            function
        ):
            with warnings.catch_warnings(), suppress(RuntimeError):
                warnings.simplefilter("ignore")
                loop = asyncio.get_event_loop()
                if not loop.is_closed() and not loop.is_running():
                    self.start(loop)

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        """Run loop for good."""

        def run() -> None:
            while not loop.is_closed():
                with suppress(
                    SystemExit, KeyboardInterrupt
                ):  # The task that raised it has failed.
                    loop.run_forever()

        self.loop = loop
        threading.Thread(target=run, daemon=True).start()

    def wait(self, awaitable: Awaitable[T]) -> T:
        """Return what awaitable gives."""
        return self.submit(awaitable).result()

    def submit(self, awaitable: Awaitable[T]) -> concurrent.futures.Future[T]:
        """Start a task."""
        import asyncio

        async def task() -> T:
            return await awaitable

        with self.starting:
            if self.loop is None:
                self.start(asyncio.new_event_loop())
        assert self.loop
        return asyncio.run_coroutine_threadsafe(task(), self.loop)

    def iterate(self, stream: AsyncIterator[object]) -> Iterator[object]:
        """Read stream in a single task, which its context variables and timeouts rely on."""
        import asyncio

        parts: SimpleQueue[tuple[object, asyncio.Event] | None] = SimpleQueue()

        async def read() -> None:
            try:
                async for part in stream:
                    parts.put((part, sent := asyncio.Event()))
                    await sent.wait()
            finally:
                if hasattr(stream, "aclose"):
                    await stream.aclose()

        reading = self.submit(read())
        reading.add_done_callback(lambda _: parts.put(None))
        assert self.loop
        try:
            for part, sent in iter(parts.get, None):
                yield part
                self.loop.call_soon_threadsafe(sent.set)
            reading.result()
        finally:
            reading.cancel()


def to_response(result: object) -> Response:
    """Check what a function returned. Of a stream it reads one part, so that can still fail."""
    if isinstance(result, Awaitable):
        result = LOOP.wait(result)
    parts = result if isinstance(result, tuple) else (result, 200)
    if len(parts) not in (2, 3):
        raise TypeError("a tuple must be (body, status) or (body, status, headers)")
    body, status, headers = (*parts, ())[:3]
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise TypeError(f"a status must be a number from 200 to 599, not {status!r}")
    lines = to_lines(headers)
    rest = None
    if isinstance(body, AsyncIterator):
        body = LOOP.iterate(body)
    if isinstance(body, Iterator):
        rest = read_stream(body)
        body = next(rest, "")
    elif not isinstance(body, (str, bytes)):
        raise TypeError(
            f"a body must be str, bytes or an iterator, not {type(body).__name__}"
        )
    if "\ncontent-type:" not in "\n" + lines.lower() and status not in (204, 304):
        lines += f"Content-Type: {TEXT if isinstance(body, str) else BINARY}\r\n"
    return Response(int(status), to_bytes(body), lines, rest)


def to_lines(headers: Any) -> str:
    """Write a function's headers, which are a mapping or pairs. A list is several values."""
    lines = ""
    for name, values in headers.items() if hasattr(headers, "items") else headers:
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a header's name")
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, (str, int)) or not HEADER_VALUE.fullmatch(
                str(value)
            ):
                raise ValueError(
                    f"the header {name} must be a number or one line of Latin-1 text"
                )
            if name.lower() not in FRAMING:
                lines += f"{name}: {value}\r\n"
    return lines


def read_stream(stream: Iterator[object]) -> Generator[str | bytes, None, None]:
    """Check each part of a stream, and close it at the end."""
    try:
        for part in stream:
            if not isinstance(part, (str, bytes)):
                raise TypeError(
                    f"a stream must yield str or bytes, not {type(part).__name__}"
                )
            yield part
    finally:
        if hasattr(stream, "close"):
            stream.close()


def to_bytes(part: str | bytes) -> bytes:
    """Encode text as UTF-8."""
    return part.encode() if isinstance(part, str) else part


def report_failure() -> None:
    """Log the current exception. Module traceback would import names that the function may own."""
    kind, error, trace = sys.exc_info()
    assert kind and error
    exit_if_forked(error)
    sys.__excepthook__(kind, error, trace)


def exit_if_forked(error: BaseException) -> None:
    """End a child that the function forked as error would end a script, lest it answer too."""
    if os.getpid() == PID:
        return
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        exit_now(int(error.code or 0))
    sys.__excepthook__(type(error), error, error.__traceback__)
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    """End the process, without waiting for connections or for the function's own threads."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


class Runtime:
    """The one function of this process."""

    def __init__(self) -> None:
        # Never released: even a load that failed may have run some of its code.
        self.claimed = threading.Lock()
        self.function: Function | None = None

    def call(self, request: Request) -> Response:
        """Pass a request to the function."""
        assert self.function is not None
        try:
            return to_response(self.function(request))
        except BaseException:  # noqa: BLE001
            # Even sys.exit() fails only its own request.
            report_failure()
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
            self.function = MAIN.run(lambda: load(path, entry_point, env))
        except BaseException as error:  # noqa: BLE001
            # It is not logged: it may quote a secret, which only the loader can take out.
            return Response(500, describe(error).encode(errors="replace"))
        return Response(200, b"")


# Serving: HTTP, and stopping.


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

    def close(self) -> None:
        """Wait until no request is running, and let none start afterwards."""
        self.changed.acquire()
        self.changed.wait_for(lambda: self.running == 0)


class Signals:
    """SIGTERM and SIGINT. They stop the runtime, and reach the function's own handlers after that."""

    def __init__(self) -> None:
        self.signalled, self.signaller = socket.socketpair()
        # A handler needs the main thread, which the function may keep for long. This does not.
        self.signaller.setblocking(False)
        signal.set_wakeup_fd(self.signaller.fileno(), warn_on_full_buffer=False)
        self.received = 0
        self.handlers: dict[int, Any] = {
            signal.SIGTERM: signal.SIG_DFL,
            signal.SIGINT: signal.default_int_handler,
        }
        self.masks = threading.local()
        self.stop = self.receive  # One object, to be known again.
        # The first process of a container ignores signals that it does not handle.
        self.take_over()
        # A child is often terminated at once, so it must get no signal until it has its handlers.
        os.register_at_fork(
            before=self.block,
            after_in_parent=self.unblock,
            after_in_child=self.give_back,
        )

    def receive(self, number: int, _: object) -> None:
        """Wake the thread that listens, in case the function has set another wakeup fd."""
        if os.getpid() == PID and not self.received:
            self.signaller.send(bytes([number]))

    def read(self) -> None:
        """Take the numbers of the signals that have come."""
        for number in self.handlers.keys() & self.signalled.recv(256):
            self.received, TRAFFIC.stopping = number, True

    def take_over(self) -> None:
        """Put aside any handler that the function has set."""
        for number in self.handlers:
            if (handler := signal.signal(number, self.stop)) is not self.stop:
                self.handlers[number] = handler

    def block(self) -> None:
        """Hold the signals back from this thread."""
        self.masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, self.handlers)

    def unblock(self) -> None:
        """Undo block."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self.masks.before)

    def give_back(self) -> None:
        """Give a forked child the handlers that it would have under a script."""
        for number, handler in self.handlers.items():
            if signal.getsignal(number) is self.stop:
                signal.signal(number, handler)
        if (wakeup := signal.set_wakeup_fd(-1)) != self.signaller.fileno():
            signal.set_wakeup_fd(wakeup)
        self.unblock()

    def pass_on(self) -> None:
        """Call the function's handler for the signal that came, if it has one."""
        if callable(handler := self.handlers[self.received]):
            with suppress(SystemExit, KeyboardInterrupt):
                handler(self.received, None)


MAIN = MainThread()
LOOP = Loop()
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
            self.wfile.write(
                self.reply(Response(error.args[0], f"{error.args[1]}\n".encode()))
            )
            return
        path, _, query = self.path.partition("?")
        if (self.command, path) == ("POST", "/v2/specialize"):
            response = RUNTIME.specialize(body)
            # Without the header, the loader takes it that "env" was ignored.
            end = self.reply(
                response._replace(headers=response.headers + "Poolmgr-Env: 1\r\n")
            )
        elif RUNTIME.function is None:
            end = self.reply(Response(503, b"no function is loaded\n"))
        else:
            parameters = dict(parse_qsl(query, keep_blank_values=True))
            request = Request(self.command, path, parameters, self.headers, body)
            end = MAIN.run(lambda: self.reply(RUNTIME.call(request)))
        # Only now, so that a client's next request finds the main thread free.
        self.wfile.write(end)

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

    def reply(self, response: Response) -> bytes:
        """Return what is left to send of a response, which is all of it unless it is a stream."""
        status, body, headers, rest = response
        head = f"HTTP/1.1 {status} {self.responses.get(status, ('',))[0]}\r\n{headers}"
        has_body = status not in (204, 304)
        chunked = self.request_version == "HTTP/1.1"
        if has_body and rest is None:
            head += f"Content-Length: {len(body)}\r\n"
        elif has_body and chunked:
            head += "Transfer-Encoding: chunked\r\n"
        if self.close_connection or TRAFFIC.stopping or (rest and not chunked):
            self.close_connection = True
            head += "Connection: close\r\n"
        start = head.encode("latin-1") + b"\r\n"
        has_body = has_body and self.command != "HEAD"
        if rest is None:
            return start + body if has_body else start

        def frame(part: bytes) -> bytes:
            return b"%x\r\n%b\r\n" % (len(part), part) if part and chunked else part

        # After a failure the connection closes with no last chunk, which tells the client.
        with closing(rest):
            if not has_body:
                return start
            self.wfile.write(start + frame(body))
            for part in rest:
                self.wfile.write(frame(to_bytes(part)))
        return b"0\r\n\r\n" if chunked else b""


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

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve a connection, and log a failure unless the client just hung up."""
        try:
            request.settimeout(None)  # The function may have set a default.
            super().finish_request(request, client_address)
        except (BrokenPipeError, ConnectionResetError):
            pass
        except BaseException:  # noqa: BLE001
            report_failure()

    def serve_until(self, signals: Signals) -> None:
        """Accept connections, then let the requests finish, and then free the main thread."""
        while not TRAFFIC.stopping:
            ready = select.select([self.socket, signals.signalled], [], [])[0]
            if signals.signalled in ready:
                signals.read()
            else:
                self.handle_request()
        self.server_close()
        TRAFFIC.close()
        MAIN.jobs.put(None)


def main() -> None:
    """Serve until told to stop."""
    signals = Signals()
    # So that what a function prints is neither late nor lost at the exit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # Code is imported once, so a cache only slows that down.
    sys.dont_write_bytecode = True
    # The first compile() is slow, and now nobody is waiting.
    compile("def warm(): pass", "", "exec")
    port = int(os.environ.get("RUNTIME_PORT", "8888"))
    server = Server(os.environ.get("RUNTIME_HOST", ""), port)
    os.register_at_fork(after_in_child=server.socket.close)
    print(f"listening on port {server.server_address[1]}")
    threading.Thread(target=server.serve_until, args=[signals], daemon=True).start()
    MAIN.serve(after_job=signals.take_over)

    threading.Timer(EXIT_SECONDS, os._exit, [0]).start()
    signals.pass_on()
    atexit._run_exitfuncs()
    exit_now(0)


if __name__ == "__main__":
    main()
