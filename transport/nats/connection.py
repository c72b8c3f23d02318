"""One connection to a server, from login to loss. It owns the socket and its output queue.

This is the only file that uses private names of nats-py. A connection that has ended stays ended.
nats-py's own reconnection is not used: it stops for good at any error that the server reports,
and it replays what was published meanwhile, which the sessions above do better.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from nats import errors
from nats.aio.client import Client
from nats.protocol.command import pub_cmd

MAX_OUTBOX_BYTES = 64 * 1024**2

_PACKET_COST = 256
_STRETCH_BYTES = 2048
_FLUSH_SECONDS = 0.5

Deliver = Callable[[bytes, bytes, bytes | None], None]
"""Takes a message's subject, payload and headers."""


class _Client(Client):
    def __init__(self, deliver: Deliver, on_end: Callable[[], None]) -> None:
        super().__init__()
        self._deliver = deliver
        self._on_end = on_end
        self._read_at_a_stretch = 0

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        # nats-py would decode the reply subject and the headers, which a sender chooses, and stop
        # reading if that failed. It would also queue the message, and drop it if the queue is full.
        self._deliver(subject, data, headers)
        self._read_at_a_stretch += len(data) + _PACKET_COST
        if self._read_at_a_stretch > _STRETCH_BYTES:  # or a flood keeps the other lane waiting
            self._read_at_a_stretch = 0
            await asyncio.sleep(0)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's or a user's own limit comes in a later INFO, from which nats-py takes none.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    def write_if_idle(self, subject: str, payload: bytes, reply: str) -> bool:
        """Saves two passes of the loop, each of which is long in a busy process."""
        socket = self._transport._io_writer.transport  # type: ignore[union-attr]
        if self._pending or socket.is_closing() or socket.get_write_buffer_size():
            return False
        socket.write(pub_cmd(subject, reply, payload))
        return True

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py would first write what is pending, which never ends if the server is frozen.
        self._on_end()
        self._pending.clear()
        self._pending_data_size = 0
        self.abort()
        await super()._close(status, do_cbs)

    def abort(self) -> None:
        """The reading task then meets the end of its input, and closes the rest."""
        if (writer := getattr(self._transport, "_bare_io_writer", None)) is not None:
            writer.transport.abort()

    def may_want_tls_first(self) -> bool:
        uses_tls_later = "tls" in self.options and not self.options["tls_handshake_first"]
        return uses_tls_later and not self._server_info

    def tasks(self) -> list[asyncio.Task[Any]]:
        tasks = (self._reading_task, self._flusher_task, self._ping_interval_task)
        return [task for task in tasks if task is not None]


class Connection:
    def __init__(self, deliver: Deliver, on_forbidden: Callable[[str], None]) -> None:
        """`on_forbidden` is given each subject, in lower case, that may not be published to."""
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.round_trip = 0.0
        self._client = _Client(deliver, self.end)
        self._on_forbidden = on_forbidden
        self._error: BaseException | None = None
        self._outbox: deque[tuple[str, bytes, str]] = deque()
        self._outbox_bytes = 0
        self._has_output = asyncio.Event()
        self._writing = anyio.CancelScope()

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def problem(self) -> str:
        """Why it ended, in words that hold no secret."""
        error = self._error or self._client.last_error
        # This test comes first, since `UnexpectedEOF` is a subclass of `StaleConnectionError`.
        # A server that closes before it has read all that we sent causes a reset, not an EOF.
        closed = (errors.UnexpectedEOF, ConnectionResetError, BrokenPipeError)
        if error is None or isinstance(error, closed):
            return "it closed the connection"
        if isinstance(error, errors.StaleConnectionError):
            return "it does not answer pings"
        if isinstance(error, TimeoutError) and self._client.may_want_tls_first():
            return "it did not answer in time (a server that wants TLS first needs `tls_first`)"
        if isinstance(error, TimeoutError):
            return "it did not answer in time"
        if isinstance(error, errors.SecureConnWantedError):
            return "it does not offer TLS"
        if isinstance(error, ConnectionRefusedError):
            return "connection refused"
        text = " ".join(str(error).removeprefix("nats: ").strip("'").split())[:300]
        if "authorization violation" in text.lower() or "authorization failed" in text:
            return "it refused the login: check the credentials"
        return text or type(error).__name__

    async def open(self, url: str, subjects: list[str], timeout: float, **options: Any) -> bool:
        """Log in and subscribe. If that fails, the connection is closed and `problem` says why."""
        client = self._client
        try:
            async with asyncio.timeout(timeout):
                await client.connect(
                    url,
                    error_cb=self._on_error,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    no_echo=True,
                    skip_subject_validation=True,
                    connect_timeout=2 * timeout,  # type: ignore[arg-type]
                    **options,
                )
                client.tasks()[0].add_done_callback(lambda _: self.end())
                for subject in subjects:
                    await client.subscribe(subject)
                # A ping overtakes what is pending, so only the second proves the subscription.
                self.round_trip = min([await self._ping() for _ in range(3)])
        except BaseException as error:
            self._error = self._error or error
            await self.close()
            if not isinstance(error, Exception):
                raise
            return False
        return True

    def publish(self, subject: str, payload: bytes, reply: str = "") -> None:
        """What does not fit is dropped, as a network would drop it."""
        if self.ended.done() or len(payload) > self._client.max_payload:
            return
        if not self._outbox and self._client.write_if_idle(subject, payload, reply):
            return
        if self._outbox_bytes < MAX_OUTBOX_BYTES:
            self._outbox.append((subject, payload, reply))
            self._outbox_bytes += len(payload) + _PACKET_COST
            self._has_output.set()

    async def finish(self) -> None:
        """Wait a moment for the server to have all that was published."""
        with suppress(Exception):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self._ping()
                while self._outbox or self._client.pending_data_size:
                    await self._ping()
                await self._ping()

    def end(self) -> None:
        """Its tasks then finish by themselves, so nothing is left if `close` is cancelled."""
        if not self.ended.done():
            self.ended.set_result(None)
            self._writing.cancel()
            self._client.abort()

    async def close(self) -> None:
        tasks = self._client.tasks()
        with anyio.CancelScope(shield=True):
            await self._client.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def keep_writing(self) -> None:
        """Publish what could not be written at once, until the connection ends."""
        with self._writing:
            await self._write()

    async def _ping(self) -> float:
        """nats-py leaves a ping waiting when its connection ends."""
        if self.ended.done():
            raise ConnectionError("it closed the connection")
        ping: asyncio.Future[Any] = self._loop.create_task(self._client.rtt())
        try:
            await asyncio.wait([ping, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ping.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(ping, return_exceptions=True)
        if self.ended.done():
            raise ConnectionError("it closed the connection")
        return float(ping.result())

    async def _write(self) -> None:
        outbox, publish, ended = self._outbox, self._client.publish, self.ended
        # `publish` can swallow a cancellation, so this does not count on one.
        while not ended.done():
            if not outbox:
                self._has_output.clear()
                await self._has_output.wait()
                continue
            subject, payload, reply = outbox.popleft()
            self._outbox_bytes -= len(payload) + _PACKET_COST
            try:
                await publish(subject, payload, reply)
            except errors.MaxPayloadError:  # the limit fell while it waited, so it counts as lost
                continue
            except Exception as error:
                self._error = self._error or error
                self.end()

    async def _on_error(self, error: Exception) -> None:
        text = str(error)
        if "permissions violation for publish" in text:
            self._on_forbidden(text.partition('"')[2].partition('"')[0])
            return
        self._error = self._error or error
        if "permissions violation" in text:  # the subscription, without which this is deaf
            self.end()
