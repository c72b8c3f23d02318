"""The HTTP probes of `unknot serve --health`. It owns the phase that they report.

They are answered on the app's own loop, so a process whose loop is stuck fails them all.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

from unknot.cli.output import BadInput

Phase = Literal["starting", "standby", "serving", "cut off", "stopping"]

_PASSES: dict[bytes, tuple[Phase, ...]] = {
    b"/live": ("starting", "standby", "serving", "cut off", "stopping"),
    b"/ready": ("standby", "serving"),
    b"/serving": ("serving",),
}
_REQUEST_SECONDS = 5.0
_MAX_REQUEST_BYTES = 8192


class Health:
    """A small HTTP server that answers `/live`, `/ready` and `/serving`."""

    def __init__(self, address: str | None, is_cut_off: Callable[[], bool]) -> None:
        self.phase: Phase = "starting"
        self._address, self._is_cut_off = address, is_cut_off
        host, _, port = (address or "0").rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 2**16):
            raise BadInput(f"--health takes PORT or HOST:PORT, such as 8081, not {address!r}")
        self._host, self._port = host.strip("[]") or "127.0.0.1", int(port)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str | None]:
        """Listen until the block ends, and yield the probes' URL, or None if they are off."""
        if self._address is None:
            yield None
            return
        try:
            server = await asyncio.start_server(
                self._answer, self._host, self._port, limit=_MAX_REQUEST_BYTES
            )
        except OSError as error:
            raise BadInput(f"--health cannot listen at {self._address}: {error}") from None
        try:
            host = f"[{self._host}]" if ":" in self._host else self._host
            yield f"http://{host}:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                writer.write(self._response(method, target.partition(b"?")[0]).encode())
        finally:
            writer.close()

    def _response(self, method: bytes, path: bytes) -> str:
        if path not in _PASSES:
            status, body = "404 Not Found", "try /live, /ready or /serving\n"
        else:
            phase = "cut off" if self.phase == "serving" and self._is_cut_off() else self.phase
            status = "200 OK" if phase in _PASSES[path] else "503 Service Unavailable"
            body = f"{phase}\n"
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
        return f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{'' if method == b'HEAD' else body}"
