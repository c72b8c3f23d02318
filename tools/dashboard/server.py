"""Serves the page with uvicorn, on a thread and a loop of its own."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

LOOPBACK = "127.0.0.1"
MAX_CLIENTS = 32
_SECONDS_TO_ASK = 10.0
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the rest is in the page
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Protocol(H11Protocol):
    """Uvicorn's HTTP with a bound on connections, and no access log.

    Uvicorn's own switch for that log would turn off the app's too.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.access_log = False
        # Uvicorn's limit is on requests. A connection that sends none would keep its descriptor.
        if len(self.connections) > 2 * MAX_CLIENTS:
            transport.abort()
        else:
            self.timeout_keep_alive_task = self.loop.call_later(_SECONDS_TO_ASK, transport.abort)


class Server:
    """The page's HTTP server. It takes its port when it is made, so one in use raises there."""

    def __init__(
        self,
        page: Callable[[], bytes],
        routes: Iterable[Route] = (),
        *,
        host: str = LOOPBACK,
        port: int = 0,
        allowed_hosts: Iterable[str] = (),
    ) -> None:
        self._page = page
        name = f"[{host}]" if ":" in host else host
        hosts = [name, "localhost", LOOPBACK, "[::1]", *allowed_hosts]
        check = Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)
        config = uvicorn.Config(
            Starlette(routes=[Route("/", self._send_page), *routes], middleware=[check]),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            headers=list(_HEADERS.items()),
            limit_concurrency=MAX_CLIENTS + 1,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listen(host, port)
        self.url = f"http://{name}:{self._socket.getsockname()[1]}/"
        # Off the main thread, uvicorn leaves signals alone.
        self._thread = threading.Thread(target=self._run, name="unknot dashboard", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Blocks until the port is free."""
        self._server.should_exit = self._server.force_exit = True
        if self._thread.ident is not None:
            self._thread.join()
        self._socket.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._server.serve([self._socket]))

    async def _send_page(self, request: Request) -> Response:
        return Response(self._page(), media_type="text/html")


def _listen(host: str, port: int) -> socket.socket:
    if not isinstance(port, int) or not 0 <= port <= 65535:
        raise ValueError(f"the dashboard's port must be from 0 to 65535, not {port!r}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = "it is in use. Choose another port, or 0 for any that is free"
        else:
            cause = error.strerror or str(error)
        message = f"the dashboard cannot listen on port {port} of {host}: {cause}"
        raise OSError(error.errno, message) from None
