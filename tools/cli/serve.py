"""`unknot serve`: hosts the domains that a user's function makes, until a signal stops it."""

import asyncio
import inspect
import logging
import os
import signal
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from unknot import Federation, Recovery, StoreError, UnknotError, run
from unknot.actors.api.support import app_mode, domains_of, is_cut_off, until_dealt
from unknot.cli.health import Health
from unknot.cli.loading import load_async, load_beside
from unknot.cli.output import BadInput, Flag
from unknot.cli.watching import Watching
from unknot.events import DomainStandby, Event
from unknot.testing.blame import describe, locate
from unknot.transport.link import Transport

Setup = Callable[[Federation], Awaitable[object]]

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True, repr=False)  # a URL may hold a password
class Connection:
    """How to reach other processes.

    Parameters
    ----------
    nats
        A server's URL, as in nats://user:password@host:4222. Repeat it for a cluster.
    prefix
        The first part of every subject; "unknot" unless given.
    credentials
        A NATS .creds file to log in with.
    tls_ca
        Use TLS, and trust the authorities in this PEM file instead of the system's.
    tls_cert
        Use TLS, and show the server the certificate in this PEM file.
    tls_key
        That certificate's key, if it has a file of its own.
    tls_first
        Use TLS, and begin it before the server's greeting, as `handshake_first` asks.
    dead_after
        Seconds of silence after which another process is taken for lost; 4 unless given.
    """

    nats: Annotated[
        tuple[str, ...], Parameter(env_var="UNKNOT_NATS", negative=(), show_default=False)
    ] = ()
    prefix: str | None = None
    credentials: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_first: Flag = False
    dead_after: float | None = None

    def transport(self) -> Transport | None:
        if not self.nats:
            if self != _IN_PROCESS:
                raise BadInput(
                    "--dead-after, --prefix, --credentials and --tls-* need --nats URL or "
                    "UNKNOT_NATS"
                )
            return None
        from unknot.transport.nats import Credentials, NatsTransport

        return NatsTransport(
            list(self.nats),
            prefix="unknot" if self.prefix is None else self.prefix,
            credentials=Credentials(file=self.credentials) if self.credentials else None,
            tls=self._tls(),
            tls_first=self.tls_first,
            dead_after=4.0 if self.dead_after is None else self.dead_after,
        )

    def _tls(self) -> ssl.SSLContext | None:
        if self.tls_key and not self.tls_cert:
            raise BadInput("--tls-key is the key of a certificate: give --tls-cert too")
        if not (self.tls_ca or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
        except OSError as error:
            raise BadInput(f"--tls-ca needs a PEM file, not {self.tls_ca}: {error}") from None
        try:
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            files = f"{self.tls_cert} and {self.tls_key or 'no --tls-key'}"
            raise BadInput(
                f"--tls-cert needs a PEM certificate and its key, and has {files}: {error}"
            ) from None
        return context


_IN_PROCESS = Connection()
_UNWATCHED = Watching()


def serve(
    setup: str,
    /,
    *,
    connection: Connection = _IN_PROCESS,
    watching: Watching = _UNWATCHED,
    mode: Literal["ticketed", "coordinated", "detect", "off"] = "ticketed",
    coordinator: str | None = None,
    shutdown: float = 5.0,
    store: Annotated[str | None, Parameter(env_var="UNKNOT_STORE")] = None,
    standby: Flag = False,
    spread: Flag = False,
    health: str | None = None,
    error: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    carry: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
) -> None:
    """Host domains until SIGINT or SIGTERM, then shut down. A second signal stops it at once.

    Exits with 0 after shutting down, and with 2 if it cannot start or loses a domain.

    Parameters
    ----------
    setup
        An async function that takes a federation, and makes domains and actors in it, as
        module:name or path/file.py:name.
    mode
        The recovery mode. Give every process the same.
    coordinator
        The domain that gives out tokens in the coordinated mode.
    shutdown
        Seconds that accepted work has to finish after the first signal.
    store
        Where durable actors are kept: a SQLite file, or a postgresql:// URL.
    standby
        If another process has the app's domains, wait and take them over when it leaves or is
        lost. Other processes' calls wait until the setup function has returned. It needs --store.
    spread
        Be one node of each of the app's domains, and share their keys with the other processes
        that run this command. It needs --store.
    health
        Answer the probes /live, /ready and /serving over HTTP, at PORT on loopback or HOST:PORT.
    error
        An exception class that crosses borders as itself, by its name in the setup function's
        module. Repeat it for more.
    carry
        A context variable that travels with calls, named in the same way.
    """
    if coordinator is not None and mode != "coordinated":
        raise BadInput("--coordinator has no effect without --mode coordinated")
    if standby and not store:
        raise BadInput(
            "--standby needs a store that it shares with the owner, or both could end as owners: "
            "give --store FILE, --store postgresql://... or UNKNOT_STORE"
        )
    if spread and (standby or not store):
        raise BadInput(
            "--spread needs a store that all the nodes share, and no --standby: "
            "give --store postgresql://..., --store FILE or UNKNOT_STORE"
        )
    errors, variables = load_beside(setup, "--error", error), load_beside(setup, "--carry", carry)
    try:
        federation = Federation(
            recovery=Recovery(mode, coordinator=coordinator),
            transport=connection.transport(),
            shutdown=shutdown,
            store=store,
            errors=errors,
            carry=variables,
        )
    except (ImportError, OSError, TypeError, ValueError) as problem:
        raise BadInput(str(problem)) from None
    if store and watching.journal and Path(store).resolve() == watching.journal.resolve():
        raise BadInput("--journal and --store name the same file: give each its own")
    watching.check()
    probes = Health(health, partial(is_cut_off, federation))
    function = _load_setup(setup)
    # After the import, so that it does nothing if the app has configured logging.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    where = "over NATS" if connection.nats else "in this process only"
    if standby or spread:
        function = partial(_in_mode, "spread" if spread else "standby", function)
    run(_host, federation, function, where, watching, probes)


def _load_setup(target: str) -> Setup:
    function = load_async(target)
    try:
        inspect.signature(function, follow_wrapped=False).bind("federation")
    except NameError:  # Python 3.14 evaluates the annotations, which may be only for a checker
        pass
    except TypeError:
        raise BadInput(
            f"{target} must take one argument, the federation to start its domains in: "
            "write `async def setup(federation)`"
        ) from None
    return function


async def _in_mode(
    mode: Literal["standby", "spread"], setup: Setup, federation: Federation
) -> None:
    with app_mode(federation, mode):
        await setup(federation)
    await until_dealt(federation)


async def _host(
    federation: Federation, setup: Setup, where: str, watching: Watching, health: Health
) -> None:
    def on_event(event: Event) -> None:
        if isinstance(event, DomainStandby) and health.phase == "starting":
            health.phase = "standby"
            _say(f"standing by for {event.domain}")

    with _stop_signals() as stop:
        try:
            async with health.listening() as url, watching.watch(federation, _say), federation:
                if url is not None:
                    _say(f"probes at {url}")
                federation.subscribe(on_event)
                try:
                    await _until_stopped(federation, setup, where, stop, health)
                finally:
                    health.phase = "stopping"
        except (StoreError, ValueError) as error:  # no store, or another process has a domain
            raise BadInput(str(error)) from None
    _say("stopped")


async def _until_stopped(
    federation: Federation,
    setup: Setup,
    where: str,
    stop: asyncio.Future[signal.Signals],
    health: Health,
) -> None:
    starting = asyncio.create_task(_set_up(federation, setup))
    try:
        either: list[asyncio.Future[Any]] = [starting, stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not stop.done():
            _say(f"ready, hosting {', '.join(starting.result())} {where}")
            health.phase = "serving"
            await asyncio.wait([stop])
        _say(f"{stop.result().name}: shutting down; signal again to stop at once")
    finally:
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)


async def _set_up(federation: Federation, setup: Setup) -> list[str]:
    """Run the user's setup function, and return the names of the domains."""
    try:
        await setup(federation)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        cause = error if isinstance(error, UnknotError) else describe(error)
        where = locate(error)
        raise BadInput(f"setup failed: {cause}" + (f" (at {where})" if where else "")) from None
    if not domains_of(federation):
        raise BadInput("setup made no domain: call `await federation.domain(name)` in it")
    return list(domains_of(federation))


@contextmanager
def _stop_signals() -> Iterator[asyncio.Future[signal.Signals]]:
    """Not the loop's own handlers: the second signal must work while an actor blocks the loop."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[signal.Signals] = loop.create_future()
    signalled = False

    def on_signal(number: int, frame: object) -> None:
        nonlocal signalled
        if signalled:
            os._exit(128 + number)
        signalled = True
        loop.call_soon_threadsafe(stop.set_result, signal.Signals(number))

    for number in _SIGNALS:
        signal.signal(number, on_signal)
    try:
        yield stop
    finally:
        signalled = True  # the handlers stay, since a stuck thread can still hold up the exit


def _say(line: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends the reader of a pipe, and the shutdown must go on
        print(f"unknot: {line}", file=sys.stderr, flush=True)
