"""Real NATS servers on free loopback ports, for benchmarks and tests."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

PROGRAM = shutil.which("nats-server") or shutil.which(
    "nats-server", path=os.pathsep.join(["/usr/sbin", "/usr/local/sbin"])
)
MISSING = "needs nats-server: `apt install nats-server` or `brew install nats-server`"

_ANY_PORT = -1
_START_SECONDS = 30


class NatsServer:
    """`with NatsServer(config) as server:`. After `stop`, `start` takes the same port again."""

    def __init__(self, config: str = "", *, routes: list["NatsServer"] | None = None) -> None:
        """With `routes`, even an empty list, it is a node of a cluster."""
        self.config = config
        self.port = self._cluster_port = _ANY_PORT
        self._routes = routes
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"nats://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._held_ports = stack.enter_context(ExitStack())
            stack.callback(self._kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        if PROGRAM is None:
            raise FileNotFoundError(MISSING)
        self._write_config()
        command = [PROGRAM, "-c", str(self._folder / "conf"), "--ports_file_dir", str(self._folder)]
        command += ["-a", "127.0.0.1", "-p", str(self.port)]
        self._held_ports.close()
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        self._wait_for(self._read_ports)

    def stop(self) -> None:
        """Kill it, as a crash would. Its ports refuse connections, and nobody else gets them."""
        if self._kill() and sys.platform == "linux":  # elsewhere a held port drops connections
            for port in {self.port, self._cluster_port} - {_ANY_PORT}:
                holder = self._held_ports.enter_context(socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(("127.0.0.1", port))

    def restart(self) -> None:
        self.stop()
        self.start()

    def reload(self, config: str) -> None:
        self.config, reloads = config, self.log.count("Reloaded server configuration")
        self._write_config()
        self.signal(signal.SIGHUP)
        self._wait_for(lambda: self.log.count("Reloaded server configuration") > reloads)

    def signal(self, number: int) -> None:
        assert self._process is not None, "the server is not running"
        self._process.send_signal(number)

    def wait_for_cluster(self, size: int) -> None:
        def known_nodes() -> int:
            with socket.create_connection(("127.0.0.1", self.port)) as s, s.makefile("rb") as lines:
                return len(json.loads(lines.readline()[len("INFO ") :]).get("connect_urls", ()))

        self._wait_for(lambda: known_nodes() >= size)

    def _kill(self) -> bool:
        if (process := self._process) is None:
            return False
        self._process = None
        process.kill()
        process.wait()
        for ports in self._folder.glob("*.ports"):
            ports.unlink()
        return True

    def _write_config(self) -> None:
        cluster = ""
        if self._routes is not None:
            routes = [f"nats://127.0.0.1:{node._cluster_port}" for node in self._routes]
            listen = f'host: "127.0.0.1", port: {self._cluster_port}'
            cluster = f"cluster {{ name: local, {listen}, routes: {json.dumps(routes)} }}"
        (self._folder / "conf").write_text(f"{self.config}\n{cluster}\n")

    def _read_ports(self) -> bool:
        """The server writes this file once it listens."""
        try:
            listeners = json.loads(next(self._folder.glob("*.ports")).read_text())
        except (StopIteration, json.JSONDecodeError):
            return False
        self.port = int(listeners["nats"][0].rpartition(":")[2])
        if self._routes is not None:
            self._cluster_port = int(listeners["cluster"][0].rpartition(":")[2])
        return True

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            assert self._process is not None
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"nats-server is not ready:\n{self.log}")
            time.sleep(0.005)


class NatsCluster:
    """`with NatsCluster() as cluster:`, with `nodes` that all know each other, and their `urls`."""

    def __init__(self, size: int = 3, config: str = "") -> None:
        self._size, self._config = size, config
        self.nodes: list[NatsServer] = []

    @property
    def urls(self) -> list[str]:
        return [node.url for node in self.nodes]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for _ in range(self._size):
                node = NatsServer(self._config, routes=self.nodes[:1])
                self.nodes.append(stack.enter_context(node))
                for each in self.nodes if len(self.nodes) > 1 else ():
                    each.wait_for_cluster(len(self.nodes))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
