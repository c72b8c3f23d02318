"""The transport that a `Federation` is given, and the checks of its settings."""

import re
import secrets
import ssl
from collections.abc import Mapping, Sequence

from unknot.core.address import check_domain_name, domain_of
from unknot.core.checks import require_positive, require_type
from unknot.transport.link import Link, Receiver
from unknot.transport.nats.claims import Roster
from unknot.transport.nats.credentials import Credentials
from unknot.transport.nats.link import NatsLink
from unknot.transport.nats.servers import Server, parse_servers
from unknot.transport.nats.standby import NatsStandby
from unknot.transport.nats.wire import Settings
from unknot.transport.reliable.wire import Heartbeat
from unknot.transport.standby import Standby, Title

_PREFIX = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_MAX_PREFIX = 128
_NO_LEASE = Title()


class NatsTransport:
    """Joins domains in different processes through NATS, as `Federation(transport=...)`.

    Nothing connects until a domain starts. Each domain then opens two connections, and uses the
    subjects `<prefix>.<to>.<from>.<lane>`.

        async with Federation(transport=NatsTransport("nats://127.0.0.1:4222")) as federation:
            alpha = await federation.domain("alpha")

    Args:
        url: One server's `nats://` or `tls://` URL, or the list of a cluster's, which are tried
            in order. A URL may hold a login, as `user:password@` or `token@`.
        prefix: The first part of every subject. Federations with different prefixes can share a
            server without meeting.
        credentials: One login for every domain, or a mapping from each domain's name to its own.
        tls: A client's TLS context. With one, or with a `tls://` URL, a server that offers no TLS
            is refused before the login is sent.
        tls_first: Begin TLS before the server's greeting. A server with `handshake_first` needs
            this, and so does a proxy that ends TLS. It turns TLS on.
        dead_after: The seconds of silence after which a peer is lost, and open calls to it fail
            with `DomainUnreachable`.
        connect_timeout: The seconds that each server has to accept a connection.

    Raises:
        TypeError: A setting has the wrong type.
        ValueError: A URL or the prefix is malformed, a time is not above 0, `tls` is a server's
            context, or there is a login both in a URL and in `credentials`.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        prefix: str = "unknot",
        credentials: Credentials | Mapping[str, Credentials] | None = None,
        tls: ssl.SSLContext | None = None,
        tls_first: bool = False,
        dead_after: float = 4.0,
        connect_timeout: float = 2.0,
    ) -> None:
        servers = parse_servers(url)
        require_type("prefix", prefix, str)
        if len(prefix) > _MAX_PREFIX or not _PREFIX.fullmatch(prefix):
            raise ValueError(
                f"{prefix[:80]!r} cannot be a prefix: use up to {_MAX_PREFIX} ASCII letters, "
                "digits, '-' and '_', with single dots between words"
            )
        _check_credentials(credentials)
        if credentials is not None and any(server.login for server in servers):
            raise ValueError("there is a login in the NATS URL and in `credentials`: keep one")
        _check_tls(tls)
        require_type("tls_first", tls_first, bool)
        require_positive("dead_after", dead_after)
        require_positive("connect_timeout", connect_timeout)
        if tls is None and (tls_first or any(server.url.startswith("tls:") for server in servers)):
            tls = ssl.create_default_context()  # so that no failover goes out in the clear
        self._credentials = dict(credentials) if isinstance(credentials, Mapping) else credentials
        heartbeat = Heartbeat(dead_after)
        self._settings = Settings(servers, prefix, tls, heartbeat, connect_timeout, tls_first)
        self._links: list[NatsLink] = []
        self._standbys: dict[NatsStandby, str] = {}

    def __repr__(self) -> str:
        urls = ", ".join(server.url for server in self._settings.servers)
        return f"<NatsTransport {urls} prefix={self._settings.prefix}>"

    @property
    def dead_after(self) -> float:
        """The seconds of silence after which a peer is lost."""
        return self._settings.heartbeat.dead_after

    async def attach(self, domain: str, receiver: Receiver, title: Title = _NO_LEASE) -> Link:
        """Connect one domain and take its name. `Federation.domain` calls this."""
        standby = self._standby_for(domain)
        incarnation = secrets.token_hex(8) if standby is None else standby.incarnation
        others = Roster(self.dead_after) if standby is None else standby.others
        settings = self._settings_of(domain_of(domain))
        link = NatsLink(settings, domain, receiver, title, incarnation, others, self._links)
        await link.open()
        if standby is not None:
            standby.greeter.pass_on(link)
        return link

    async def stand_by(self, domain: str) -> Standby:
        """Connect, and wait beside the name's holder. `Federation.domain` calls this."""
        if (standby := self._standby_for(domain)) is not None:
            standby.share()
            return standby
        standby = NatsStandby(self._settings_of(domain), domain, self._forget)
        await standby.open()
        self._standbys[standby] = domain
        return standby

    def _standby_for(self, domain: str) -> NatsStandby | None:
        return next((each for each, name in self._standbys.items() if name == domain), None)

    def _forget(self, standby: NatsStandby) -> None:
        self._standbys.pop(standby, None)

    def _settings_of(self, domain: str) -> Settings:
        check_domain_name(domain)
        login = self._login_of(domain)
        servers = [Server(url, own or login) for url, own in self._settings.servers]
        return self._settings._replace(servers=servers)

    def _login_of(self, domain: str) -> Credentials | None:
        if not isinstance(self._credentials, dict):
            return self._credentials
        if domain not in self._credentials:
            raise ValueError(f"`credentials` has no login for domain {domain!r}: add one")
        return self._credentials[domain]


def _check_credentials(credentials: object) -> None:
    if credentials is None or isinstance(credentials, Credentials):
        return
    if not isinstance(credentials, Mapping) or not all(
        isinstance(name, str) and isinstance(login, Credentials)
        for name, login in credentials.items()
    ):
        raise TypeError(
            "credentials must be Credentials(...), or a mapping from domain names to Credentials"
        )
    for name in credentials:
        check_domain_name(name)


def _check_tls(tls: object) -> None:
    if tls is None:
        return
    if not isinstance(tls, ssl.SSLContext):
        raise TypeError(
            f"tls must be an ssl.SSLContext, not {type(tls).__name__}: "
            "make one with ssl.create_default_context(cafile=...)"
        )
    if tls.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("tls is a server's context: make one with ssl.create_default_context()")
