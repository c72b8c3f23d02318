"""The tables and functions of a Postgres store, and the check that a database holds one.

All of them are in the schema `unknot`, so the database may hold other things. Each write of an
owner is one statement, so a process that freezes or is cut off never holds a lock.
"""

import asyncpg

from unknot.core.errors import StoreError
from unknot.storage.rows import RUNS
from unknot.storage.store import SCHEMA_VERSION, known_version, wait_until_unused

# A function keeps its plans, and one made while a table was small would go on reading all of it.
_BY_INDEX = """SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan"""

ON_PRIMARY = "(SELECT CASE WHEN pg_is_in_recovery() THEN pg_current_xact_id() END) IS NULL"
"""A condition that is true, or fails as a write on a replica does. Reads need it, since a pooler
can put another server behind a connection that stays open."""
NO_TIME_LIMITS = (
    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
)
"""For work that grows with the store, and that a role's limits would therefore always cut off."""

# Keys, names and errors are UTF-8 in `bytea`, since `text` cannot hold a NUL.
_TABLES = """
CREATE TABLE unknot.version (version integer NOT NULL);
CREATE TABLE unknot.leases (
    domain text COLLATE "C" PRIMARY KEY, epoch bigint NOT NULL, holder text NOT NULL,
    expires float8 NOT NULL, clock float8 NOT NULL DEFAULT 0, shares bytea NOT NULL DEFAULT '',
    last_commit bigint NOT NULL DEFAULT 0);
CREATE TABLE unknot.states (
    address text COLLATE "C" PRIMARY KEY, revision bigint NOT NULL,
    state_version bigint NOT NULL, data bytea NOT NULL) WITH (fillfactor = 70);
CREATE TABLE unknot.receipts (
    address text COLLATE "C", key bytea, fingerprint text NOT NULL, reply bytea NOT NULL,
    expires float8 NOT NULL, status text NOT NULL DEFAULT 'done', PRIMARY KEY (address, key));
CREATE INDEX receipts_by_expiry ON unknot.receipts (split_part(address, '/', 1), expires);
"""
_PLACE = "(CASE WHEN aside THEN send_at ELSE due END)"
_CALLS = f"""
CREATE TABLE unknot.calls (
    id text COLLATE "C" PRIMARY KEY, sender text COLLATE "C" NOT NULL, name bytea,
    target text COLLATE "C" NOT NULL, method text NOT NULL, payload bytea NOT NULL,
    due float8 NOT NULL, every float8, send_at float8 NOT NULL, first_sent float8,
    attempts bigint NOT NULL, failures bigint NOT NULL, error bytea NOT NULL,
    dead boolean NOT NULL, crashes bigint NOT NULL, reminder boolean NOT NULL, delay float8,
    aside boolean NOT NULL, cron text, zone text);
CREATE INDEX calls_by_sender ON unknot.calls (dead, sender);
CREATE INDEX messages ON unknot.calls (dead, sender, target, due, id) WHERE NOT reminder;
CREATE INDEX reminders ON unknot.calls (dead, sender, target, {_PLACE}, id) WHERE reminder;
CREATE INDEX runs_to_resume ON unknot.calls (split_part(sender, '/', 1))
    WHERE target = '{RUNS}' AND (dead OR send_at = 'infinity');
CREATE TABLE unknot.entries (
    address text COLLATE "C", log text COLLATE "C", nth bigint, state_version bigint NOT NULL,
    data bytea NOT NULL, PRIMARY KEY (address, log, nth));
CREATE UNIQUE INDEX calls_by_name ON unknot.calls (sender, name) WHERE name IS NOT NULL;
CREATE TABLE unknot.queues (
    sender text COLLATE "C", target text COLLATE "C", domain text COLLATE "C" NOT NULL,
    destination text COLLATE "C" NOT NULL, head text COLLATE "C" NOT NULL,
    send_at float8 NOT NULL, PRIMARY KEY (sender, target));
CREATE INDEX queues_by_time ON unknot.queues (domain, destination, send_at);
CREATE TABLE unknot.backlog (
    domain text COLLATE "C", kind text COLLATE "C", node text COLLATE "C",
    pending bigint NOT NULL, dead bigint NOT NULL, PRIMARY KEY (domain, kind, node));
"""

# `queues` holds the head of each (sender, target), and `backlog` the counts by kind. Triggers keep
# both, so that neither question is answered by reading every call. Each node counts in rows of its
# own, or their commits would wait for each other's syncs.
_FIRST = f"""SELECT id, send_at, {_PLACE} AS place FROM unknot.calls c
    WHERE NOT c.dead AND c.sender = pair.sender AND c.target = pair.target"""
_TRIGGERS = f"""
CREATE FUNCTION unknot.index_calls() RETURNS trigger LANGUAGE plpgsql {_BY_INDEX} AS $$
DECLARE sign integer := TG_ARGV[0];
BEGIN
    DELETE FROM unknot.queues q USING (SELECT DISTINCT sender, target FROM changed) pair
        WHERE q.sender = pair.sender AND q.target = pair.target;
    INSERT INTO unknot.queues
        SELECT pair.sender, pair.target, own,
            CASE WHEN peer = own THEN own || '/' || split_part(pair.target, '/', 2) ELSE peer END,
            head.id, head.send_at
        FROM (
            SELECT DISTINCT sender, target, split_part(sender, '/', 1) AS own,
                split_part(target, '/', 1) AS peer FROM changed) pair, LATERAL (
            ({_FIRST} AND NOT reminder ORDER BY due, id LIMIT 1) UNION ALL
            ({_FIRST} AND reminder ORDER BY place, id LIMIT 1) ORDER BY place, id LIMIT 1) head;
    INSERT INTO unknot.backlog AS b
        SELECT split_part(sender, '/', 1), split_part(sender, '/', 2),
            coalesce(current_setting('unknot.node', true), ''),
            sign * count(*) FILTER (WHERE NOT dead), sign * count(*) FILTER (WHERE dead)
        FROM changed GROUP BY 1, 2
        ON CONFLICT (domain, kind, node)
        DO UPDATE SET pending = b.pending + excluded.pending, dead = b.dead + excluded.dead;
    RETURN NULL;
END $$;
CREATE TRIGGER added AFTER INSERT ON unknot.calls REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION unknot.index_calls('1');
CREATE TRIGGER deleted AFTER DELETE ON unknot.calls REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION unknot.index_calls('-1');
"""

_IS_IN = """(partitions IS NULL
    OR get_byte(sha256(convert_to(sender, 'UTF8')), 0) = ANY (partitions))"""
_AS_NODE = "PERFORM set_config('unknot.node', split_part({}, '~', 2), true)"
_OF_DOMAIN = "(domain = {0} OR domain BETWEEN {0} || '~' AND {0} || '~~')"
LEASES = f"SELECT * FROM unknot.leases WHERE {_OF_DOMAIN.format('$1')} AND {ON_PRIMARY}"

# The lock on the lease's row orders all that a node changes. `number` rises with each commit of
# an epoch, so a commit that is sent again, or arrives late, is never applied twice.
_FUNCTIONS = f"""
CREATE FUNCTION unknot.commit(
    the_domain text, the_epoch bigint, number bigint, checked text[], revisions bigint[],
    forgotten text[], written unknot.states[], receipts unknot.receipts[], name_holders text[],
    names bytea[], scheduled unknot.calls[], updated unknot.calls[], finished text[],
    drop_holders text[], drop_logs text[], drop_ends bigint[], added unknot.entries[]
) RETURNS text LANGUAGE plpgsql {_BY_INDEX} AS $$
DECLARE latest bigint; stale text;
BEGIN
    -- A reply promises that it is on disk, and on any synchronous replica. That goes for a repeat
    -- too, whose first try may have been cancelled as it waited: the row's lock is a write.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT last_commit INTO latest FROM unknot.leases
        WHERE domain = the_domain AND epoch = the_epoch FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN 'lost'; END IF;
    IF latest = number THEN RETURN 'done'; END IF;
    IF latest > number THEN RETURN 'late'; END IF;
    SELECT c.address INTO stale FROM unnest(checked, revisions) c (address, revision)
        WHERE c.revision <> coalesce(
            (SELECT s.revision FROM unknot.states s WHERE s.address = c.address), 0) LIMIT 1;
    IF FOUND THEN RETURN 'conflict ' || stale; END IF;
    UPDATE unknot.leases SET last_commit = number WHERE domain = the_domain;
    {_AS_NODE.format("the_domain")};
    IF forgotten <> '{{}}' THEN
        DELETE FROM unknot.states WHERE address = ANY (forgotten);
        DELETE FROM unknot.entries WHERE address = ANY (forgotten);
        DELETE FROM unknot.calls WHERE dead = ANY ('{{f,t}}') AND sender = ANY (forgotten);
        UPDATE unknot.receipts SET fingerprint = '', reply = '', status = 'forgotten'
            WHERE address = ANY (forgotten) AND length(reply) > 0;
    END IF;
    INSERT INTO unknot.states SELECT * FROM unnest(written) ON CONFLICT (address) DO UPDATE
        SET revision = excluded.revision, state_version = excluded.state_version,
            data = excluded.data;
    IF cardinality(receipts) > 0 THEN
        INSERT INTO unknot.receipts SELECT * FROM unnest(receipts) ON CONFLICT (address, key)
            DO UPDATE SET fingerprint = excluded.fingerprint, reply = excluded.reply,
                expires = excluded.expires, status = excluded.status;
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
    IF drop_logs <> '{{}}' THEN
        DELETE FROM unknot.entries e
            USING unnest(drop_holders, drop_logs, drop_ends) d (address, log, before)
            WHERE e.address = d.address AND e.log = d.log AND e.nth < d.before;
    END IF;
    IF cardinality(added) > 0 THEN
        INSERT INTO unknot.entries SELECT * FROM unnest(added) ON CONFLICT (address, log, nth)
            DO UPDATE SET state_version = excluded.state_version, data = excluded.data;
    END IF;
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

CREATE FUNCTION unknot.resume_runs(node text, partitions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE run unknot.calls; runs unknot.calls[] := '{{}}';
BEGIN
    PERFORM FROM unknot.leases WHERE domain = node FOR NO KEY UPDATE;
    IF NOT FOUND AND partitions IS NOT NULL THEN RETURN; END IF;
    {_AS_NODE.format("node")};
    FOR run IN DELETE FROM unknot.calls WHERE split_part(sender, '/', 1) = split_part(node, '~', 1)
        AND target = '{RUNS}' AND (dead OR send_at = 'infinity') AND {_IS_IN} RETURNING *
    LOOP
        run.send_at := run.due; run.dead := false; runs := runs || run;
    END LOOP;
    INSERT INTO unknot.calls SELECT * FROM unnest(runs);
END $$;

CREATE FUNCTION unknot.revive(letter unknot.calls) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE own text := split_part(letter.sender, '/', 1);
BEGIN
    PERFORM FROM unknot.leases WHERE {_OF_DOMAIN.format("own")} ORDER BY domain FOR NO KEY UPDATE;
    PERFORM FROM unknot.calls WHERE id = letter.id AND dead;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM unknot.replace_calls(ARRAY[letter]);
    RETURN true;
END $$;

CREATE FUNCTION unknot.discard(own text, letter text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM unknot.leases WHERE {_OF_DOMAIN.format("own")} ORDER BY domain FOR NO KEY UPDATE;
    DELETE FROM unknot.calls WHERE id = letter AND dead;
    RETURN FOUND;
END $$;

-- The recursion steps through the index from one destination to the next.
CREATE FUNCTION unknot.due(
    the_domain text, now float8, total integer, usual integer, destinations text[],
    rooms integer[], senders text[], targets text[], bytes bigint, partitions integer[],
    OUT ready unknot.calls[], OUT later float8
) LANGUAGE plpgsql STABLE {_BY_INDEX} AS $$
BEGIN
    WITH RECURSIVE places (place) AS (
        SELECT min(destination) FROM unknot.queues WHERE domain = the_domain UNION ALL
        SELECT (SELECT min(destination) FROM unknot.queues
            WHERE domain = the_domain AND destination > place)
        FROM places WHERE place IS NOT NULL
    ), heads AS (
        SELECT head, send_at, (SELECT length(payload) FROM unknot.calls WHERE id = head) AS size
        FROM places, LATERAL (
            SELECT head, send_at FROM unknot.queues
            WHERE domain = the_domain AND destination = place AND send_at <= now AND {_IS_IN}
            AND (sender, target) NOT IN (SELECT * FROM unnest(senders, targets))
            ORDER BY send_at LIMIT coalesce(rooms[array_position(destinations, place)], usual)
        ) each_place ORDER BY send_at LIMIT total)
    SELECT array(
        SELECT (SELECT c FROM unknot.calls c WHERE id = head) FROM (
            SELECT *, sum(size) OVER (ORDER BY send_at, head) - size AS ahead FROM heads) sized
        WHERE ahead < bytes ORDER BY send_at, head
    ), (SELECT min((
        SELECT min(send_at) FROM unknot.queues
        WHERE domain = the_domain AND destination = place AND send_at > now AND {_IS_IN}))
        FROM places)
    INTO ready, later WHERE {ON_PRIMARY};
END $$;

CREATE FUNCTION unknot.reshare(next unknot.leases, nodes text[], expiries float8[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF next.epoch = 1 THEN
        INSERT INTO unknot.leases VALUES (next.domain, 0, '', 0) ON CONFLICT DO NOTHING;
    END IF;
    PERFORM FROM unknot.leases WHERE domain = next.domain AND epoch = next.epoch - 1 FOR UPDATE;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM FROM unknot.leases WHERE domain = ANY (nodes) ORDER BY domain FOR UPDATE;
    PERFORM FROM unknot.leases l JOIN unnest(nodes, expiries) seen (node, expires)
        ON l.domain = seen.node AND l.expires <> seen.expires;
    IF FOUND THEN RETURN false; END IF;
    DELETE FROM unknot.leases WHERE domain = ANY (nodes);
    UPDATE unknot.leases SET epoch = next.epoch, holder = next.holder, expires = next.expires,
        clock = next.clock, shares = next.shares, last_commit = 0 WHERE domain = next.domain;
    WITH gone AS (
        DELETE FROM unknot.backlog WHERE domain = next.domain
        AND domain || '~' || node = ANY (nodes) RETURNING *)
    INSERT INTO unknot.backlog AS b
        SELECT domain, kind, '', sum(pending), sum(dead) FROM gone GROUP BY 1, 2
        ON CONFLICT (domain, kind, node)
        DO UPDATE SET pending = b.pending + excluded.pending, dead = b.dead + excluded.dead;
    RETURN true;
END $$;

CREATE FUNCTION unknot.acquire(the_domain text, asker text, seconds float8, lapsed float8)
RETURNS SETOF unknot.leases LANGUAGE plpgsql AS $$
DECLARE now float8 := extract(epoch FROM clock_timestamp());
BEGIN
    INSERT INTO unknot.leases VALUES (the_domain, 1, asker, now + seconds) ON CONFLICT DO NOTHING;
    UPDATE unknot.leases
        SET epoch = epoch + (holder <> asker)::integer, holder = asker, expires = now + seconds,
            last_commit = CASE WHEN holder = asker THEN last_commit ELSE 0 END
        WHERE domain = the_domain AND (holder = asker OR expires <= now OR expires = lapsed);
    RETURN QUERY SELECT * FROM unknot.leases WHERE domain = the_domain;
END $$;
"""

_CONTENTS = """
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'unknot'), array(
    SELECT relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE nspname = 'unknot')"""
_CREATION_LOCK = int.from_bytes(b"unknot")


# Version 1 did not say which calls are reminders. One that has no name or beat, and is due already,
# is taken for a message.
_CALLS_OF_VERSION_1 = """SELECT *, 0,
    name IS NOT NULL OR every IS NOT NULL OR due > extract(epoch FROM now()), NULL, failures > 0,
    NULL, NULL"""
VIEWS_OF_VERSION_1 = {
    "calls": f"({_CALLS_OF_VERSION_1} FROM unknot.calls) calls",
    "entries": "(SELECT address, '' AS log, 0 AS nth FROM unknot.states WHERE false) entries",
    "leases": "(SELECT domain, epoch, holder, expires FROM unknot.leases) leases",
}
"""What to read in place of these tables, to read such a store without changing it."""
# The epoch fences an owner that is only frozen.
_FROM_VERSION_1 = f"""
ALTER TABLE unknot.leases DROP last_commit, ADD clock float8 NOT NULL DEFAULT 0,
    ADD shares bytea NOT NULL DEFAULT '', ADD last_commit bigint NOT NULL DEFAULT 0;
UPDATE unknot.leases SET epoch = epoch + 1, expires = 0;
ALTER TABLE unknot.receipts ADD status text NOT NULL DEFAULT 'done';
DROP FUNCTION unknot.commit, unknot.replace_calls, unknot.revive, unknot.acquire;
CREATE TABLE unknot.calls_1 AS SELECT * FROM unknot.calls;
DROP TABLE unknot.calls, unknot.queues, unknot.backlog;
DROP FUNCTION unknot.index_calls;
{_CALLS} {_TRIGGERS} {_FUNCTIONS}
INSERT INTO unknot.calls {_CALLS_OF_VERSION_1} FROM unknot.calls_1;
DROP TABLE unknot.calls_1;
DELETE FROM unknot.version;
"""
_EXPIRIES = """SELECT array(
    SELECT expires FROM unknot.leases WHERE expires > extract(epoch FROM clock_timestamp()))"""


async def prepare(db: asyncpg.Connection, name: str) -> None:
    """Make the schema if there is none, and upgrade an earlier one."""
    if (version := await version_of(db, name)) == SCHEMA_VERSION:
        return
    if version:
        await wait_until_unused(name, lambda: db.fetchval(_EXPIRIES))
    elif (encoding := await db.fetchval("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{name} has the encoding {encoding}: create a database with UTF8")
    async with db.transaction(isolation="read_committed"):
        await db.execute(NO_TIME_LIMITS)
        await db.execute("SELECT pg_advisory_xact_lock($1)", _CREATION_LOCK)
        if (version := await version_of(db, name)) == SCHEMA_VERSION:  # another process was first
            return
        # Even `IF NOT EXISTS` needs a right that a user who was given the schema may lack.
        if not await db.fetchval(_CONTENTS):
            await db.execute("CREATE SCHEMA unknot")
        await db.execute(_FROM_VERSION_1 if version else _TABLES + _CALLS + _TRIGGERS + _FUNCTIONS)
        await db.execute("INSERT INTO unknot.version VALUES ($1)", SCHEMA_VERSION)


async def version_of(db: asyncpg.Connection, name: str) -> int:
    """The schema's version, or 0 if there is none. It refuses a schema that is not ours."""
    if not (tables := await db.fetchval(_CONTENTS, column=1)):
        return 0
    if "version" not in tables:
        raise StoreError(
            f"the schema `unknot` in {name} holds another program's tables, so it is not an "
            "unknot store: give the store a database of its own"
        )
    return known_version(name, await db.fetchval("SELECT version FROM unknot.version"))
