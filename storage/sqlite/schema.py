"""The tables of a SQLite store, and the check that a file is one.

`PRAGMA application_id` marks the file as ours, and `PRAGMA user_version` is the schema's version.
A file is checked before anything is written to it, its journal mode included.
"""

import sqlite3
import time

from unknot.storage.sqlite.connection import fold_log
from unknot.storage.store import SCHEMA_VERSION
from unknot.transport.errors import StoreError

APPLICATION_ID = int.from_bytes(b"UNKN")

# `queues` holds the first pending call of each (sender, target), and `backlog` the counts by kind.
# Triggers keep both, so that neither question is answered by reading every call.
_FIND_HEAD = """
    DELETE FROM queues WHERE sender = {row}.sender AND target = {row}.target;
    INSERT INTO queues SELECT sender, target, domain, id, send_at FROM calls
        WHERE sender = {row}.sender AND target = {row}.target AND dead = 0
        ORDER BY due, id LIMIT 1;"""
_COUNT = """
    INSERT INTO backlog VALUES ({row}.domain, {row}.kind, {sign}(1 - {row}.dead), {sign}{row}.dead)
        ON CONFLICT (domain, kind)
        DO UPDATE SET pending = pending + excluded.pending, dead = dead + excluded.dead;"""
_ADD, _SUBTRACT = _COUNT.format(row="new", sign="+"), _COUNT.format(row="old", sign="-")

_STATEMENTS = (
    """CREATE TABLE leases (
        domain TEXT PRIMARY KEY, epoch INTEGER NOT NULL, holder TEXT NOT NULL,
        expires REAL NOT NULL)""",
    """CREATE TABLE states (
        address TEXT PRIMARY KEY, revision INTEGER NOT NULL, state_version INTEGER NOT NULL,
        data BLOB NOT NULL)""",
    """CREATE TABLE receipts (
        address TEXT NOT NULL, key TEXT NOT NULL, fingerprint TEXT NOT NULL, reply BLOB NOT NULL,
        expires REAL NOT NULL, domain TEXT NOT NULL, PRIMARY KEY (address, key))""",
    "CREATE INDEX receipts_by_expiry ON receipts (domain, expires)",
    """CREATE TABLE calls (
        id TEXT PRIMARY KEY, sender TEXT NOT NULL, name TEXT, target TEXT NOT NULL,
        method TEXT NOT NULL, payload BLOB NOT NULL, due REAL NOT NULL, every REAL,
        send_at REAL NOT NULL, first_sent REAL, attempts INTEGER NOT NULL,
        failures INTEGER NOT NULL, error TEXT NOT NULL, dead INTEGER NOT NULL,
        domain TEXT NOT NULL, kind TEXT NOT NULL)""",
    "CREATE INDEX calls_in_order ON calls (dead, sender, target, due, id)",
    "CREATE UNIQUE INDEX calls_by_name ON calls (sender, name) WHERE name IS NOT NULL",
    """CREATE TABLE queues (
        sender TEXT NOT NULL, target TEXT NOT NULL, domain TEXT NOT NULL, head TEXT NOT NULL,
        head_send_at REAL NOT NULL, PRIMARY KEY (sender, target)) WITHOUT ROWID""",
    "CREATE INDEX queues_by_time ON queues (domain, head_send_at)",
    """CREATE TABLE backlog (
        domain TEXT NOT NULL, kind TEXT NOT NULL, pending INTEGER NOT NULL, dead INTEGER NOT NULL,
        PRIMARY KEY (domain, kind)) WITHOUT ROWID""",
    f"CREATE TRIGGER added AFTER INSERT ON calls BEGIN {_FIND_HEAD.format(row='new')} {_ADD} END",
    f"""CREATE TRIGGER changed AFTER UPDATE ON calls
        BEGIN {_FIND_HEAD.format(row="new")} {_SUBTRACT} {_ADD} END""",
    f"""CREATE TRIGGER deleted AFTER DELETE ON calls
        BEGIN {_FIND_HEAD.format(row="old")} {_SUBTRACT} END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


def prepare(db: sqlite3.Connection, name: str, create: bool) -> None:
    """Refuse a file that is not ours, and make the schema in an empty one."""
    if _has_schema(db, name):
        return
    if not create:
        raise StoreError(f"{name} is empty: it is not an unknot store")
    _use_write_ahead_log(db)
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _has_schema(db, name):  # another process may have been first
            for statement in _STATEMENTS:
                db.execute(statement)
    fold_log(db)  # on a disk that has filled up, the file could not grow to take the schema


def _has_schema(db: sqlite3.Connection, name: str) -> bool:
    application, version, objects = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, objects) == (0, 0, 0):
        return False
    if application != APPLICATION_ID:
        raise StoreError(
            f"{name} is another program's SQLite database, not an unknot store: "
            "give the store a file of its own"
        )
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"{name} was written by a later release of unknot (its schema is version {version}, "
            f"and this release knows {SCHEMA_VERSION}): upgrade unknot"
        )
    return True


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    # When two processes make one file together, this pragma can fail without waiting for the lock.
    for tries_left in reversed(range(50)):
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchone()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                raise
            time.sleep(0.02)
