"""What a user writes as a Postgres URL, and the URLs that asyncpg is given for it."""

import os
import re
import ssl
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from unknot.core.errors import StoreError

MALFORMED = (
    "the store's URL is malformed: write postgresql://user:password@host:5432/database, and "
    "percent-encode any of @ / ? # [ ] % inside a part, as in %40 for @"
)
_HOST = r"(\[[^\]]*\]|[^:,\[\]]*)(:\d{0,5})?"
# asyncpg would send these options to the server, which refuses them. None is needed: each
# connection and statement has a time limit here, and the rest only state a preference.
_NEEDLESS = re.compile(
    r"(connect_timeout|keepalives\w*|tcp_user_timeout|fallback_application_name|pgbouncer"
    r"|load_balance_hosts)=.*|(channel_binding|gssencmode)=(prefer|disable)|"
)
_ONLY_A_PRIMARY = "a replica may lag, so the store uses only a primary. Take the option out"
_REFUSED = {
    "channel_binding=require": "asyncpg has no channel binding. To be sure of the server, write "
    "sslmode=verify-full&sslrootcert=system in its place, or give sslrootcert a file",
    "gssencmode=require": "asyncpg has no GSSAPI encryption. Write sslmode=verify-full instead",
    "target_session_attrs=standby": _ONLY_A_PRIMARY,
    "target_session_attrs=read-only": _ONLY_A_PRIMARY,
}
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


def without_secrets(url: str) -> str:
    """A password with a bare `/` or `@` would be read as a host or a port, and so be printed."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(MALFORMED) from None
    hosts = parts.netloc.rpartition("@")[2]
    if url.count("@") > ("@" in parts.netloc) or not re.fullmatch(f"{_HOST}(,{_HOST})*", hosts):
        raise ValueError(MALFORMED)
    if any(int(port) >= 2**16 for port in re.findall(r":(\d+)(?:,|$)", hosts)):
        raise ValueError("the port in the store's URL must be below 65536")
    if "password=" in hosts + parts.path:
        raise ValueError("the options in the store's URL must follow a ?, and be joined with &")
    return f"{parts.scheme}://{hosts}{parts.path}"


def by_host(url: str) -> dict[str, str]:
    """A URL for each host. Given them all, asyncpg spends its whole time limit on a silent one."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    query = "&".join(_options(parts.query))
    return {
        host: f"{parts.scheme}://{login}{at}{host}{parts.path}?{query}" for host in hosts.split(",")
    }


def _options(query: str) -> list[str]:
    options = [each for each in query.split("&") if not _NEEDLESS.fullmatch(each)]
    for option in options:
        if remedy := _REFUSED.get(unquote(option)):
            raise StoreError(f"the store's URL cannot have {option}: {remedy}")
    # Of two values for one option, asyncpg takes the later.
    options.insert(0, "application_name=unknot")
    if "sslrootcert=system" in options:
        if (authorities := ssl.get_default_verify_paths().cafile) is None:
            raise StoreError(
                "the store's URL has sslrootcert=system, and this system has no file of "
                "authorities: give sslrootcert a file, or set SSL_CERT_FILE"
            )
        # Anyone can get a certificate from one of those, so the name must be checked too.
        options += [f"sslrootcert={quote(authorities)}", "sslmode=verify-full"]
    for option, path in dict(parse_qsl("&".join(options))).items():
        if option in _FILES and not os.access(path, os.R_OK):
            raise StoreError(f"cannot read {path}, which is the {option} in the store's URL")
    return options
