"""A domain's login, and the reading of .creds files.

No message here repeats a value, since any may be a misplaced secret.
"""

import os
import re
from contextlib import suppress
from typing import Any

import nkeys  # type: ignore[import-untyped]
from nats.aio.client import RawCredentials

_MAX_FILE_BYTES = 1024**2
_JWT = re.compile(rb"BEGIN NATS USER JWT-+\s+(\w[\w.=-]*)")
_SEED = re.compile(rb"BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s")


class Credentials:
    """One login to a NATS server, for `NatsTransport(credentials=...)`.

    Give `user` with `password`, or `token`, or `file`. No repr, log or error shows a secret.

        Credentials(user="alpha", password=os.environ["ALPHA_PASSWORD"])

    Args:
        user: The name of a user in the server's configuration.
        password: That user's password.
        token: The server's authorization token.
        file: The path of a .creds file, which holds a user's JWT and NKEY seed. It is read at
            each connection, so it may be replaced while a domain runs.

    Raises:
        TypeError: A value is not a string, or `file` is not a path.
        ValueError: There is no login or more than one, a value is empty, or the file cannot be
            read or is not a .creds file.
    """

    __slots__ = ("_file", "_password", "_token", "_user")

    def __init__(
        self,
        *,
        user: str | None = None,
        password: str | None = None,
        token: str | None = None,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, value in (("user", user), ("password", password), ("token", token)):
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{name} must be a str, not {type(value).__name__}")
            if value == "":
                raise ValueError(f"{name} is empty: give it a value, or leave it out")
        if file is not None and not isinstance(file, str | os.PathLike):
            raise TypeError(f"file must be the path of a .creds file, not {type(file).__name__}")
        if (user is None) != (password is None):
            raise ValueError("user and password go together: give both")
        if sum(way is not None for way in (user, token, file)) != 1:
            raise ValueError("Credentials takes one of: user with password, token, or file")
        self._user, self._password, self._token = user, password, token
        self._file = None if file is None else _locate(os.fspath(file))
        self.connect_options()

    def __repr__(self) -> str:
        if self._file is not None:
            return f"Credentials(file={self._file!r})"
        if self._token is not None:
            return "Credentials(token=<hidden>)"
        return f"Credentials(user={self._user!r}, password=<hidden>)"

    def connect_options(self) -> dict[str, Any]:
        """The keyword arguments that log in with `nats.connect`. They hold the secrets."""
        if self._file is not None:
            return {"user_credentials": _read(self._file)}
        return {"user": self._user, "password": self._password, "token": self._token}


def _locate(file: str) -> str:
    if "\n" in file or "-----BEGIN" in file:
        raise ValueError("file takes the path of a .creds file, not its contents")
    return os.path.abspath(os.path.expanduser(file))


def _read(path: str) -> RawCredentials:
    """nats-py's own reader spins for ever on a file with no JWT, and misreads CRLF."""
    try:
        with open(path, "rb") as file:
            text = file.read(_MAX_FILE_BYTES) + b"\n"
    except OSError as error:
        raise ValueError(f"cannot read the credentials file {path}: {error.strerror}") from None
    if (jwt := _JWT.search(text)) and (seed := _SEED.search(text)):
        with suppress(nkeys.NkeysError):
            nkeys.from_seed(bytearray(seed[1]))
            return RawCredentials(
                f"BEGIN NATS USER JWT\n{jwt[1].decode()}\n"
                f"BEGIN USER NKEY SEED\n{seed[1].decode()}\n"
            )
    raise ValueError(
        f"{path} is not a .creds file: it must hold a user JWT and a user NKEY seed, "
        "as `nsc generate creds` writes them"
    )
