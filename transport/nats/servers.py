"""Server URLs, with their logins split off so that what remains is safe to print."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from unknot.transport.nats.credentials import Credentials

_DEFAULT_PORT = 4222
_PLACE = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")
_FORM = "write nats://host:4222, tls://host:4222 or nats://user:password@host:4222"


class Server(NamedTuple):
    url: str
    login: Credentials | None


def parse_servers(url: str | Sequence[str]) -> list[Server]:
    urls = [url] if isinstance(url, str) else url
    if not isinstance(urls, list | tuple) or not all(isinstance(each, str) for each in urls):
        raise TypeError(f"url must be a str, or a list of them for a cluster: {_FORM}")
    if not urls:
        raise ValueError(f"the list of NATS URLs is empty: {_FORM}")
    return [_parse(each.strip()) for each in urls]


def _parse(url: str) -> Server:
    """Not `urlsplit`, which takes part of a password with a '/' or '#' in it for the host."""
    if url.count("://") > 1 or "," in url.rpartition("@")[2]:
        raise ValueError("the NATS URL holds several URLs: give a cluster as a list, one URL each")
    scheme, _, rest = url.rpartition("://")
    scheme = scheme.lower() or "nats"
    if scheme not in ("nats", "tls"):
        raise ValueError(f"the NATS URL must begin with nats:// or tls://: {_FORM}")
    login, _, place = rest.rpartition("@")
    if not (found := _PLACE.fullmatch(place)):
        raise ValueError(f"the NATS URL has no valid host and port: {_FORM}")
    port = int(found["port"] or _DEFAULT_PORT)
    if not 0 < port < 2**16:
        raise ValueError("the port in the NATS URL must be from 1 to 65535")
    return Server(f"{scheme}://{found['host']}:{port}", _login(login) if login else None)


def _login(text: str) -> Credentials:
    user, colon, password = text.partition(":")
    if not colon:
        return Credentials(token=unquote(text))
    if not (user and password):
        raise ValueError(f"the NATS URL has an empty user or password: {_FORM}")
    return Credentials(user=unquote(user), password=unquote(password))
