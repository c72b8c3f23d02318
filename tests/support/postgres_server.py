"""A real PostgreSQL server, or PgBouncer, on a free loopback port, for benchmarks and tests."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

_DEBIAN = os.pathsep.join(sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
PROGRAM = shutil.which("postgres") or shutil.which("postgres", path=_DEBIAN)
MISSING = "needs PostgreSQL: `apt install postgresql` or `brew install postgresql`"
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
PASSWORD = "hunter2"

_START_SECONDS = 60
_PGBOUNCER_INI = """[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = md5
auth_file = users
pool_mode = transaction
server_round_robin = 1
server_login_retry = 0
"""


class PostgresServer:
    """`with PostgresServer() as server:`. After `stop`, `start` takes the same port again."""

    def __init__(self, *, fsync: bool = True, replica_of: "PostgresServer | None" = None) -> None:
        """Without `fsync`, commits outlive a crash of the server but not of the machine."""
        self._fsync = fsync
        self._primary = replica_of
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
            if self._primary is None:
                self._run("initdb", "-D", "data", "-E", "UTF8", "--locale", "C", "-N", *login)
            else:
                source = self._primary.url()
                self._run("pg_basebackup", "-d", source, "-D", "data", "-R", "-c", "fast", "-N")
            self.port = stack.enter_context(_free_port())
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self, *settings: str) -> None:
        command = [_beside("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
        command += ["-k", "", "-c", f"fsync={self._fsync}", *(f"--{each}" for each in settings)]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self._folder, **self._as_user
            )
        self._wait_for(self._process, self.port)

    def file(self, name: str, text: str) -> Path:
        """Write a file that only the server's user can read. Its data is in `data/`."""
        (path := self._folder / name).write_text(text)
        path.chmod(0o600)
        if self._as_user:
            shutil.chown(path, **self._as_user)
        return path

    @contextmanager
    def pgbouncer(self) -> Iterator[int]:
        """The port of a PgBouncer in transaction mode, which changes sessions whenever it can."""
        self.file("users", f'"unknot" "{PASSWORD}"\n')
        with _free_port() as port, (self._folder / "log").open("ab") as log:
            self.file("pgbouncer.ini", _PGBOUNCER_INI.format(server=self.port, port=port))
            command = [PGBOUNCER or "pgbouncer", "pgbouncer.ini"]
            with subprocess.Popen(
                command, stderr=log, cwd=self._folder, **self._as_user
            ) as process:
                try:
                    self._wait_for(process, port)
                    yield port
                finally:
                    process.kill()

    def _wait_for(self, process: subprocess.Popen[bytes], port: int) -> None:
        deadline = time.monotonic() + _START_SECONDS
        ready = [_beside("pg_isready"), "-q", "-d", self.url(port=port)]
        while subprocess.run(ready).returncode != 0:
            if process.poll() is not None or time.monotonic() > deadline:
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


@contextmanager
def _free_port() -> Iterator[int]:
    """A socket that is bound but does not listen keeps the port ours across restarts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if os.uname().sysname != "Linux":
            holder.close()
        yield port


def _beside(program: str) -> str:
    if PROGRAM is None:
        raise FileNotFoundError(MISSING)
    return str(Path(PROGRAM).resolve().with_name(program))
