"""Bad input and bad luck with a SQLite file: each is named, and nothing is lost."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.world import passes
from unknot.core.errors import StoreError
from unknot.storage.lease import NodeLease
from unknot.storage.opening import store_at
from unknot.storage.rows import Change, Receipt, State
from unknot.storage.sqlite import connection, queries
from unknot.storage.store import StoreUnavailable
from unknot.storage.writer import Writer

pytestmark = pytest.mark.one_loop

URL = "postgresql://ann:secret@host/db"


def write(key, data=b"x", revision=0):
    return Change(f"shop/{key}", revision, state=State(f"shop/{key}", revision + 1, 1, data))


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def make(path):
    store = store_at(path)
    await store.open()
    await store.close()


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("name,price\n" * 50), "not a SQLite database"),
        (lambda path: path.write_text("x"), "not a SQLite database"),
        (lambda path: execute(path, "CREATE TABLE states (a)"), "another program's"),
    ],
)
async def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, spoil, cause):
    spoil(path := tmp_path / "shop.db")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=f"shop.db is .*{cause}"):
        await make(path)
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["shop.db"]


async def test_a_later_schema_is_refused_untouched(tmp_path):
    await make(path := tmp_path / "shop.db")
    execute(path, "PRAGMA user_version = 3")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"later release.*version 3.*upgrade"):
        await make(path)
    assert path.read_bytes() == before


async def test_a_file_that_was_cut_short_is_called_damaged(tmp_path):
    await make(path := tmp_path / "shop.db")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(StoreError, match="damaged"):
        await make(path)


async def test_a_path_that_leads_nowhere_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"the folder .*absent does not exist"):
        await make(tmp_path / "absent" / "shop.db")
    with pytest.raises(StoreError, match="it is a folder"):
        await make(tmp_path)
    with pytest.raises(StoreError, match="no such file"):
        await store_at(tmp_path / "shop.db").open(create=False)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["my shop?mode=ro#1 %41.db", "店.db", "file:shop.db"])
async def test_any_file_name_is_taken_literally(tmp_path, name):
    await make(tmp_path / name)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "location", ["", ":memory:", "mysql://ann:secret@host/db", 5, Path(URL), f" {URL}", f'"{URL}"']
)
def test_what_is_no_store_is_refused(location):
    with pytest.raises((TypeError, ValueError), match="a store") as caught:
        store_at(location)
    assert "secret" not in str(caught.value)


AS_ANOTHER_USER = """
import asyncio, os, tempfile
from unknot.storage.sqlite import SqliteStore

async def use(path):
    store = SqliteStore(path)
    try:
        await store.open()
        await store.acquire("shop", "me", 0)
    except Exception as error:
        print(type(error).__name__, error)
    await store.close()

async def main():
    await use(os.devnull + "/imports/everything/first")
    if os.getuid() == 0:  # permissions do not bind root
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as folder:
        await use(folder + "/old.db")
        os.chmod(folder, 0o555)
        await use(folder + "/new.db")
        await use(folder + "/old.db")
        os.chmod(folder, 0o755)
        os.chmod(folder + "/old.db", 0o444)
        await use(folder + "/old.db")

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX permissions")
def test_a_read_only_folder_or_file_is_named():
    _, new, old, file = run_python(AS_ANOTHER_USER).splitlines()
    assert "the folder" in new
    assert "is read-only" in new
    assert "the folder" in old
    assert "the file is read-only" in file


async def test_a_full_disk_fails_only_what_does_not_fit(tmp_path):
    store = store_at(tmp_path / "shop.db")
    await store.open()
    # SQLite reports its own limit on pages as it does a full disk.
    await store._writer.run(lambda db: db.execute("PRAGMA max_page_count = 40").fetchall())
    owner = Writer(NodeLease(store, "shop"))
    await owner.lease.acquire()
    running = asyncio.create_task(owner.run())
    small, large = await asyncio.gather(
        owner.commit(write("small")), owner.commit(write("large", bytes(1 << 20)))
    )
    assert small is None
    assert "disk" in str(large)
    assert "is full" in store.away
    assert await owner.commit(write("small", b"y", 1)) is None
    assert store.away is None
    assert await store.state("shop/large") is None
    running.cancel()
    await store.close()


async def test_a_disk_that_only_the_log_has_filled_is_freed(tmp_path, monkeypatch):
    def commit_on_a_small_disk(*args, commit=queries.commit):
        if (tmp_path / "shop.db-wal").stat().st_size > 50_000:
            full = sqlite3.OperationalError()
            full.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise full
        commit(*args)

    monkeypatch.setattr(queries, "commit", commit_on_a_small_disk)
    store = store_at(tmp_path / "shop.db")
    await store.open()
    lease = await store.acquire("shop", "me", 9)
    for revision in range(20):
        await store.commit(lease, [write("ann", bytes([revision]) * 9000, revision)])
    assert (await store.state("shop/ann")).revision == 20
    await store.close()


OVER_A_QUOTA = """
import asyncio, resource, sys
from unknot.storage.rows import Change, Receipt, State
from unknot.storage.sqlite import SqliteStore

async def main():
    store = SqliteStore(sys.argv[1])
    await store.open()
    lease = await store.acquire("shop", "me", 9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
    try:
        for kept in range(99):
            state = State("shop/a", kept + 1, 1, bytes([kept]) * 9000)
            await store.commit(lease, [Change("shop/a", kept, state=state)])
    except Exception as error:
        print(kept, error)
    await store.close()

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it uses a POSIX limit")
def test_a_write_that_the_system_refuses_loses_nothing_confirmed(tmp_path):
    kept, message = run_python(OVER_A_QUOTA, tmp_path / "shop.db").split(" ", 1)
    assert "not full" in message
    assert execute(tmp_path / "shop.db", "SELECT revision FROM states") == [(int(kept),)]
    assert execute(tmp_path / "shop.db", "PRAGMA integrity_check") == [("ok",)]


async def test_a_locked_file_is_named_and_does_not_block_the_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_SECONDS", 0.2)
    store = store_at(tmp_path / "shop.db")
    await store.open()
    lease = await store.acquire("shop", "me", 9)
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        commit = asyncio.create_task(store.commit(lease, [write("a")]))
        assert await store.state("shop/a") is None
        with pytest.raises(StoreUnavailable, match="locked by another process"):
            await commit
    await store.commit(lease, [write("a")])
    await store.close()


async def test_waits_for_a_lock_do_not_add_up_and_resume_once_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_SECONDS", 0.2)
    await (store := store_at(tmp_path / "shop.db")).open()
    leases = [await store.acquire(f"d{n}", "me", 99) for n in range(100)]
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with asyncio.timeout(10):  # in turn, they would wait for 20 s
            for lease in leases:
                with pytest.raises(StoreUnavailable, match="locked by another process"):
                    await store.renew(lease, 99)
                await store.acquire(lease.domain, "a standby", 9)  # it only reads
        other.rollback()
        await store.renew(leases[0], 99)
        other.execute("BEGIN IMMEDIATE")
        began = time.monotonic()
        with pytest.raises(StoreUnavailable, match="locked by another process"):
            await store.renew(leases[0], 99)
        assert time.monotonic() - began > 0.15
    await store.close()


async def test_a_copy_with_no_log_gets_one_or_is_called_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_SECONDS", 0.2)
    await make(tmp_path / "shop.db")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("VACUUM INTO ?", (str(copy := tmp_path / "copy.db"),))
    with closing(sqlite3.connect(copy, isolation_level=None)) as other:
        assert other.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        other.execute("BEGIN")
        other.execute("SELECT * FROM states").fetchall()
        with pytest.raises(StoreUnavailable, match="locked by another process"):
            await asyncio.wait_for(make(copy), 5)
    await make(copy)
    assert execute(copy, "PRAGMA journal_mode") == [("wal",)]


async def test_too_old_a_sqlite_is_named_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.22.0")
    with pytest.raises(StoreError, match=r"needs SQLite 3\.24\.0 or later.* has 3\.22\.0"):
        await make(tmp_path / "shop.db")
    assert os.listdir(tmp_path) == []


async def test_every_commit_is_synced_to_a_write_ahead_log(tmp_path):
    store = store_at(tmp_path / "shop.db")
    await store.open()
    settings = "SELECT * FROM pragma_synchronous, pragma_journal_mode"
    assert await store._writer.run(lambda db: db.execute(settings).fetchone()) == (2, "wal")
    await store.close()


async def test_many_may_create_one_file_together(tmp_path):
    await asyncio.gather(*(make(tmp_path / "shop.db") for _ in range(8)))
    assert execute(tmp_path / "shop.db", "PRAGMA user_version") == [(2,)]


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be moved there")
async def test_no_commit_is_confirmed_to_a_file_that_has_gone(tmp_path):
    store = store_at(path := tmp_path / "shop.db")
    await store.open()
    lease = await store.acquire("shop", "me", 9)
    path.rename(tmp_path / "elsewhere")
    for _ in ("missing", "replaced"):
        with pytest.raises(StoreUnavailable, match="deleted, moved or replaced"):
            await store.commit(lease, [write("a")])
        path.touch()
    (tmp_path / "elsewhere").rename(path)
    await store.commit(lease, [write("a")])
    await store.close()


async def test_a_change_that_follows_a_commit_at_once_joins_those_that_waited(tmp_path):
    store = store_at(tmp_path / "shop.db")
    await store.open()
    owner = Writer(NodeLease(store, "shop"))
    await owner.lease.acquire()
    running = asyncio.create_task(owner.run())
    with closing(sqlite3.connect(tmp_path / "shop.db")) as other:
        other.execute("BEGIN IMMEDIATE")  # keeps the first commit from ending
        first = owner.commit(write("a"))
        await passes()
        waited = owner.commit(write("b"))
    await first
    followed = owner.commit(write("c"))
    await waited
    assert followed.done()
    running.cancel()
    await asyncio.wait([running])
    await store.close()


async def test_what_is_forgotten_leaves_the_file_and_its_log(tmp_path):
    await (store := store_at(tmp_path / "shop.db")).open()
    lease, secret = await store.acquire("shop", "me", 9), b"a diagnosis"
    receipt = Receipt("shop/ann", "k", "f", secret, 1e12)
    for revision in range(3):
        state = State("shop/ann", revision + 1, 1, secret * 1000 * (3 - revision))
        await store.commit(lease, [Change("shop/ann", revision, state=state, receipts=(receipt,))])
    assert any(secret in file.read_bytes() for file in tmp_path.iterdir())
    await store.commit(lease, [Change("shop/ann", 3, forget=True)])
    assert not any(secret in file.read_bytes() for file in tmp_path.iterdir())
    await store.close()
