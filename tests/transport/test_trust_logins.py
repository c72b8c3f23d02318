"""Credentials and TLS on real servers, and that no secret shows wherever a login fails."""

import logging
import ssl
import traceback

import pytest

from tests.actors.puppet import Puppet, Stage
from tests.nats_server import NatsServer
from tests.transport.rogue import until
from tests.transport.secured import (
    CONFIG,
    LOGINS,
    PASSWORDS,
    SECRET,
    Certificates,
    Operator,
    documented_server,
    url_of,
)
from unknot import DomainUnreachable, Federation
from unknot.transport.nats import Credentials, NatsTransport


@pytest.fixture(autouse=True)
def _no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    records = caplog.get_records("call")
    assert SECRET not in "".join(map(logging.Formatter().format, records))


async def check_that_it_works(url, **settings):
    transport = NatsTransport(url, **settings)
    async with Federation(transport=transport) as federation:
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        await alpha.spawn(lambda: Puppet(Stage(None)), "a")
        assert await beta.ref(Puppet, "alpha/a").run("hello") == "hello"
        assert SECRET not in repr([transport, vars(transport), settings, federation.snapshot()])


async def refusal(url, secret=SECRET, **settings):
    async with Federation(transport=NatsTransport(url, **settings)) as federation:
        with pytest.raises(DomainUnreachable) as caught:
            await federation.domain("alpha")
    assert secret not in everything_in(caught.value)
    return str(caught.value)


def everything_in(error):
    """Suppressed links of the chain too, since error trackers show them."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception(error)) + repr([error, vars(error)])
    return own + everything_in(error.__cause__) + everything_in(error.__context__)


async def test_passwords():
    with documented_server() as server:
        await check_that_it_works(server.url, credentials=LOGINS)
        wrong = Credentials(user="alpha", password=PASSWORDS["beta"])
        assert "refused the login" in await refusal(server.url, credentials=wrong)
        assert "refused the login" in await refusal(url_of(server, "alpha", SECRET))
        assert "refused the login" in await refusal(server.url)
        server.stop()
        assert "connection refused" in await refusal(url_of(server, "alpha"))


async def test_tokens():
    with NatsServer(f"authorization {{ token: {SECRET} }}") as server:
        await check_that_it_works(server.url, credentials=Credentials(token=SECRET))
        await check_that_it_works(server.url.replace("://", f"://{SECRET}@"))
        wrong = Credentials(token=f"not{SECRET}")
        assert "refused the login" in await refusal(server.url, credentials=wrong)


async def test_creds_files(tmp_path):
    operator, files = Operator(), {name: tmp_path / name for name in ("alpha", "beta")}
    seeds = {name: operator.write_creds(file, name) for name, file in files.items()}
    logins = {name: Credentials(file=file) for name, file in files.items()}
    with NatsServer(operator.config()) as server:
        await check_that_it_works(server.url, credentials=logins)
        assert "permissions" in await refusal(server.url, seeds["beta"], credentials=logins["beta"])
        seed = Operator().write_creds(files["alpha"], "alpha")
        assert "refused the login" in await refusal(server.url, seed, credentials=logins)
    assert seed not in repr(logins)


async def test_a_login_that_is_withdrawn_is_logged_without_its_secret(caplog):
    with documented_server() as server:
        async with Federation(transport=NatsTransport(url_of(server, "alpha"))) as federation:
            await federation.domain("alpha")
            server.reload(CONFIG.replace("user: alpha", "user: another"))
            await until(lambda: "refused the login" in caplog.text)


@pytest.mark.parametrize(
    "make",
    [
        lambda url: NatsTransport(f"{url}:port"),
        lambda url: NatsTransport(url.replace("nats:", "http:")),
        lambda url: NatsTransport(url.partition("@")[0]),
        lambda url: NatsTransport(f"{url},{url}"),
        lambda url: NatsTransport(url.encode()),
        lambda url: NatsTransport(url, credentials=SECRET),
        lambda url: NatsTransport(url, credentials={"alpha": ("alpha", SECRET)}),
        lambda url: Credentials(password=SECRET),
        lambda url: Credentials(token=SECRET.encode()),
        lambda url: Credentials(file=f"-----BEGIN USER NKEY SEED-----\n{SECRET}"),
    ],
)
def test_a_bad_setting_is_refused_without_its_secret(make):
    with pytest.raises((TypeError, ValueError)) as caught:
        make(f"nats://alpha:{SECRET}@127.0.0.1")
    assert SECRET not in everything_in(caught.value)


async def test_tls_checks_both_sides(tmp_path):
    ours, theirs = Certificates(tmp_path / "ours"), Certificates(tmp_path / "theirs")
    with documented_server(ours.config()) as server:
        await check_that_it_works(server.url, credentials=LOGINS, tls=ours.context(shows=ours))
        url = url_of(server, "alpha")
        for untrusting in (theirs.context(shows=ours), ssl.create_default_context(), None):
            assert "certificate verify failed" in await refusal(url, tls=untrusting)
        for shown in (None, theirs):
            await refusal(url, tls=ours.context(shows=shown))
        await until(lambda: "didn't provide a certificate" in server.log)


async def test_a_certificate_for_another_host_is_refused(tmp_path):
    certificates = Certificates(tmp_path, host="elsewhere.example")
    with documented_server(certificates.config()) as server:
        tls = certificates.context(shows=certificates)
        assert "mismatch" in await refusal(url_of(server, "alpha"), tls=tls)


async def test_no_password_is_sent_in_the_clear_when_tls_was_asked_for(tmp_path):
    with documented_server(f"trace: true\n{CONFIG}") as server:
        url = url_of(server, "alpha")
        assert "TLS" in await refusal(url, tls=Certificates(tmp_path).context())
        assert "TLS" in await refusal(url.replace("nats://", "tls://"))
        assert "CONNECT" not in server.log
        await check_that_it_works(server.url, credentials=LOGINS)
        assert "CONNECT" in server.log
