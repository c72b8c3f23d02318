"""What only a Postgres store can meet: outages, lost answers, logins and other programs' tables."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import asyncpg
import pytest

from benchmarks.durable_peers.unknot import Counter
from tests.storage.test_contract import ANN, LONG, call, due_ids, rows, schedule, write
from tests.support.postgres_server import PASSWORD
from tests.transport.app import eventually
from tests.transport.nats.relay import Relay
from unknot import Federation, once
from unknot.core.errors import StoreError
from unknot.storage.opening import store_at
from unknot.storage.postgres import store as postgres
from unknot.storage.rows import TABLES, Backlog, Change, Receipt
from unknot.storage.store import OutcomeUnknown, StoreUnavailable

pytestmark = pytest.mark.one_loop


@pytest.fixture
def database(postgres_server):
    return postgres_server.empty_database()


@pytest.fixture
def url(postgres_server, database):
    return postgres_server.url(database)


@asynccontextmanager
async def opened(location, **options):
    store = store_at(location)
    try:
        await store.open(**options)
        yield store
    finally:
        await store.close()


@pytest.fixture
async def relayed(postgres_server, database):
    """A relay, a store behind it that has made a first commit, and its lease."""
    async with (
        Relay(postgres_server) as relay,
        opened(postgres_server.url(database, relay.port)) as store,
    ):
        lease = await store.acquire("shop", "first", LONG)
        await store.commit(lease, [write(ANN, 0)])
        yield relay, store, lease


async def sql(url, query):
    db = await asyncpg.connect(url)
    try:
        return await db.execute(query)
    finally:
        await db.close()


async def refusal(location, error=StoreError, **options):
    with pytest.raises(error) as refused:
        async with opened(location, **options):
            pass
    assert refused.value.__cause__ is None
    assert PASSWORD not in str(refused.value)
    return str(refused.value)


async def commit_unheard(relay, store, lease, url):
    """Start a commit, and return it once it is applied, with its answer held up."""
    relay.answers_flow.clear()
    change = write(ANN, 1, schedule=(call("1", 1),))
    committing = asyncio.ensure_future(store.commit(lease, [change]))
    async with opened(url) as direct:
        while (await direct.state(ANN)).revision == 1:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return committing


async def test_it_rides_out_a_restart_and_says_so(postgres_server, url, caplog):
    async with opened(url) as store:
        lease = await store.acquire("shop", "first", LONG)
        await store.commit(lease, [write(ANN, 0)])
        postgres_server.stop()
        try:
            work = asyncio.gather(
                store.commit(lease, [write(ANN, 1)]), store.renew(lease, LONG), store.call("none")
            )
            await eventually(lambda: store.away and "connection refused" in store.away)
        finally:
            await asyncio.to_thread(postgres_server.start)
        await work
        assert ((await store.state(ANN)).revision, store.away) == (2, None)
    assert "waiting for it" in caplog.messages[0]
    assert caplog.messages[-1].endswith("is back")
    assert PASSWORD not in caplog.text


async def test_a_commit_whose_answer_is_lost_is_applied_once(relayed, url):
    relay, store, lease = relayed
    committing = await commit_unheard(relay, store, lease, url)
    relay.cut()
    relay.resume()
    relay.is_up = True
    await committing
    assert ((await store.state(ANN)).revision, await due_ids(store, 9)) == (2, ["1"])


async def test_a_lost_answer_is_unknown_if_the_domain_is_taken_meanwhile(relayed, url):
    relay, store, lease = relayed
    committing = await commit_unheard(relay, store, lease, url)
    async with opened(url) as other:
        await other.renew(lease, 0)
        await other.acquire("shop", "second", LONG)
    relay.cut()
    relay.resume()
    relay.is_up = True
    with pytest.raises(OutcomeUnknown, match="another process has taken"):
        await committing


async def test_a_commit_that_was_given_up_cannot_land_after_a_read(relayed, url, monkeypatch):
    relay, store, lease = relayed
    held = relay.requests_flow = asyncio.Event()
    with monkeypatch.context() as patch:
        patch.setattr(postgres, "OUTAGE_SECONDS", 0)
        patch.setattr(postgres, "_STATEMENT_SECONDS", 0.3)
        with pytest.raises(OutcomeUnknown, match="did not answer in time"):
            await store.commit(lease, [write(ANN, 1)])
    relay.requests_flow = asyncio.Event()
    relay.resume()
    assert (await store.state(ANN)).revision == 1
    sent = relay.bytes_sent
    held.set()
    await eventually(lambda: relay.bytes_sent > sent)
    await asyncio.sleep(0.2)
    assert (await store.state(ANN)).revision == 1
    await store.commit(lease, [write(ANN, 1)])


async def test_an_outage_that_lasts_fails_with_its_cause(relayed, monkeypatch):
    relay, store, _ = relayed
    monkeypatch.setattr(postgres, "OUTAGE_SECONDS", 0.1)
    relay.cut()
    with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{relay.port}"):
        await store.state(ANN)


async def test_no_error_holds_the_password(postgres_server, url):
    host = f"127.0.0.1:{postgres_server.port}"
    assert "authentication failed" in await refusal(url.replace(PASSWORD, PASSWORD * 2))
    assert "does not exist" in await refusal(postgres_server.url("none"))
    assert "does not exist" in await refusal(f"postgres://unknot@{host}/none?password={PASSWORD}")
    assert "check its options" in await refusal(f"{url}?sslmode={PASSWORD}")
    for bad in ("a/{}", "a@{}", "{}#a", "{}?a", "[{}"):
        mistyped = url.replace(PASSWORD, bad.format(PASSWORD))
        assert "percent-encode" in await refusal(mistyped, ValueError)
    assert "percent-encode" in await refusal(f"postgresql://unknot:{PASSWORD}/shop", ValueError)
    assert "follow a ?" in await refusal(f"{url}&password={PASSWORD}", ValueError)


async def test_a_url_written_for_libpq_is_taken(url):
    options = "connect_timeout=9&keepalives_idle=30&application_name=shop&channel_binding=prefer"
    async with opened(f"{url}?{options}"):
        named = "SELECT FROM pg_stat_activity WHERE application_name = 'shop'"
        assert await sql(url, named) != "SELECT 0"
    assert "channel_binding" in await refusal(f"{url}?channel_binding=require")
    with pytest.raises(ValueError, match="below 65536"):
        store_at("postgresql://127.0.0.1:70000/shop")


async def test_what_is_not_ours_or_is_newer_is_refused_untouched(url):
    assert "not an unknot store" in await refusal(url, create=False)
    await sql(url, "CREATE SCHEMA unknot; CREATE TABLE unknot.states (theirs int)")
    assert "another program's tables" in await refusal(url)
    await sql(url, "DROP TABLE unknot.states")
    async with opened(url):
        await sql(url, "UPDATE unknot.version SET version = 3")
    assert "later release" in await refusal(url)


async def test_processes_that_start_together_make_one_schema(url):
    async def start(number):
        async with opened(url) as store:
            return (await store.acquire("shop", str(number), LONG)).holder

    assert len(set(await asyncio.gather(*map(start, range(4))))) == 1


async def test_a_sqlite_store_is_copied_whole(url, tmp_path):
    odd = "nul \x00 and 顧客"
    calls = [call(f"{n:04}", n, target=f"bank/{n % 7}") for n in range(2500)]
    calls += [call("dead", 0, name=odd, error=odd, dead=True)]
    async with opened(tmp_path / "shop.db") as source, opened(url) as target:
        lease = await source.acquire("shop", "first", 0)
        receipt = Receipt(ANN, odd, "f", b"r", 5.0)
        await source.commit(lease, [write(ANN, 0, receipts=(receipt,), schedule=tuple(calls))])
        await target.fill(source.scan(TABLES))
        assert await rows(target) == await rows(source)
        assert await due_ids(target, 99) == await due_ids(source, 99)
        assert await target.backlog("shop") == {"chat": Backlog(2500, 1)}
        assert await target.receipt(ANN, odd) == receipt


async def test_a_row_that_the_database_refuses_changes_nothing(url):
    async with opened(url) as store:
        lease = await store.acquire("shop", "first", LONG)
        await store.commit(lease, [schedule(call("1", 1))])
        with pytest.raises(StoreError, match="duplicate key") as refused:
            await store.commit(lease, [write(ANN, 0), Change("shop/b", schedule=(call("1", 1),))])
        assert (type(refused.value), await store.state(ANN)) == (StoreError, None)


def test_without_the_extra_the_error_names_it():
    program = """import sys; sys.modules["asyncpg"] = None
from unknot.storage.opening import store_at
store_at("postgresql://127.0.0.1/shop")"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert 'pip install ".[postgres]"' in said


async def test_the_command_moves_an_apps_state_keys_and_pending_calls(url, tmp_path):
    async def pay(store):
        async with Federation(store=store) as federation:
            shop = await federation.domain("shop")
            counter = await shop.spawn(Counter, "counter")
            await once(counter.add_tomorrow, key="later")()
            return await once(counter.add, key="first")(), await counter.add()

    assert await pay(tmp_path / "shop.db") == (1, 2)
    command = [sys.executable, "-m", "unknot", "store", tmp_path / "shop.db", "copy", url]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.returncode, PASSWORD in done.stdout + done.stderr) == (0, False), done.stderr
    assert await pay(url) == (1, 3)
    async with opened(url) as store:
        assert await store.backlog("shop") == {"counter": Backlog(1, 0)}
