"""Calls by the calendar, and an actor's list of its own calls."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.actors.durable.bank import Account, Book
from tests.actors.durable.test_failing_calls import SteppingStore
from tests.actors.durable.test_owner import until
from tests.actors.durable.test_schedule import DAY, Log, in_turn, now
from tests.spread.cluster import simulated_cluster
from unknot import (
    Actor,
    Federation,
    ScheduledCallInfo,
    reader,
    receive,
    resumable,
    scheduled_calls,
    start,
)
from unknot.actors.durable import calendars
from unknot.cli import main
from unknot.storage.opening import store_at
from unknot.storage.rows import Change
from unknot.testing import Crash, Faults, simulate

virtual = pytest.mark.virtual
HOUR = 3600
START = datetime(2024, 1, 1, tzinfo=UTC)
HOURLY = {"cron": "0 * * * *", "zone": "UTC", "name": "beat"}
PARIS, NEW_YORK = "Europe/Paris", "America/New_York"
LORD_HOWE, SANTIAGO = "Australia/Lord_Howe", "America/Santiago"


class Planner(Account):
    async def plan(self, cron: str, zone: str) -> None:
        self.schedule(self.add, cron=cron, zone=zone, name="beat")(1)

    @reader
    async def calls(self, limit: int = 1000) -> list[ScheduledCallInfo]:
        return await scheduled_calls(limit=limit)

    @resumable
    async def errand(self) -> None:
        await receive("go", int)


@pytest.fixture
async def ann(shop):
    return await shop.spawn(Planner, "ann")


@pytest.fixture
async def log(shop):
    return await shop.spawn(Log, "log")


async def times(log):
    return [time for _, time in await log.read()]


@virtual
@pytest.mark.parametrize(
    ("zone", "since", "cron", "expected"),
    [
        (PARIS, "03-30 12:00", "30 2 * * *", "03:00+02:00 02:30+02:00"),
        (PARIS, "10-26 12:00", "30 2 * * *", "02:30+02:00 02:30+01:00"),
        (PARIS, "03-31 01:00", "30 * * * *", "01:30+01:00 03:00+02:00 03:30+02:00"),
        (PARIS, "10-27 01:45", "*/30 * * * *", "02:00+02:00 02:30+02:00 03:00+01:00"),
        (PARIS, "03-22 12:00", "0 16 * * FRI", "16:00+01:00 16:00+01:00 16:00+02:00"),
        (NEW_YORK, "03-09 12:00", "0,30 2 * * *", "03:00-04:00 02:00-04:00"),
        (NEW_YORK, "11-02 12:00", "30 1 * * *", "01:30-04:00 01:30-05:00"),
        (NEW_YORK, "03-10 00:30", "0 */2 * * *", "03:00-04:00 04:00-04:00"),
        (NEW_YORK, "11-03 00:30", "@hourly", "01:00-04:00 02:00-05:00"),
        (LORD_HOWE, "10-05 12:00", "15 2 * * *", "02:30+11:00 02:15+11:00"),
        (LORD_HOWE, "04-06 12:00", "45 1 * * *", "01:45+11:00 01:45+10:30"),
        (LORD_HOWE, "10-06 01:30", "*/20 * * * *", "01:40+10:30 02:30+11:00 02:40+11:00"),
        (LORD_HOWE, "04-07 01:30", "*/20 * * * *", "01:40+11:00 02:00+10:30"),
        (SANTIAGO, "09-07 12:00", "@daily", "01:00-03:00 00:00-03:00"),
        (SANTIAGO, "04-06 12:00", "30 23 * * *", "23:30-03:00 23:30-04:00"),
        (SANTIAGO, "09-07 12:00", "*/30 0 * * SUN", "01:00-03:00 00:00-03:00"),
        (SANTIAGO, "04-06 22:45", "*/30 * * * *", "23:00-03:00 23:30-03:00 00:00-04:00"),
    ],
)
async def test_a_time_that_is_skipped_or_repeated_runs_once(ann, log, zone, since, cron, expected):
    place, expected = ZoneInfo(zone), expected.split()
    begins = datetime.fromisoformat(f"2024-{since}").replace(tzinfo=place)
    await asyncio.sleep(begins.timestamp() - START.timestamp())
    await in_turn(ann, lambda self: self.schedule(log.note, cron=cron, zone=place)(""))
    listed = []
    for _ in expected:
        (call,) = await ann.calls()
        listed.append(call.due)
        await asyncio.sleep(call.due.timestamp() - START.timestamp() - now() + 1)
    assert [f"{each:%H:%M}{each.isoformat()[-6:]}" for each in listed] == expected
    assert await times(log) == [each.timestamp() - START.timestamp() for each in listed]
    assert len({each.replace(tzinfo=None) for each in listed}) == len(listed)


@virtual
async def test_one_that_is_scheduled_in_a_repeated_hour_does_not_run_in_the_past(ann):
    await asyncio.sleep((datetime(2024, 10, 27, 1, 10, tzinfo=UTC) - START).total_seconds())
    await ann.plan("30 2 * * *", PARIS)
    assert (await ann.calls())[0].due.isoformat() == "2024-10-28T02:30:00+01:00"


@virtual
@pytest.mark.parametrize(
    ("cron", "first"),
    [
        ("  0  16\t* * fri\n", "2024-01-05 16:00"),
        ("0 9 * * Wednesday, saturday", "2024-01-03 09:00"),
        ("0 9 * * sat-sun", "2024-01-06 09:00"),
        ("0 0 1 march,Sep *", "2024-03-01 00:00"),
        ("0 0 L feb *", "2024-02-29 00:00"),
        ("0 0 * * TUE#2", "2024-01-09 00:00"),
        ("0 0 15 * FRI", "2024-01-05 00:00"),
        (" @Daily", "2024-01-02 00:00"),
        ("@weekly", "2024-01-07 00:00"),
        ("@yearly", "2025-01-01 00:00"),
    ],
)
async def test_expressions_as_people_type_them(ann, cron, first):
    await ann.plan(cron, "UTC")
    (call,) = await ann.calls()
    assert (f"{call.due:%Y-%m-%d %H:%M}", call.cron) == (first, cron)


@virtual
@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cron": "0 25 * * *"}, ValueError, "cron=.* has a bad hour"),
        ({"cron": "0 0 * * FRY"}, ValueError, "bad day-of-week"),
        ({"cron": "0 0 * * \0"}, ValueError, "bad day-of-week"),
        ({"cron": "0 0 30 2 *"}, ValueError, "bad day-of-month"),
        ({"cron": "0 0 */20 * MON#2"}, ValueError, "never fires"),
        ({"cron": "*/90 * * * *"}, ValueError, "step of over 60"),
        ({"cron": "0 0 16 * * FRI"}, ValueError, "five fields"),
        ({"cron": "@reboot"}, ValueError, "five fields"),
        ({"cron": ""}, ValueError, "five fields"),
        ({"cron": "0," * 999}, ValueError, "limit"),
        ({"cron": 5}, TypeError, "cron must be a str"),
        ({"cron": None}, ValueError, "zone has no effect without cron"),
        ({"zone": None}, ValueError, "needs a zone"),
        ({"zone": "europe/berlin"}, ValueError, "zone=.*'Europe/Berlin'"),
        ({"zone": "Europe"}, ValueError, "not a known time zone"),
        ({"zone": "localtime"}, ValueError, "not a known time zone"),
        ({"zone": UTC}, TypeError, "zone must be a name"),
        ({"every": 5}, ValueError, "cannot go with every"),
        ({"after": 5}, ValueError, "cannot go with after"),
        ({"after": START}, ValueError, "cannot go with after"),
    ],
)
async def test_a_bad_calendar_is_refused_at_its_line(ann, options, error, cause):
    with pytest.raises(error, match=cause):
        await in_turn(ann, lambda self: self.schedule(self.add, **HOURLY | options))


def test_ticks_that_were_missed_in_an_outage_run_once():
    async def scenario(federation):
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        log = await (await federation.domain("bank")).spawn(Log, "log")
        await in_turn(ann, lambda self: self.schedule(log.note, cron="* * * * *", zone=PARIS)(""))
        await asyncio.sleep(430)
        return await times(log)

    faults = Faults(crashes=[Crash("shop", at=130, restart_after=200)])
    assert simulate(scenario, faults=faults) == [60, 120, 330, 360, 420]


@pytest.mark.parametrize("seed", range(4))
def test_each_tick_is_committed_once_through_crashes_and_store_faults(seed):
    class Slow(Account):
        async def tick(self) -> None:
            self.state.notes.append(str(int(now() // 60)))
            await asyncio.sleep(1)

    async def scenario(federation):
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        bob = await (await federation.domain("bank")).spawn(Slow, "bob")
        await in_turn(ann, lambda self: self.schedule(bob.tick, cron="* * * * *", zone=PARIS)())
        await asyncio.sleep(530)
        return (await bob.read()).notes

    crashes = [
        Crash(("shop", "bank")[n % 2], at=60 * n + 0.5 + seed * 0.2, restart_after=2)
        for n in range(1, 8)
    ]
    faults = Faults(crashes=crashes, store_delay=(0.01, 0.1), store_lost_ack=0.2)
    assert simulate(scenario, seed=seed, faults=faults) == [*"12345678"]


@virtual
async def test_bad_ticks_are_not_retried_past_the_next_and_never_end_it(store, ann, log):
    await in_turn(
        ann, lambda self: self.schedule(log.note, cron="* * * * *", zone="UTC")("", fail=99)
    )
    await asyncio.sleep(170)
    assert await times(log) == [60, 65, 85, 120, 125, 145]
    (call,) = await ann.calls()
    assert (call.due, call.dead, call.error[:8]) == (START + timedelta(0, 180), False, "KeyError")


@virtual
@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ({}, True),
        ({"cron": "@hourly"}, True),
        ({"cron": "5 * * * *"}, False),
        ({"zone": PARIS}, False),
    ],
)
async def test_only_the_same_calendar_keeps_a_tick_that_is_due(ann, change, is_kept):
    async def again(self):
        await asyncio.sleep(HOUR + 1)
        self.schedule(self.add, **HOURLY | change)(1)
        return await scheduled_calls()

    await in_turn(ann, lambda self: self.schedule(self.add, **HOURLY)(1))
    (before,), (after,) = await ann.calls(), await ann.do(again)
    await asyncio.sleep(1)
    assert (await ann.read(), after.id == before.id) == (Book(int(is_kept)), is_kept)
    assert [call.id for call in await ann.calls()] == [after.id]


@virtual
@pytest.mark.parametrize("is_changed", [False, True])
async def test_on_start_may_declare_it(shop, is_changed):
    class Monitor(Planner):
        async def on_start(self) -> None:
            self.schedule(self.add, **HOURLY)(1, str(now()) * is_changed)

    await shop.host(Monitor, "monitor")
    await (monitor := shop.ref(Monitor, "shop/monitor/1")).read()
    await asyncio.sleep(5.5 * HOUR)
    assert ((await monitor.read()).balance, len(await monitor.calls())) == (5, 1)


@virtual
@pytest.mark.parametrize("end", [lambda self: self.unschedule("beat"), Account.forget])
async def test_it_can_be_ended(ann, log, end):
    await in_turn(ann, lambda self: self.schedule(log.note, **HOURLY)(""))
    await asyncio.sleep(2.5 * HOUR)
    await in_turn(ann, end)
    await asyncio.sleep(DAY)
    assert (await times(log), await ann.calls()) == ([HOUR, 2 * HOUR], [])


@virtual
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (-60, [300, 660, 960]),
        (-DAY - 60, [300, 360, 660, 960]),
        (120, [180, 480, 780]),
        (DAY + 120, [160, 180, 480, 780]),
    ],
)
async def test_it_goes_back_to_the_wall_clock_after_a_step(step, expected):
    async with Federation(store=(store := SteppingStore())) as federation:
        shop = await federation.domain("shop")
        ann, log = await shop.spawn(Account, "ann"), await shop.spawn(Log, "log")
        await in_turn(ann, lambda self: self.schedule(log.note, cron="*/5 * * * *", zone="UTC")(""))
        await asyncio.sleep(100)
        store.offset += step
        await asyncio.sleep(900)
        assert await times(log) == pytest.approx(expected, abs=2.1)


@virtual
async def test_it_follows_its_actor_from_node_to_node():
    async def setup(shop):
        await shop.host(Planner, "planner")

    async with simulated_cluster() as cluster:
        await cluster.start("a", setup)
        await cluster.start("b", setup)
        planners = [cluster.web.ref(Planner, f"shop/planner/{n}") for n in range(8)]
        for planner in planners:
            await planner.plan("* * * * *", PARIS)
        await asyncio.sleep(59.99 - now())
        await cluster.kill("a")
        await cluster.start("c", setup)
        await asyncio.sleep(120 - now())
        await cluster.stop("b")
        await asyncio.sleep(190 - now())
        assert [(await each.read()).balance for each in planners] == [3] * 8
        assert {(await each.calls())[0].due for each in planners} == {START + timedelta(0, 240)}


@virtual
async def test_a_zone_that_the_sending_process_lacks_makes_a_dead_letter(ann, events, monkeypatch):
    await ann.plan("@daily", PARIS)
    monkeypatch.setattr(calendars, "_zone_names", frozenset)
    await asyncio.sleep(2 * DAY)
    (letter,) = await ann.calls()
    assert (letter.dead, [event.id for event in events]) == (True, [letter.id])
    assert "'Europe/Paris' is not a known time zone" in letter.error


@virtual
async def test_a_turn_lists_its_own_changes_and_a_reader_the_last_commit(
    shop, federation, ann, log
):
    def first(self):
        self.schedule(log.note)("hopeless", fail=99)
        for days, name in enumerate("abc", 1):
            self.schedule(self.add, after=days * DAY, name=name)(1)

    async def second(self):
        self.unschedule("a")
        self.schedule(self.add, after=9 * DAY, every=DAY, name="b")(1)
        self.schedule(self.add, after=3 * DAY)(1)
        seen = [await scheduled_calls(), await scheduled_calls(limit=1)]
        await asyncio.sleep(2)
        await self.commit()
        seen.append(await scheduled_calls())
        self.forget()
        return *seen, await scheduled_calls()

    await in_turn(ann, first)
    await asyncio.sleep(HOUR)
    outside = (await federation.domain("bank")).ref(Planner, ann.address)
    turn = asyncio.ensure_future(ann.do(second))
    await asyncio.sleep(1)
    *pending, letter = await outside.calls()
    assert [(each.name, each.due) for each in pending] == [
        (name, START + timedelta(days)) for days, name in enumerate("abc", 1)
    ]
    assert (letter.target, letter.method, letter.attempts) == ("shop/log", "note", 6)
    assert (letter.dead, letter.error[:8]) == (True, "KeyError")
    before, few, after, forgotten = await turn
    assert [(each.name, each.every) for each in before[:3]] == [
        ("c", None),
        (None, None),
        ("b", DAY),
    ]
    assert (before[3:], few, after, forgotten) == ([letter], [before[0], letter], before, [])
    await start(ann.errand, id="1")()
    assert await outside.calls() == []


@virtual
async def test_only_a_durable_turn_can_list_and_only_so_many(shop, ann):
    class Plain(Actor):
        async def calls(self) -> object:
            return await scheduled_calls()

    for calls in (scheduled_calls, (await shop.spawn(Plain, "plain")).calls):
        with pytest.raises(RuntimeError, match="only inside a turn of a DurableActor"):
            await calls()
    for limit in (0, 10_001):
        with pytest.raises(ValueError, match="limit"):
            await ann.calls(limit)


@pytest.mark.one_loop
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_it_is_shown_copied_and_resent_in_a_real_store(request, kind, tmp_path, capsys):
    async def run(store, *arguments):
        await asyncio.to_thread(main, ["store", store, *arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    first, copy = str(tmp_path / "first.db"), str(tmp_path / "copy.db")
    if kind == "postgres":
        server = request.getfixturevalue("postgres_server")
        first, copy = (server.url(server.empty_database(label)) for label in ("first", "copy"))
    async with Federation(store=first) as federation:
        ann = await (await federation.domain("shop")).spawn(Planner, "ann")
        await ann.plan("0 16 29 feb *", PARIS)
        (planned,) = await ann.calls()
    assert f"{planned.due:%m-%d %H:%M:%S%z}" == "02-29 16:00:00+0100"
    (shown,) = (await run(first, "show", "shop/ann"))["scheduled"]
    assert (shown["cron"], shown["zone"]) == ("0 16 29 feb *", PARIS)

    await (store := store_at(first)).open()  # as if its last tick had been given up
    lease = await store.acquire("shop", "test", 0)
    letter = replace(await store.call(planned.id), dead=True, due=0.0, delay=0.0)
    await store.commit(lease, [Change("shop/ann", update=letter)])
    await store.close()
    await run(first, "copy", copy)
    assert [each["cron"] for each in (await run(copy, "dead"))["calls"]] == [planned.cron]
    assert (await run(copy, "resend"))["resent"] == 1

    async def has_moved_on():
        return await ann.calls() == [planned]

    async with Federation(store=copy) as federation:
        ann = await (await federation.domain("shop")).spawn(Planner, "ann")
        await until(has_moved_on)
        assert await ann.read() == Book(1)
