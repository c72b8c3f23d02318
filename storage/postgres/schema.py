"""The tables and functions of a Postgres store, and the check that a database holds one.

All of them are in the schema `unknot`, so the database may hold other things. Each write of an
owner is one statement, so a process that freezes or is cut off never holds a lock.
"""

import asyncpg

from unknot.storage.store import SCHEMA_VERSION
from unknot.transport.errors import StoreError

# A function keeps its plans, and one made while a table was small would go on reading all of it.
_BY_INDEX = """SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan"""

# Keys, names and errors are UTF-8 in `bytea`, since `text` cannot hold a NUL.
_TABLES = """
CREATE TABLE unknot.version (version integer NOT NULL);
CREATE TABLE unknot.leases (
    domain text COLLATE "C" PRIMARY KEY, epoch bigint NOT NULL, holder text NOT NULL,
    expires float8 NOT NULL, last_commit bigint NOT NULL DEFAULT 0);
CREATE TABLE unknot.states (
    address text COLLATE "C" PRIMARY KEY, revision bigint NOT NULL,
    state_version bigint NOT NULL, data bytea NOT NULL) WITH (fillfactor = 70);
CREATE TABLE unknot.receipts (
    address text COLLATE "C", key bytea, fingerprint text NOT NULL, reply bytea NOT NULL,
    expires float8 NOT NULL, PRIMARY KEY (address, key));
CREATE INDEX receipts_by_expiry ON unknot.receipts (split_part(address, '/', 1), expires);
CREATE TABLE unknot.calls (
    id text COLLATE "C" PRIMARY KEY, sender text COLLATE "C" NOT NULL, name bytea,
    target text COLLATE "C" NOT NULL, method text NOT NULL, payload bytea NOT NULL,
    due float8 NOT NULL, every float8, send_at float8 NOT NULL, first_sent float8,
    attempts bigint NOT NULL, failures bigint NOT NULL, error bytea NOT NULL,
    dead boolean NOT NULL);
CREATE INDEX calls_in_order ON unknot.calls (dead, sender, target, due, id);
CREATE UNIQUE INDEX calls_by_name ON unknot.calls (sender, name) WHERE name IS NOT NULL;
CREATE TABLE unknot.queues (
    sender text COLLATE "C", target text COLLATE "C", domain text COLLATE "C" NOT NULL,
    head text COLLATE "C" NOT NULL, send_at float8 NOT NULL, PRIMARY KEY (sender, target));
CREATE INDEX queues_by_time ON unknot.queues (domain, send_at);
CREATE TABLE unknot.backlog (
    domain text COLLATE "C", kind text COLLATE "C", pending bigint NOT NULL,
    dead bigint NOT NULL, PRIMARY KEY (domain, kind));
"""

# `queues` holds the first pending call of each (sender, target), and `backlog` the counts by kind.
# Triggers keep both, so that neither question is answered by reading every call.
_TRIGGERS = f"""
CREATE FUNCTION unknot.index_calls() RETURNS trigger LANGUAGE plpgsql {_BY_INDEX} AS $$
DECLARE sign integer := TG_ARGV[0];
BEGIN
    DELETE FROM unknot.queues q USING (SELECT DISTINCT sender, target FROM changed) pair
        WHERE q.sender = pair.sender AND q.target = pair.target;
    INSERT INTO unknot.queues
        SELECT pair.sender, pair.target, split_part(pair.sender, '/', 1), head.id, head.send_at
        FROM (SELECT DISTINCT sender, target FROM changed) pair, LATERAL (
            SELECT id, send_at FROM unknot.calls c
            WHERE NOT c.dead AND c.sender = pair.sender AND c.target = pair.target
            ORDER BY due, id LIMIT 1) head;
    INSERT INTO unknot.backlog AS b
        SELECT split_part(sender, '/', 1), split_part(sender, '/', 2),
            sign * count(*) FILTER (WHERE NOT dead), sign * count(*) FILTER (WHERE dead)
        FROM changed GROUP BY 1, 2
        ON CONFLICT (domain, kind)
        DO UPDATE SET pending = b.pending + excluded.pending, dead = b.dead + excluded.dead;
    RETURN NULL;
END $$;
CREATE TRIGGER added AFTER INSERT ON unknot.calls REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION unknot.index_calls('1');
CREATE TRIGGER deleted AFTER DELETE ON unknot.calls REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION unknot.index_calls('-1');
"""

# The lock on the lease's row orders all that changes a domain. `number` rises with each commit of
# an epoch, so a commit that is sent again, or arrives late, is never applied twice.
_FUNCTIONS = f"""
CREATE FUNCTION unknot.commit(
    the_domain text, the_epoch bigint, number bigint, checked text[], revisions bigint[],
    forgotten text[], written unknot.states[], receipts unknot.receipts[], name_holders text[],
    names bytea[], scheduled unknot.calls[], updated unknot.calls[], finished text[]
) RETURNS text LANGUAGE plpgsql {_BY_INDEX} AS $$
DECLARE latest bigint; stale text;
BEGIN
    SELECT last_commit INTO latest FROM unknot.leases
        WHERE domain = the_domain AND epoch = the_epoch FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN 'lost'; END IF;
    IF latest = number THEN RETURN 'done'; END IF;
    IF latest > number THEN RETURN 'late'; END IF;
    SELECT c.address INTO stale FROM unnest(checked, revisions) c (address, revision)
        WHERE c.revision <> coalesce(
            (SELECT s.revision FROM unknot.states s WHERE s.address = c.address), 0) LIMIT 1;
    IF FOUND THEN RETURN 'conflict ' || stale; END IF;
    IF current_setting('synchronous_commit') = 'off' THEN  -- a reply promises that it is on disk
        SET LOCAL synchronous_commit = on;
    END IF;
    UPDATE unknot.leases SET last_commit = number WHERE domain = the_domain;
    IF forgotten <> '{{}}' THEN
        DELETE FROM unknot.states WHERE address = ANY (forgotten);
        DELETE FROM unknot.calls WHERE dead = ANY ('{{f,t}}') AND sender = ANY (forgotten);
    END IF;
    INSERT INTO unknot.states SELECT * FROM unnest(written) ON CONFLICT (address) DO UPDATE
        SET revision = excluded.revision, state_version = excluded.state_version,
            data = excluded.data;
    IF cardinality(receipts) > 0 THEN
        INSERT INTO unknot.receipts SELECT * FROM unnest(receipts) ON CONFLICT (address, key)
            DO UPDATE SET fingerprint = excluded.fingerprint, reply = excluded.reply,
                expires = excluded.expires;
    END IF;
    IF names <> '{{}}' THEN
        DELETE FROM unknot.calls c USING unnest(name_holders, names) n (sender, name)
            WHERE c.sender = n.sender AND c.name = n.name;
    END IF;
    IF cardinality(scheduled) > 0 THEN
        INSERT INTO unknot.calls SELECT * FROM unnest(scheduled);
    END IF;
    IF cardinality(updated) > 0 THEN PERFORM unknot.replace_calls(updated); END IF;
    IF finished <> '{{}}' THEN DELETE FROM unknot.calls WHERE id = ANY (finished); END IF;
    RETURN 'done';
END $$;

CREATE FUNCTION unknot.replace_calls(updated unknot.calls[]) RETURNS void
LANGUAGE plpgsql {_BY_INDEX} AS $$
DECLARE present text[];
BEGIN
    WITH gone AS (
        DELETE FROM unknot.calls c USING unnest(updated) u WHERE c.id = u.id RETURNING c.id)
    SELECT array_agg(id) INTO present FROM gone;
    INSERT INTO unknot.calls SELECT * FROM unnest(updated) u WHERE u.id = ANY (present);
END $$;

CREATE FUNCTION unknot.revive(letter unknot.calls) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM unknot.leases WHERE domain = split_part(letter.sender, '/', 1) FOR NO KEY UPDATE;
    PERFORM FROM unknot.calls WHERE id = letter.id AND dead;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM unknot.replace_calls(ARRAY[letter]);
    RETURN true;
END $$;

CREATE FUNCTION unknot.acquire(the_domain text, asker text, seconds float8)
RETURNS SETOF unknot.leases LANGUAGE plpgsql AS $$
DECLARE now float8 := extract(epoch FROM clock_timestamp());
BEGIN
    INSERT INTO unknot.leases VALUES (the_domain, 1, asker, now + seconds) ON CONFLICT DO NOTHING;
    UPDATE unknot.leases
        SET epoch = epoch + (holder <> asker)::integer, holder = asker, expires = now + seconds,
            last_commit = CASE WHEN holder = asker THEN last_commit ELSE 0 END
        WHERE domain = the_domain AND (holder = asker OR expires <= now);
    RETURN QUERY SELECT * FROM unknot.leases WHERE domain = the_domain;
END $$;
"""

_CONTENTS = """
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'unknot'), array(
    SELECT relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE nspname = 'unknot')"""
_CREATION_LOCK = int.from_bytes(b"unknot")


async def prepare(db: asyncpg.Connection, name: str, create: bool) -> None:
    """Refuse a schema that is not ours, and make it if there is none."""
    if await _has_tables(db, name):
        return
    if not create:
        raise StoreError(f"{name} has no tables in a schema `unknot`: it is not an unknot store")
    if (encoding := await db.fetchval("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{name} has the encoding {encoding}: create a database with UTF8")
    async with db.transaction(isolation="read_committed"):
        await db.execute("SELECT pg_advisory_xact_lock($1)", _CREATION_LOCK)
        if await _has_tables(db, name):  # another process was first
            return
        # Even `IF NOT EXISTS` needs a right that a user who was given the schema may lack.
        if not await db.fetchval(_CONTENTS):
            await db.execute("CREATE SCHEMA unknot")
        await db.execute(_TABLES + _TRIGGERS + _FUNCTIONS)
        await db.execute("INSERT INTO unknot.version VALUES ($1)", SCHEMA_VERSION)


async def _has_tables(db: asyncpg.Connection, name: str) -> bool:
    if not (tables := await db.fetchval(_CONTENTS, column=1)):
        return False
    if "version" not in tables:
        raise StoreError(
            f"the schema `unknot` in {name} holds another program's tables, so it is not an "
            "unknot store: give the store a database of its own"
        )
    if (version := await db.fetchval("SELECT version FROM unknot.version")) > SCHEMA_VERSION:
        raise StoreError(
            f"{name} was written by a later release of unknot (its schema is version {version}, "
            f"and this release knows {SCHEMA_VERSION}): upgrade unknot"
        )
    return True
