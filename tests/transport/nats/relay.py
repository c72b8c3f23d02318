"""A loopback relay in front of a test's server, which can hold up a lane or cut its users off."""

import asyncio
from contextlib import suppress


class Relay:
    def __init__(self, server, tls=None):
        """With a server's `tls` context, it wants the handshake before the greeting."""
        self._tls = tls
        self._port = server.port
        self._sockets = []
        self._tasks = set()
        self.is_up = True
        self.work_flows = asyncio.Event()
        self.work_flows.set()
        self.requests_flow, self.answers_flow = asyncio.Event(), asyncio.Event()
        self.resume()
        self.bytes_sent = 0

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exception):
        self._listener.close()
        self.cut()
        self.work_flows.set()
        self.resume()
        await asyncio.gather(*self._tasks)

    def stall(self):
        """Pass nothing and close nothing, as a network that has lost its route."""
        self.requests_flow.clear()
        self.answers_flow.clear()

    def resume(self):
        self.requests_flow.set()
        self.answers_flow.set()

    def cut(self, lane=None):
        """Drop one lane's connections; or all of them, and take no more until `is_up` again."""
        self.is_up = lane is not None
        for lanes, writer in self._sockets:
            if lane is None or lane in lanes:
                writer.transport.abort()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        try:
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:  # the server is down
            writer.transport.abort()
            return
        lanes = set()
        self._sockets += [(lanes, writer), (lanes, server_writer)]
        await asyncio.gather(
            self._pump(reader, server_writer, lanes, outward=True),
            self._pump(server_reader, writer, lanes, outward=False),
        )

    async def _pump(self, reader, writer, lanes, *, outward):
        with suppress(OSError):
            while self.is_up and (data := await reader.read(2**16)):
                await (self.requests_flow if outward else self.answers_flow).wait()
                if "work" in lanes:
                    await self.work_flows.wait()
                if data.startswith(b"CONNECT "):
                    lanes.add("work" if b' work"' in data else "control")
                if writer.is_closing():
                    break
                self.bytes_sent += len(data) if outward else 0
                writer.write(data)
                await writer.drain()
        writer.transport.abort()
