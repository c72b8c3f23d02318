"""What every store must do."""

import asyncio
import math
import random

import pytest
from msgspec.structs import replace

from unknot.core.errors import StoreError
from unknot.storage.rows import (
    HELD,
    PAGE_ROWS,
    RUNS,
    TABLES,
    Backlog,
    Change,
    Entry,
    Lease,
    Receipt,
    Room,
    ScheduledCall,
    State,
)
from unknot.storage.store import Conflict, LeaseLost

pytestmark = pytest.mark.one_loop

ANN, BOB = "shop/chat/ann", "shop/chat/bob"
LONG = 1000.0
ROOM = Room(9, 9)


def write(address, revision, data=b"x", **parts):
    return Change(address, revision, state=State(address, revision + 1, 1, data), **parts)


def call(call_id, due, sender=ANN, target="bank/till", name=None, **fields):
    return ScheduledCall(
        call_id, sender, name, target, "pay", b"\x00\xff", due, None, due, **fields
    )


def schedule(*calls):
    names = tuple(each.name for each in calls if each.name is not None)
    return Change(calls[0].sender, 0, unschedule=names, schedule=calls)


async def due_ids(store, now, limit=100, skip=()):
    calls, _ = await store.due("shop", now, Room(limit, limit, taken=frozenset(skip)))
    return [each.id for each in calls]


async def rows(store, tables=TABLES, prefix=""):
    return [row async for page in store.scan(tables, prefix) for row in page]


@pytest.fixture
async def lease(store):
    return await store.acquire("shop", "first", LONG)


async def test_a_held_domain_is_not_given_to_another(connect, lease):
    other = await connect()
    assert (lease.domain, lease.epoch, lease.holder) == ("shop", 1, "first")
    assert await other.acquire("shop", "second", LONG) == lease
    assert (await other.acquire("bank", "second", LONG)).holder == "second"


async def test_the_holder_may_ask_again_and_keeps_its_epoch(store, lease):
    again = await store.acquire("shop", "first", 2 * LONG)
    assert again.epoch == lease.epoch
    assert again.expires > lease.expires


async def test_exactly_one_of_many_takes_a_free_domain(connect, store, lease):
    await store.renew(lease, 0)
    rivals = [await connect() for _ in range(4)]
    for domain, epoch in (("shop", 2), ("new", 1)):
        seen = await asyncio.gather(
            *(rival.acquire(domain, f"rival {n}", LONG) for n, rival in enumerate(rivals))
        )
        assert len({each.holder for each in seen}) == 1
        assert {each.epoch for each in seen} == {epoch}


async def test_an_expired_lease_works_until_it_is_taken(connect, store):
    lease = await store.acquire("shop", "first", 0.001)
    await asyncio.sleep(0.01)
    await store.commit(lease, [write(ANN, 0)])
    await store.renew(lease, 0.001)
    await asyncio.sleep(0.01)
    assert (await (await connect()).acquire("shop", "second", LONG)).epoch == 2
    with pytest.raises(LeaseLost, match="shop"):
        await store.commit(lease, [write(ANN, 1, b"stale")])
    with pytest.raises(LeaseLost):
        await store.commit(lease, [Change(ANN, finish="1")])
    with pytest.raises(LeaseLost):
        await store.renew(lease, 0)
    assert (await store.state(ANN)).data == b"x"
    assert (await store.acquire("shop", "third", LONG)).holder == "second"


async def test_a_commit_is_seen_by_another_connection(connect, store, lease):
    assert await store.state(ANN) is None
    await store.commit(lease, [write(ANN, 0, b"\x00one"), write(BOB, 0, b"")])
    await store.commit(lease, [Change(ANN, 1, state=State(ANN, 2, 7, b"two"))])
    other = await connect()
    assert await other.state(ANN) == State(ANN, 2, 7, b"two")
    assert await other.state(BOB) == State(BOB, 1, 1, b"")


@pytest.mark.parametrize(
    "bad",
    [
        write(ANN, 0),
        write(ANN, 2),
        write("shop/chat/new", 1),
        Change(ANN, 0, schedule=(call("2", 1),)),
        Change(ANN, 2, forget=True),
        Change("shop/chat/new", 1, unschedule=("x",)),
    ],
)
async def test_a_wrong_revision_fails_the_whole_commit(store, lease, bad):
    await store.commit(lease, [write(ANN, 0)])
    before = await rows(store)
    good = write(
        BOB, 0, schedule=(call("1", 1, BOB),), receipts=(Receipt(BOB, "k", "f", b"", 1.0),)
    )
    with pytest.raises(Conflict):
        await store.commit(lease, [good, bad])
    assert await rows(store) == before


@pytest.mark.parametrize(
    "key",
    ["o'brien\"; DROP TABLE states; --", "a/b//c d", "顧客/عميل/🙂", "100%_\\", "ANN", "$1 ?"],
)
async def test_any_text_is_only_a_key(store, lease, key):
    address = f"shop/chat/{key}"
    receipt = Receipt(address, key, key, b"r", 5.0)
    scheduled = call("1", 1, address, address, name=key)
    change = write(address, 0, receipts=(receipt,), unschedule=(key,), schedule=(scheduled,))
    await store.commit(lease, [change, write(ANN, 0), write("shop/chat/100ab\\", 0)])
    assert await rows(store, prefix=address) == [change.state, receipt, scheduled]
    assert await store.receipt(address, key) == receipt
    assert await due_ids(store, 1, skip=[(address, address)]) == []
    assert await store.backlog("shop") == {"chat": Backlog(1, 0)}


async def test_receipts_are_replaced_and_purged(store, lease):
    bank = await store.acquire("shop2", "first", LONG)
    await store.commit(
        bank, [Change("shop2/a", 0, receipts=(Receipt("shop2/a", "k", "", b"", 1.0),))]
    )
    for key, expires in (("a", 1.0), ("b", 2.0), ("c", 3.0), ("c", 9.0)):
        await store.commit(
            lease, [Change(ANN, 0, receipts=(Receipt(ANN, key, "f", b"r", expires),))]
        )
    assert await store.receipt(BOB, "a") is None
    assert [await store.purge("shop", 5.0, 1) for _ in range(3)] == [1, 1, 0]
    assert [(row.key, row.expires) for row in await rows(store, ["receipts"])] == [
        ("c", 9.0),
        ("k", 1.0),
    ]


async def test_forget_deletes_state_calls_and_replies_but_not_keys(store, lease):
    receipt = Receipt(ANN, "k", "f", b"r", 5.0)
    calls = (call("1", 1), call("2", 2, dead=True))
    await store.commit(lease, [write(ANN, 0, receipts=(receipt,), schedule=calls)])
    await store.commit(lease, [schedule(call("3", 3, BOB, ANN))])
    await store.commit(lease, [Change(ANN, 1, forget=True, schedule=(call("4", 4),))])
    assert await store.state(ANN) is None
    assert await store.receipt(ANN, "k") == Receipt(ANN, "k", "", b"", 5.0, "forgotten")
    assert await due_ids(store, 9) == ["3", "4"]
    assert await store.backlog("shop") == {"chat": Backlog(2, 0)}
    await store.commit(lease, [write(ANN, 0)])
    await store.commit(lease, [write(ANN, 1, b"anew", forget=True)])
    assert await store.state(ANN) == State(ANN, 2, 1, b"anew")


async def test_only_the_head_of_each_queue_is_due(store, lease):
    first = call("a", 2)
    await store.commit(lease, [schedule(call("c", 3), call("b", 2), first)])
    await store.commit(lease, [schedule(call("d", 1, BOB), call("e", 8, BOB, ANN))])
    assert await store.due("shop", 0.5, ROOM) == ([], 1)
    assert await store.due("shop", 5, ROOM) == ([call("d", 1, BOB), first], 8)
    assert await store.due("bank", 5, ROOM) == ([], None)
    assert await due_ids(store, 5, limit=1) == ["d"]
    assert await due_ids(store, 5, limit=1, skip={(BOB, "bank/till")}) == ["a"]

    await store.commit(lease, [Change(BOB, finish="d"), Change(BOB, finish="e")])
    retry = replace(first, send_at=6.0, first_sent=2.5, attempts=2, failures=1, error="no")
    await store.commit(lease, [Change(ANN, update=retry)])
    assert await store.due("shop", 5, ROOM) == ([], 6)
    assert await store.due("shop", 6, ROOM) == ([retry], None)
    await store.commit(lease, [Change(ANN, update=replace(retry, dead=True))])
    assert await due_ids(store, 5) == ["b"]
    await store.commit(lease, [Change(ANN, update=call("b", 4))])
    assert await due_ids(store, 5) == ["c"]
    await store.commit(lease, [schedule(call("f", 1))])
    assert await due_ids(store, 5) == ["f"]
    await store.commit(lease, [Change(ANN, finish="f"), Change(ANN, finish="c")])
    assert await due_ids(store, 5) == ["b"]


async def test_what_is_due_agrees_with_the_rows_through_random_changes(store, lease):
    rng, calls = random.Random(0), []
    for number in range(60):
        sender, target, due = rng.choice((ANN, BOB)), rng.choice((ANN, BOB)), rng.randrange(9)
        name, reminder = rng.choice((None, "n")), rng.random() < 0.5
        changes = [schedule(call(f"{number:02}", due, sender, target, name, reminder=reminder))] * 2
        if calls:
            old = rng.choice(calls)
            new = replace(old, send_at=rng.randrange(9), dead=rng.random() < 0.3, aside=True)
            changes += [Change(old.sender, update=new), Change(old.sender, finish=old.id)]
        await store.commit(lease, [rng.choice(changes)])

        calls, heads = await rows(store, ["pending", "dead"]), {}
        pending = [each for each in calls if not each.dead]
        messages = sorted((c for c in pending if not c.reminder), key=lambda c: (c.due, c.id))
        firsts = {(each.sender, each.target): each for each in reversed(messages)}
        free = [*firsts.values(), *(each for each in pending if each.reminder)]
        for each in sorted(free, key=lambda each: (each.place, each.id)):
            heads.setdefault((each.sender, each.target), each)
        ready, later = await store.due("shop", 4, ROOM)
        assert set(ready) == {each for each in heads.values() if each.send_at <= 4}
        assert later == min((h.send_at for h in heads.values() if h.send_at > 4), default=None)
        counts = {"chat": Backlog(len(pending), len(calls) - len(pending))} if calls else {}
        assert await store.backlog("shop") == counts


async def test_each_destination_has_its_own_room(store, lease):
    targets = ["bank/a", "bank/b", "bank/c", "shop/mail/1", "shop/mail/2", "shop/clerk"]
    calls = (call(str(n), n, target=target) for n, target in enumerate(targets))
    await store.commit(lease, [schedule(*calls)])
    for room, ids in [
        (Room(9, 1), "035"),
        (Room(9, 2, {"bank": 0}), "345"),
        (Room(3, 9, {"bank": 1, "shop/mail": 1}), "035"),
        (Room(2, 9), "01"),
    ]:
        assert [each.id for each in (await store.due("shop", 9, room))[0]] == list(ids)


async def test_a_lease_keeps_its_clock_and_may_be_timed_by_its_asker(store, lease):
    await store.renew(replace(lease, clock=77.0), LONG)
    seen = await store.acquire("shop", "second", LONG, lapsed=1.0)
    assert seen.holder == "first"
    taken = await store.acquire("shop", "second", LONG, lapsed=seen.expires)
    assert (taken.holder, taken.epoch, taken.clock) == ("second", 2, 77.0)


async def test_a_name_replaces_only_that_actors_call(store, lease):
    await store.commit(lease, [schedule(call("1", 1, name="n"), call("2", 2))])
    await store.commit(lease, [schedule(call("3", 1, BOB, name="n"))])
    await store.commit(lease, [schedule(call("4", 4, target=BOB, name="n"))])
    assert await due_ids(store, 9) == ["3", "2", "4"]
    assert (await store.named_call(ANN, "n")).id == "4"
    assert await store.named_call(ANN, "m") is None
    await store.commit(lease, [Change(ANN, 0, unschedule=("n", "unknown"))])
    await store.commit(lease, [Change(ANN, update=call("4", 5)), Change(ANN, finish="1")])
    assert await store.call("4") is None
    assert await store.call("2") == call("2", 2)
    assert await due_ids(store, 9) == ["3", "2"]


async def test_dead_letters_are_counted_and_revived(store, lease):
    dead = call("1", 1, dead=True)
    await store.commit(lease, [schedule(call("1", 1), call("2", 2))])
    await store.commit(lease, [schedule(call("3", 9, "shop/clerk")), Change(ANN, update=dead)])
    assert await store.backlog("shop") == {"chat": Backlog(1, 1), "clerk": Backlog(1, 0)}
    assert await rows(store, ["dead"]) == [dead]
    assert not await store.revive(call("2", 0))
    assert await store.revive(call("1", 1))
    assert await due_ids(store, 5) == ["1"]
    await store.commit(lease, [Change("shop/clerk", finish="3")])
    assert await store.backlog("shop") == {"chat": Backlog(2, 0)}
    assert await store.backlog("bank") == {}


async def test_dead_letters_are_listed_with_paused_runs_first_and_can_be_discarded(store, lease):
    letters = [call("2", 1, ANN, dead=True), call("1", 1, BOB, dead=True)]
    paused, pending = call("3", 1, BOB, target=RUNS, dead=True), call("4", 1)
    others = call("5", 1, "shop-2/ann", dead=True), call("6", 1, "shops/ann", dead=True)
    await store.commit(lease, [schedule(each) for each in (*letters, paused, pending, *others)])
    listed = [replace(each, payload=b"") for each in (paused, *letters)]
    assert await store.dead_letters("shop", 9) == listed
    assert await store.dead_letters("shop", 2) == listed[:2]
    assert [await store.discard(each) for each in (pending, *letters[:1] * 2)] == [0, 1, 0]
    assert await store.backlog("shop") == {"chat": Backlog(1, 2)}
    assert await due_ids(store, 5) == ["4"]


def entry(offset, log="notes", address=ANN, data=b"\x00"):
    return Entry(address, log, offset, 1, data)


async def test_entries_are_read_in_pages_replaced_and_dropped(store, lease):
    entries = [entry(offset) for offset in range(1, PAGE_ROWS + 9)]
    others = (entry(1, "other"), entry(2, "other"))
    await store.commit(lease, [write(ANN, 0, entries=(*entries, *others))])
    assert await store.entries(ANN, "notes", 0, 10**9) == entries[:PAGE_ROWS]
    assert await store.entries(ANN, "notes", 3, 5) == entries[2:4]
    assert await store.entries(BOB, "notes", 0, 9) == []
    large = tuple(entry(offset, data=bytes(3 << 20)) for offset in (5, 6, 7))
    await store.commit(lease, [Change(ANN, drops=(("notes", 5),), entries=large)])
    assert await store.entries(ANN, "notes", 1, 99) == list(large[:2])
    assert await store.entries(ANN, "other", 1, 99) == list(others)
    await store.commit(lease, [Change(ANN, 1, forget=True, entries=(entry(900),))])
    assert await rows(store, ["entries"]) == [entry(900)]


async def test_addresses_are_those_with_something_stored(store, lease):
    def replied(key, reply):
        return Change(key := f"shop/chat/{key}", receipts=(Receipt(key, "k", "", reply, 9.0),))

    calls = [schedule(call(n, 1, f"shop/chat/{n}", dead=n == "B")) for n in ("B", "é")]
    await store.commit(lease, [write(ANN, 0), write("shop/chats/x", 0), *calls])
    await store.commit(lease, [replied("ann", b"xx"), replied("c", b"xx"), replied("d", b"x")])
    keys = [f"shop/chat/{key}" for key in ("B", "ann", "c", "é")]
    assert await store.addresses("shop/chat/", "shop/chat0", 9) == keys
    assert await store.addresses(keys[1], "shop/chat0", 2) == keys[1:3]


async def test_runs_are_resumed_and_their_logs_purged_with_their_receipts(store, lease):
    def run(call_id, sender, send_at, **fields):
        return replace(call(call_id, 1, sender, RUNS, **fields), send_at=send_at)

    runs = [run("1", ANN, HELD), run("2", ANN, HELD), run("3", BOB, 5, dead=True)]
    sleeping, logs = run("4", "shop/c", 99), (entry(1, "steps run k"), entry(1, "feed run k"))
    await store.commit(lease, [*map(schedule, (runs[0], runs[2], sleeping))])
    receipts = (Receipt(ANN, "run k", "", b"", 5.0),)
    calls = (runs[1], call("5", 50))
    await store.commit(
        lease, [Change(ANN, 0, False, None, receipts, (), calls, entries=(*logs, entry(1)))]
    )
    assert (await store.runs(ANN), await due_ids(store, 9)) == (runs[:2], [])
    await store.resume_runs("shop")
    assert sorted(await due_ids(store, 9)) == ["1", "3"]
    assert await store.purge("shop", 6, 9) == 1
    assert await rows(store, ["entries"]) == [entry(1)]


async def test_a_scan_is_one_snapshot_and_holds_up_no_commit(store, lease):
    await store.commit(lease, [write(f"shop/chat/{n:04}", 0) for n in range(1500)])
    pages = store.scan(["states", "pending"])
    seen = await anext(pages)
    await store.commit(lease, [write("shop/chat/1499", 1), schedule(call("1", 1))])
    seen += [row async for page in pages for row in page]
    assert seen == [State(f"shop/chat/{n:04}", 1, 1, b"x") for n in range(1500)]


async def test_a_copy_is_whole_or_nothing(connect, store, lease):
    calls = (call("2", 2), call("1", 1, name="n"), call("3", 0, dead=True, error="gone"))
    receipt = Receipt(ANN, "k", "f", b"r", 5.0)
    await store.commit(
        lease, [write(ANN, 0, receipts=(receipt,), schedule=calls, entries=(entry(1),))]
    )
    target = await connect("target")

    async def broken():
        yield await rows(store)
        raise StoreError("the source went away")

    with pytest.raises(StoreError, match="went away"):
        await target.fill(broken())
    assert await rows(target) == []
    await target.fill(store.scan(TABLES))
    assert await rows(target) == await rows(store)
    assert await due_ids(target, 9) == ["1"]
    assert await target.backlog("shop") == {"chat": Backlog(2, 1)}
    with pytest.raises(StoreError, match="not empty"):
        await target.fill(store.scan(TABLES))


def shares(epoch, domain="shop"):
    return Lease(domain, epoch, "its nodes", math.inf, 5.0, b"\x00shares %d" % epoch)


async def test_a_domains_leases_are_its_own_and_its_nodes(store):
    assert await store.leases("shop") == []
    names = ("shop", "shop~n1", "shop~n2", "shop-2", "shop_2~n1", "shops~n1", "sho", "Shop~n1")
    held = [await store.acquire(name, "first", LONG) for name in names]
    assert sorted(await store.leases("shop"), key=lambda row: row.domain) == held[:3]


async def test_shares_go_from_one_version_to_the_next_and_one_writer_wins(connect):
    stores = [await connect() for _ in range(4)]
    assert not await stores[0].reshare(shares(2), [])
    for epoch in (1, 2):
        rivals = [replace(shares(epoch), clock=float(at)) for at in range(len(stores))]
        won = await asyncio.gather(*(s.reshare(r, []) for s, r in zip(stores, rivals, strict=True)))
        assert sum(won) == 1
        assert await stores[0].leases("shop") == [rivals[won.index(True)]]
    assert not await stores[0].reshare(shares(4), [])
    assert (await stores[0].acquire("shop", "alone", LONG)).holder == "its nodes"


async def test_a_revoked_node_commits_and_renews_nothing(store):
    lost, kept = [await store.acquire(f"shop~n{n}", "first", LONG) for n in (1, 2)]
    await store.commit(lost, [write(ANN, 0, schedule=(call("1", 1),))])
    assert await store.reshare(shares(1), [lost])
    for refused in (store.commit(lost, [write(ANN, 1)]), store.renew(lost, LONG)):
        with pytest.raises(LeaseLost):
            await refused
    await store.commit(kept, [write(ANN, 1)])
    assert {row.domain for row in await store.leases("shop")} == {"shop", kept.domain}
    assert await store.backlog("shop") == {"chat": Backlog(1, 0)}


async def test_a_node_that_has_renewed_since_it_was_read_is_not_revoked(store):
    seen = [await store.acquire(f"shop~n{n}", "first", LONG) for n in (1, 2)]
    await store.renew(seen[1], 2 * LONG)
    assert not await store.reshare(shares(1), seen)
    assert not any(row.shares for row in await store.leases("shop"))
    await store.commit(seen[0], [write(ANN, 0)])
    assert await store.reshare(shares(1), seen[:1])


async def test_no_commit_lands_after_its_nodes_revocation(connect):
    node, other = await connect(), await connect()

    async def keep_writing(lease, address):
        with pytest.raises(LeaseLost):  # noqa: PT012
            for revision in range(10**6):
                await node.commit(lease, [write(address, revision)])
                await asyncio.sleep(0)

    for epoch in range(1, 6):
        lease, address = await node.acquire(f"shop~n{epoch}", "first", LONG), f"shop/{epoch}"
        writing = asyncio.create_task(keep_writing(lease, address))
        await asyncio.sleep(0.002 * epoch)
        assert await other.reshare(shares(epoch), [lease])
        found = await other.state(address)
        await writing
        assert await other.state(address) == found


async def test_an_actors_first_calls_are_listed_without_runs_or_payloads(store):
    lease = await store.acquire("shop", "me", LONG)
    weekly = call("b", 2, name="é", cron="0 16 * * FRI", zone="Europe/Paris", reminder=True)
    retried = replace(call("a", 1, error="no", attempts=1), send_at=3)
    dead = [call(f"d{n}", n, dead=True) for n in range(3)]
    own = schedule(retried, weekly, call("c", 3), call("run", 0, target=RUNS), *dead)
    await store.commit(lease, [own, schedule(call("other", 0, sender=ANN + "e"))])
    expected = [replace(each, payload=b"") for each in (weekly, retried, *dead[:2])]
    assert await store.calls_of(ANN, 2) == expected
    assert len(await store.calls_of(ANN, 9)) == 6
    assert (await store.calls_of(BOB, 9), await store.call("b")) == ([], weekly)
