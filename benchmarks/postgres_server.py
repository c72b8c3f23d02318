"""A real PostgreSQL server on a free loopback port, for benchmarks and tests."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

_DEBIAN = os.pathsep.join(sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
PROGRAM = shutil.which("postgres") or shutil.which("postgres", path=_DEBIAN)
MISSING = "needs PostgreSQL: `apt install postgresql` or `brew install postgresql`"
PASSWORD = "hunter2"

_START_SECONDS = 60


class PostgresServer:
    """`with PostgresServer() as server:`. After `stop`, `start` takes the same port again."""

    def __init__(self, *, fsync: bool = True) -> None:
        """Without `fsync`, commits outlive a crash of the server but not of the machine."""
        self._fsync = fsync
        self._process: subprocess.Popen[bytes] | None = None
        self._databases = {"postgres"}
        # The server refuses to run as root.
        self._as_user: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}

    def url(self, database: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://unknot:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def empty_database(self, name: str = "postgres") -> str:
        """Make the database, or drop the store that it holds, which is quicker. Returns `name`."""
        if name in self._databases:
            self._run("psql", self.url(name), "-qc", "DROP SCHEMA IF EXISTS unknot CASCADE")
        else:
            self._run("psql", self.url(), "-qc", f"CREATE DATABASE {name}")
            self._databases.add(name)
        return name

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            (self._folder / "password").write_text(PASSWORD)
            if self._as_user:
                for path in (self._folder, self._folder / "password"):
                    shutil.chown(path, **self._as_user)
            login = ["-U", "unknot", "-A", "md5", "--pwfile", "password"]
            self._run("initdb", "-D", "data", "-E", "UTF8", "--locale", "C", "--no-sync", *login)
            # A socket that is bound but does not listen keeps the port ours across restarts.
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self.port: int = holder.getsockname()[1]
            if os.uname().sysname != "Linux":
                holder.close()
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        command = [_beside("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
        command += ["-k", "", "-c", f"fsync={self._fsync}"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self._folder, **self._as_user
            )
        deadline = time.monotonic() + _START_SECONDS
        ready = [_beside("pg_isready"), "-q", "-d", self.url()]
        while subprocess.run(ready).returncode != 0:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"postgres is not ready:\n{(self._folder / 'log').read_text()}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Stop it with no checkpoint and no goodbye, as a crash would."""
        if (process := self._process) is not None:
            self._process = None
            process.send_signal(signal.SIGQUIT)
            process.wait()

    def _run(self, program: str, *arguments: str) -> None:
        command = [_beside(program), *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._as_user
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")


def _beside(program: str) -> str:
    if PROGRAM is None:
        raise FileNotFoundError(MISSING)
    return str(Path(PROGRAM).resolve().with_name(program))
