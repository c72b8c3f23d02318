"""Postgres as people run it: with replicas, a pooler, a role's time limits, and TLS."""

import asyncio
import socket
import subprocess
from contextlib import asynccontextmanager

import asyncpg
import pytest

from tests.postgres_server import need_pgbouncer
from tests.storage.test_contract import ANN, LONG, call, due_ids, rows, schedule, write
from tests.storage.test_postgres import opened, refusal, sql
from tests.support.postgres_server import PostgresServer
from tests.transport.app import eventually
from unknot.storage.postgres import connections
from unknot.storage.postgres import store as postgres
from unknot.storage.rows import TABLES, Room
from unknot.storage.store import StoreUnavailable

pytestmark = pytest.mark.one_loop


@pytest.fixture
def url(postgres_server):
    return postgres_server.url(postgres_server.empty_database())


@pytest.fixture(scope="module")
def own_server(postgres_server):
    """One that tests may reconfigure. It is skipped where the shared one is."""
    with PostgresServer(fsync=False) as server:
        yield server


@asynccontextmanager
async def states_locked(url):
    db = await asyncpg.connect(url)
    try:
        await db.execute("BEGIN; LOCK unknot.states")
        yield
    finally:
        await db.close()


async def backends(url):
    said = await sql(url, "SELECT FROM pg_stat_activity WHERE application_name = 'unknot'")
    return int(said.split()[1])


async def test_a_replica_is_not_read_until_it_is_promoted(own_server):
    primary = own_server
    async with opened(primary.url(primary.empty_database())) as store:
        lease = await store.acquire("shop", "first", LONG)
        await store.commit(lease, [write(ANN, 0)])
    with PostgresServer(fsync=False, replica_of=primary) as replica:
        assert "must list the primary" in await refusal(replica.url())
        both = primary.url().replace("@", f"@127.0.0.1:{replica.port},")
        async with opened(both) as store:
            primary.stop()
            try:
                read = asyncio.ensure_future(store.state(ANN))
                await eventually(lambda: store.away and "is a replica" in store.away)
                assert not read.done()
                await sql(replica.url(), "SELECT pg_promote(wait => false)")
                assert (await read).revision == 1
                await store.commit(lease, [write(ANN, 1)])
            finally:
                primary.start()


async def test_a_silent_host_does_not_hide_the_primary(url, monkeypatch):
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with opened(url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")) as store:
            assert await store.state(ANN) is None


async def test_a_server_that_becomes_a_replica_behind_a_pooler_is_not_read(own_server, monkeypatch):
    need_pgbouncer()
    with own_server.pgbouncer() as port:
        async with opened(own_server.url(own_server.empty_database(), port)) as store:
            assert await store.state(ANN) is None
            own_server.stop()
            signal = own_server.file("data/standby.signal", "")
            own_server.start()
            try:
                monkeypatch.setattr(postgres, "OUTAGE_SECONDS", 0)
                with pytest.raises(StoreUnavailable, match="is a replica"):
                    await store.state(ANN)
            finally:
                own_server.stop()
                signal.unlink()
                own_server.start()


async def test_everything_works_behind_pgbouncer_and_leaves_nothing(postgres_server, url, tmp_path):
    need_pgbouncer()
    async with opened(tmp_path / "shop.db") as source:
        lease = await source.acquire("shop", "first", LONG)
        await source.commit(lease, [write(ANN, 0, schedule=(call("1", 1),))])
        with postgres_server.pgbouncer() as port:
            pooled = postgres_server.url(port=port)
            async with opened(f"{pooled}?pgbouncer=true") as store:
                await store.fill(source.scan(TABLES))
                assert await rows(store) == await rows(source)

                async def turns(address):
                    for revision in range(10):
                        await store.commit(lease, [write(address, revision)])
                        assert (await store.state(address)).revision == revision + 1
                        assert await due_ids(store, 9) == ["1"]
                        await store.renew(lease, LONG)

                await asyncio.gather(*(turns(f"shop/chat/{key}") for key in range(8)))
                assert store.away is None
            left = """SELECT FROM pg_prepared_statements UNION ALL
                SELECT FROM pg_settings WHERE source = 'session' AND setting <> reset_val
                AND name <> 'application_name'"""
            db = await asyncpg.connect(pooled, statement_cache_size=0)
            assert {await db.execute(left) for _ in range(10)} == {"SELECT 0"}
            await db.close()


async def test_a_stall_leaks_nothing_and_ends_only_with_a_write(own_server, monkeypatch, caplog):
    url = own_server.url(own_server.empty_database())

    async def wait_for_replicas(names):
        await sql(url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        own_server.stop()
        own_server.start()

    async with opened(url) as store:
        lease = await store.acquire("shop", "first", LONG)
    await wait_for_replicas("one_that_is_down")
    async with opened(url) as store:
        monkeypatch.setattr(postgres, "_STATEMENT_SECONDS", 0.15)
        renewals = (store.renew(lease, LONG) for _ in range(3))
        work = asyncio.gather(store.commit(lease, [write(ANN, 0)]), *renewals)
        await eventually(lambda: store.away)
        for _ in range(8):
            await store.call("none")
            await asyncio.sleep(0.15)
        assert (await backends(url) <= 8, work.done()) == (True, False)
        assert "is back" not in caplog.text
        monkeypatch.undo()
        await sql(url, "ALTER SYSTEM RESET synchronous_standby_names")
        await sql(url, "SELECT pg_reload_conf()")
        await work
        await eventually(lambda: store.away is None)
        assert (await store.state(ANN)).revision == 1


async def test_reads_that_are_given_up_leave_no_backends(url):
    async with opened(url) as store, states_locked(url):
        for _ in range(12):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.state(ANN), 0.08)
        assert await backends(url) <= 8


async def test_a_process_that_only_reads_learns_that_the_store_is_back(url):
    async with opened(url) as store:
        store.away = "connection refused"
        await store.state(ANN)
        await eventually(lambda: store.away is None)


@pytest.mark.parametrize("limit", ["statement_timeout", "lock_timeout"])
async def test_a_roles_time_limit_is_an_outage_that_passes(url, limit):
    async with opened(url) as store:
        lease = await store.acquire("shop", "first", LONG)
    await sql(url, f"ALTER ROLE unknot SET {limit} = 200")
    try:
        async with opened(url) as store:
            async with states_locked(url):
                commit = asyncio.ensure_future(store.commit(lease, [write(ANN, 0)]))
                await eventually(lambda: store.away and "timeout" in store.away)
                await store.renew(lease, LONG)
                assert store.away is not None  # the commit is still held up
            await commit
            await store.renew(lease, LONG)
            assert ((await store.state(ANN)).revision, store.away) == (1, None)
    finally:
        await sql(url, "ALTER ROLE unknot RESET ALL")


async def test_a_tls_failure_names_its_cause(own_server, tmp_path, monkeypatch):
    for name in ("server", "other"):
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes
            -subj /CN={name} -addext subjectAltName=IP:127.0.0.1
            -keyout {name}.key -out {name}.crt"""
        await asyncio.to_thread(
            subprocess.run, command.split(), cwd=tmp_path, capture_output=True, check=True
        )
    for name in ("server.key", "server.crt"):
        own_server.file(f"data/{name}", (tmp_path / name).read_text())
    own_server.stop()
    own_server.start("ssl=on")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.crt"))
    url = f"{own_server.url()}?sslmode=verify-full"
    for authority in (tmp_path / "server.crt", "system"):
        async with opened(f"{url}&sslrootcert={authority}") as store:
            assert await store.call("none") is None
    assert "set sslrootcert" in await refusal(url)
    for file, cause in [
        ("other.crt", "failed verification (self"),
        ("other.key", "TLS failed"),
        ("none.crt", "cannot read"),
    ]:
        assert cause in await refusal(f"{url}&sslrootcert={tmp_path / file}")
    misnamed = url.replace("127.0.0.1", "localhost")
    assert "mismatch" in await refusal(f"{misnamed}&sslrootcert=system")


async def test_a_refused_option_names_its_remedy(url):
    assert "sslmode=verify-full" in await refusal(f"{url}?channel_binding=require")
    assert "Take the option out" in await refusal(f"{url}?target_session_attrs=standby")
    assert '"schema": take that option out' in await refusal(f"{url}?schema=public")


async def test_one_look_at_the_due_calls_reads_a_bounded_number_of_bytes(url):
    calls = [call(str(n), n, target=f"bank/{n}") for n in range(5)]
    size = len(calls[0].payload)
    async with opened(url) as store:
        await store.commit(await store.acquire("shop", "first", LONG), [schedule(*calls)])
        for room, count in [(1, 1), (2 * size, 2), (9 * size, 5)]:
            assert (await store.due("shop", 9, Room(9, 9, payload_bytes=room)))[0] == calls[:count]
