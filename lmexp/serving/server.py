"""Listening. The web server gets a thread of its own, which leaves the main one to the models and to Ctrl-C."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lmexp.checks import UserError
from lmexp.serving.app import build_app
from lmexp.serving.scheduler import Scheduler

SHUTDOWN_SECONDS = 2
STALL_SECONDS = 60  # for which a client may read nothing of its answer


class _Connection(H11Protocol):
    """uvicorn would wait for ever for a client that has stopped reading. Hanging up ends its request too."""

    _hang_up: asyncio.TimerHandle

    def pause_writing(self) -> None:
        super().pause_writing()
        self._hang_up = self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._hang_up.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(SHUTDOWN_SECONDS / 4, self.transport.abort)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (")[0]
        raise UserError(
            f"Cannot listen on {host}, port {port}: {reason}. Change task.port or task.host."
        ) from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def web_server(scheduler: Scheduler, listener: socket.socket, key: str | None) -> Iterator[None]:
    """Requests are taken while this is open, and answered while `scheduler.run()` runs."""
    config = uvicorn.Config(
        build_app(scheduler, key), log_config=None, log_level="error", lifespan="off", ws="none",
        http=_Connection, timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )  # fmt: skip
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        scheduler.end_open_requests()
        server.should_exit = True
        thread.join()
