"""The tables of a SQLite store, and the check that a file is one.

`PRAGMA application_id` marks the file as ours, and `PRAGMA user_version` is the schema's version.
A file is checked before anything is written to it, its journal mode included.
"""

import contextlib
import sqlite3
import time

from unknot.core.errors import StoreError
from unknot.storage.rows import RUN_KEY, RUN_LOGS, RUNS
from unknot.storage.sqlite import connection
from unknot.storage.store import SCHEMA_VERSION, known_version

APPLICATION_ID = int.from_bytes(b"UNKN")

# `queues` holds the head of each (sender, target), and `backlog` the counts by kind. Triggers keep
# both, so that neither question is answered by reading every call.
_PLACE = "CASE WHEN aside THEN send_at ELSE due END"
_FIRST = f"""SELECT * FROM (
    SELECT sender, target, domain, destination, id, send_at, {_PLACE} AS place FROM calls
    WHERE sender = {{row}}.sender AND target = {{row}}.target AND dead = 0"""
_FIND_HEAD = f"""
    DELETE FROM queues WHERE sender = {{row}}.sender AND target = {{row}}.target;
    INSERT INTO queues SELECT sender, target, domain, destination, id, send_at FROM (
        {_FIRST} AND reminder = 0 ORDER BY due, id LIMIT 1) UNION ALL
        {_FIRST} AND reminder = 1 ORDER BY {_PLACE}, id LIMIT 1)) ORDER BY place, id LIMIT 1;"""
_COUNT = """
    INSERT INTO backlog VALUES ({row}.domain, {row}.kind, {sign}(1 - {row}.dead), {sign}{row}.dead)
        ON CONFLICT (domain, kind)
        DO UPDATE SET pending = pending + excluded.pending, dead = dead + excluded.dead;"""
_ADD, _SUBTRACT = _COUNT.format(row="new", sign="+"), _COUNT.format(row="old", sign="-")

_CALLS = (
    """CREATE TABLE calls (
        id TEXT PRIMARY KEY, sender TEXT NOT NULL, name TEXT, target TEXT NOT NULL,
        method TEXT NOT NULL, payload BLOB NOT NULL, due REAL NOT NULL, every REAL,
        send_at REAL NOT NULL, first_sent REAL, attempts INTEGER NOT NULL,
        failures INTEGER NOT NULL, error TEXT NOT NULL, dead INTEGER NOT NULL,
        domain TEXT NOT NULL, kind TEXT NOT NULL, destination TEXT NOT NULL,
        crashes INTEGER NOT NULL, reminder INTEGER NOT NULL, delay REAL, aside INTEGER NOT NULL,
        cron TEXT, zone TEXT)""",
    "CREATE INDEX calls_by_sender ON calls (dead, sender)",
    f"""CREATE INDEX runs_to_resume ON calls (domain)
        WHERE target = '{RUNS}' AND (dead = 1 OR send_at > 1e308)""",
    "CREATE UNIQUE INDEX calls_by_name ON calls (sender, name) WHERE name IS NOT NULL",
    "CREATE INDEX messages ON calls (dead, sender, target, due, id) WHERE reminder = 0",
    f"CREATE INDEX reminders ON calls (dead, sender, target, {_PLACE}, id) WHERE reminder = 1",
    """CREATE TABLE queues (
        sender TEXT NOT NULL, target TEXT NOT NULL, domain TEXT NOT NULL,
        destination TEXT NOT NULL, head TEXT NOT NULL, head_send_at REAL NOT NULL,
        PRIMARY KEY (sender, target)) WITHOUT ROWID""",
    "CREATE INDEX queues_by_time ON queues (domain, destination, head_send_at)",
    """CREATE TABLE backlog (
        domain TEXT NOT NULL, kind TEXT NOT NULL, pending INTEGER NOT NULL, dead INTEGER NOT NULL,
        PRIMARY KEY (domain, kind)) WITHOUT ROWID""",
    f"CREATE TRIGGER added AFTER INSERT ON calls BEGIN {_FIND_HEAD.format(row='new')} {_ADD} END",
    f"""CREATE TRIGGER changed AFTER UPDATE ON calls
        BEGIN {_FIND_HEAD.format(row="new")} {_SUBTRACT} {_ADD} END""",
    f"""CREATE TRIGGER deleted AFTER DELETE ON calls
        BEGIN {_FIND_HEAD.format(row="old")} {_SUBTRACT} END""",
)
_ENTRIES = (
    """CREATE TABLE entries (
        address TEXT NOT NULL, log TEXT NOT NULL, nth INTEGER NOT NULL,
        state_version INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (address, log, nth))""",
    f"""CREATE TRIGGER purged AFTER DELETE ON receipts WHEN old.key GLOB '{RUN_KEY}*' BEGIN
        DELETE FROM entries WHERE address = old.address
        AND log IN ({", ".join(f"'{log}' || old.key" for log in RUN_LOGS)}); END""",
)
_SCHEMA = (
    """CREATE TABLE leases (
        domain TEXT PRIMARY KEY, epoch INTEGER NOT NULL, holder TEXT NOT NULL,
        expires REAL NOT NULL, clock REAL NOT NULL DEFAULT 0, shares BLOB NOT NULL DEFAULT x'')""",
    """CREATE TABLE states (
        address TEXT PRIMARY KEY, revision INTEGER NOT NULL, state_version INTEGER NOT NULL,
        data BLOB NOT NULL)""",
    """CREATE TABLE receipts (
        address TEXT NOT NULL, key TEXT NOT NULL, fingerprint TEXT NOT NULL, reply BLOB NOT NULL,
        expires REAL NOT NULL, domain TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'done',
        PRIMARY KEY (address, key))""",
    "CREATE INDEX receipts_by_expiry ON receipts (domain, expires)",
    *_CALLS,
    *_ENTRIES,
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_PEER = "substr(target, 1, instr(target, '/') - 1)"
_REST = "substr(target || '/', length(domain) + 2)"
# Version 1 did not say which calls are reminders. One that has no name or beat, and is due already,
# is taken for a message.
_CALLS_OF_VERSION_1 = f"""SELECT *,
    CASE WHEN {_PEER} = domain THEN domain || '/' || substr({_REST}, 1, instr({_REST}, '/') - 1)
        ELSE {_PEER} END AS destination,
    0 AS crashes, name IS NOT NULL OR every IS NOT NULL OR due > strftime('%s') + 1 AS reminder,
    NULL AS delay, failures > 0 AS aside, NULL AS cron, NULL AS zone"""
VIEWS_OF_VERSION_1 = f"""
    CREATE TEMP VIEW calls AS {_CALLS_OF_VERSION_1} FROM main.calls;
    CREATE TEMP TABLE entries (address, log, nth, state_version, data);
    CREATE TEMP VIEW receipts AS SELECT *, 'done' AS status FROM main.receipts;"""
"""They let a connection read such a store without changing it."""
_FROM_VERSION_1 = (
    "ALTER TABLE leases ADD clock REAL NOT NULL DEFAULT 0",
    "ALTER TABLE leases ADD shares BLOB NOT NULL DEFAULT x''",
    "UPDATE leases SET epoch = epoch + 1, expires = 0",  # fences an owner that is only frozen
    "ALTER TABLE receipts ADD status TEXT NOT NULL DEFAULT 'done'",
    "CREATE TABLE calls_1 AS SELECT * FROM calls",
    *(f"DROP TABLE {table}" for table in ("calls", "queues", "backlog")),
    *_CALLS,
    f"INSERT INTO calls {_CALLS_OF_VERSION_1} FROM calls_1",
    "DROP TABLE calls_1",
    *_ENTRIES,
)


def prepare(db: sqlite3.Connection, name: str) -> None:
    """Make the schema in an empty file, or upgrade an earlier one."""
    use_write_ahead_log(db, name)
    with db:
        db.execute("BEGIN IMMEDIATE")
        if (version := version_of(db, name)) == SCHEMA_VERSION:  # another process was first
            return
        for statement in _FROM_VERSION_1 if version else _SCHEMA:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    if version:
        # Its free pages may hold old states, which `forget` could never reach.
        with contextlib.suppress(sqlite3.OperationalError):
            db.execute("VACUUM")
    connection.fold_log(db)  # on a full disk, the file could not grow to take the schema


def version_of(db: sqlite3.Connection, name: str) -> int:
    """The schema's version, or 0 for an empty file. It refuses a file that it cannot use."""
    application, version, objects = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, objects) != (0, 0, 0) and application != APPLICATION_ID:
        raise StoreError(
            f"{name} is another program's SQLite database, not an unknot store: "
            "give the store a file of its own"
        )
    return known_version(name, version)


def expiries(db: sqlite3.Connection) -> list[float]:
    rows = db.execute("SELECT expires FROM leases WHERE expires > ?", (time.time(),))
    return [expires for (expires,) in rows]


def use_write_ahead_log(db: sqlite3.Connection, name: str) -> None:
    """A new file has none, and nor has a copy that `VACUUM INTO` made."""
    # When two processes make one file together, this pragma can fail without waiting for the lock.
    deadline = time.monotonic() + connection.LOCK_SECONDS
    while True:
        try:
            (mode,) = db.execute("PRAGMA journal_mode = WAL").fetchone()
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    if mode != "wal":
        raise StoreError(f"SQLite cannot keep a write-ahead log for {name}: use a local disk")
