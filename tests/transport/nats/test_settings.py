"""Settings, logins, TLS and permissions: clear errors that hold no secret."""

import asyncio
import base64
import json
import logging
import os
import ssl
import subprocess
import sys

import nats
import nkeys
import pytest
import trustme

from tests.nats_server import NatsServer
from tests.transport.app import eventually
from tests.transport.nats.relay import Relay
from unknot import DomainUnreachable
from unknot.transport.nats import Credentials, NatsTransport

SECRET = "s3cr/et#@:x"
URL = "nats://127.0.0.1:1"  # never dialled


def assert_hidden(error, caplog=None):
    while error is not None:
        assert "s3cr" not in f"{error} {error!r}"
        assert "\n" not in str(error)
        error = error.__cause__ or error.__context__
    assert caplog is None or "s3cr" not in caplog.text


async def refusal(running, url, **settings):
    with pytest.raises(DomainUnreachable) as refused:
        async with running(url, "alpha", **settings):
            pass
    assert_hidden(refused.value)
    return str(refused.value)


async def call_works(running, url, **settings):
    async with running(url, "alpha", **settings) as alpha, running(url, "beta", **settings):
        return await alpha.worker("beta").echo(bytes(2**21)) == bytes(2**21)


BAD_SETTINGS = {
    "url must be a str": lambda: NatsTransport(f"nats://u:{SECRET}@h".encode()),
    "list of NATS URLs is empty": lambda: NatsTransport([]),
    "no valid host": lambda: NatsTransport(f"nats://u:{SECRET}"),
    "host and port": lambda: NatsTransport(""),
    "must begin with nats://": lambda: NatsTransport(f"http://u:{SECRET}@h"),
    "from 1 to 65535": lambda: NatsTransport(f"nats://u:{SECRET}@h:70000"),
    "several URLs": lambda: NatsTransport(f"nats://u:{SECRET}@a,nats://u:{SECRET}@b"),
    "empty user or password": lambda: NatsTransport(f"nats://:{SECRET}@h"),
    "keep one": lambda: NatsTransport("nats://t@h", credentials=Credentials(token=SECRET)),
    "cannot be a prefix": lambda: NatsTransport(URL, prefix="a.*"),
    "credentials must be": lambda: NatsTransport(URL, credentials=SECRET),
    "mapping from domain names": lambda: NatsTransport(URL, credentials={"a": ("u", SECRET)}),
    "cannot name a domain": lambda: NatsTransport(URL, credentials={"a.b": Credentials(token="t")}),
    "tls must be an ssl.SSLContext": lambda: NatsTransport(URL, tls=True),
    "server's context": lambda: NatsTransport(URL, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)),
    "dead_after must be": lambda: NatsTransport(URL, dead_after=0),
    "connect_timeout must be": lambda: NatsTransport(URL, connect_timeout="2"),
    "go together": lambda: Credentials(password=SECRET),
    "takes one of": lambda: Credentials(user="u", password=SECRET, token=SECRET),
    "token must be a str": lambda: Credentials(token=SECRET.encode()),
    "token is empty": lambda: Credentials(token=""),
    "not its contents": lambda: Credentials(file=f"-----BEGIN NATS USER JWT-----\n{SECRET}"),
    "No such file": lambda: Credentials(file="missing.creds"),
    "is not a .creds file": lambda: Credentials(file=__file__),
}


@pytest.mark.parametrize("cause", BAD_SETTINGS)
def test_a_bad_setting_is_named_and_no_secret_is(cause):
    with pytest.raises((TypeError, ValueError), match=cause) as error:
        BAD_SETTINGS[cause]()
    assert_hidden(error.value)


def test_reprs_hold_no_secret():
    transport = NatsTransport([f" NATS://u:{SECRET}@one/ ", f"tls://{SECRET[:4]}@[::1]:5", "two"])
    assert repr(transport) == (
        "<NatsTransport nats://one:4222, tls://[::1]:5, nats://two:4222 prefix=unknot>"
    )
    assert "s3cr" not in repr([Credentials(user="u", password=SECRET), Credentials(token=SECRET)])


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['nats'] = None; import unknot.transport.nats"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[nats]"' in done.stderr.splitlines()[-1]


async def test_an_absent_or_silent_server_gives_one_line(nats_server, running):
    nats_server.stop()
    assert await refusal(running, nats_server.url.replace("//", f"//u:{SECRET}@")) == (
        f"domain alpha cannot connect to NATS at {nats_server.url}: connection refused"
    )
    accepted = []
    async with await asyncio.start_server(lambda _, w: accepted.append(w), "127.0.0.1", 0) as mute:
        silent = f"nats://127.0.0.1:{mute.sockets[0].getsockname()[1]}"
        line = await refusal(running, [nats_server.url, silent], connect_timeout=0.2)
        for writer in accepted:
            writer.close()
    assert line.endswith(f"connection refused; or at {silent}: it did not answer in time")


async def test_logins_by_password_and_by_token(running, caplog):
    caplog.set_level(logging.DEBUG)
    with NatsServer(f'authorization {{ user: u, password: "{SECRET}" }}') as server:
        for password in (SECRET, "s3cr%2Fet%23%40%3Ax"):
            assert await call_works(running, server.url.replace("//", f"//u:{password}@"))
        for wrong in (Credentials(user="u", password="s3cr"), None):
            assert "refused the login" in await refusal(running, server.url, credentials=wrong)
    with NatsServer('authorization { token: "s3cr" }') as server:
        assert await call_works(running, server.url, credentials=Credentials(token="s3cr"))
        assert await call_works(running, server.url.replace("//", "//s3cr@"))
    assert_hidden(None, caplog)


def key_pair(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, {**names, "nats": {"version": 2, **claims}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
async def test_a_login_by_creds_file(running, tmp_path, newline, encoding):
    kinds = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    operator, account, user = map(key_pair, kinds)
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = jwt(operator, account, type="account", limits={**unlimited, "conn": -1})
    config = f"""
        operator: "{jwt(operator, operator, type="operator")}"
        resolver: MEMORY
        resolver_preload {{ {account.public_key.decode()}: "{account_jwt}" }}
    """
    blocks = {
        "NATS USER JWT": jwt(account, user, type="user", **unlimited),
        "USER NKEY SEED": user.seed.decode(),
    }
    text = "\n".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n" for k, v in blocks.items())
    (file := tmp_path / "user.creds").write_text(text, encoding, newline=newline)
    login = Credentials(file=file)
    with NatsServer(config) as server:
        assert await call_works(running, server.url, credentials=login)
        file.unlink()
        assert "cannot read the credentials" in await refusal(
            running, server.url, credentials=login
        )


async def test_tls_is_verified_and_never_dropped(nats_server, running, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with NatsServer(f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}') as server:
        assert await call_works(running, server.url, tls=trusting)
        assert "certificate verify failed" in await refusal(running, server.url)
        async with (
            running(server.url, "alpha", tls=trusting) as alpha,
            running(server.url, "beta", tls=trusting),
        ):
            server.restart()
            assert await alpha.worker("beta").run(1) == 1
    assert "does not offer TLS" in await refusal(running, nats_server.url, tls=trusting)


async def test_a_server_that_wants_tls_first_needs_the_setting(nats_server, running):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    shown = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(shown)
    async with Relay(nats_server, tls=shown) as proxy:
        assert await call_works(running, proxy.url, tls=trusting, tls_first=True)
        assert "certificate verify failed" in await refusal(running, proxy.url, tls_first=True)
        assert "`tls_first`" in await refusal(running, proxy.url, tls=trusting, connect_timeout=0.3)


def users(**changes):
    """One user for each domain, who may only use its own subjects."""
    entries = [
        {
            "user": name,
            "password": SECRET,
            "permissions": {
                "publish": [f"unknot.*.{name}.*"],
                "subscribe": [f"unknot.{name}.*.*"],
                **(changes if name == "alpha" else {}),
            },
        }
        for name in ("alpha", "Beta")
    ]
    return f"authorization {{ users: {json.dumps(entries)} }}"


LOGINS = {name: Credentials(user=name, password=SECRET) for name in ("alpha", "Beta")}


async def test_each_domain_needs_only_its_own_subjects(running):
    with NatsServer(users()) as server:
        async with (
            running(server.url, "alpha", credentials=LOGINS) as alpha,
            running(server.url, "Beta", credentials=LOGINS) as beta,
        ):
            outcomes = await asyncio.gather(*await alpha.tie_knot("alpha", "Beta"))
            assert sorted(outcomes) == ["answered", "gave way"]
            for name, cause in [("Beta", "already running"), ("gamma", "no login for domain")]:
                with pytest.raises(ValueError, match=cause):
                    async with running(server.url, name, credentials=LOGINS):
                        pass
            assert "message.refused" not in alpha.journal.events + beta.journal.events


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"subscribe": ["unknot.alpha.*.control"]}, 'subscription to "unknot.alpha.*.work"'),
        ({"publish": ["unknot.Beta.alpha.*"]}, "forbid publishing to unknot.alpha.alpha.control"),
    ],
)
async def test_missing_permissions_stop_a_domain_from_starting(running, changes, cause):
    with NatsServer(users(**changes)) as server:
        assert cause in await refusal(running, server.url, credentials=LOGINS)


async def test_permissions_that_are_withdrawn_fail_calls_and_are_logged(running, caplog):
    with NatsServer(users()) as server:
        async with (
            running(server.url, "alpha", credentials=LOGINS) as alpha,
            running(server.url, "Beta", credentials=LOGINS),
        ):
            server.reload(users(publish=["unknot.alpha.alpha.*"]))
            with pytest.raises(DomainUnreachable, match="permissions forbid publishing") as error:
                await alpha.worker("Beta").run(1)
            assert (error.value.started, alpha.journal.events["message.refused"]) == (False, 1)
            server.reload(users(subscribe=["elsewhere"]))
            await eventually(lambda: "permissions violation for subscription" in caplog.text)
            server.reload(users())
            assert await alpha.worker("Beta").run(2) == 2
    assert_hidden(None, caplog)


async def test_odd_subjects_and_headers_are_refused_and_the_domain_reads_on(nats_server, running):
    async with (
        running(nats_server.url, "alpha") as alpha,
        running(nats_server.url, "beta") as beta,
        await nats.connect(nats_server.url) as other,
    ):
        await other.publish("unknot.beta.no/name.work", b"")
        await other.publish("unknot.beta.beta.control", b"no claim")
        # nats-py's own reader would stop at the header block, or at the reply subject.
        other._transport.write(b"HPUB unknot.beta.gamma.work \xff 8 8\r\nNATS/1.0\r\n")
        await eventually(lambda: beta.journal.events["message.refused"] == 3)
        assert await alpha.worker("beta").run(1) == 1
