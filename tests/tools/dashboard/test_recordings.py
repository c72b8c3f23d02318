"""What `unknot dashboard --html` makes of journals, read from the data in the page."""

import asyncio
import json
import os
import re
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from itertools import combinations, groupby

import pytest
from msgspec.structs import replace

from tests.tools.dashboard.apps import DETECT, Cast, record, tangle, write
from tests.tools.dashboard.records import broken, sample, start
from unknot import DurableActor, Federation, Recovery, tell
from unknot.actors.api.activity import NodeInfo, StoreInfo
from unknot.actors.api.snapshot import RecoveryInfo, WaitInfo
from unknot.dashboard.history import MAX_MOMENTS
from unknot.dashboard.logbook import DISTINCT_BREAKS
from unknot.events import DeadlockBroken, RecoveryEscalated, RecoveryStalled, TurnStalled
from unknot.journal.observer import Observer
from unknot.journal.reader import read
from unknot.journal.records import Sample
from unknot.storage.simulated import SimulatedStore
from unknot.testing.loop import VirtualLoop
from unknot.transport.inprocess import InProcessTransport


@pytest.fixture
def run_of(write_page):
    def run_of(*journals):
        page = write_page("dashboard", *journals).read_text("utf-8")
        return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["runs"][0]

    return run_of


def opening(run):
    return next(moment for moment in run["moments"] if moment["id"] == run["opens_at"])


def links(moment):
    return {(link["source"], link["target"]): link for link in moment["graph"]["links"]}


def test_processes_are_lined_up_and_the_sides_of_a_call_joined(run_of, tmp_path):
    sent = WaitInfo("a:1", "a/x", "b/y", "answer", "sent", certain=False)
    received = WaitInfo("a:1", "a", "b/y", "answer", "queued", certain=True)
    one = [start(500), sample(500), sample(507, waits=[sent], completed=2), sample(520)]
    other = [start(9, 1e9 + 5), sample(9, "b"), sample(12, "b", [received], completed=3)]
    paths = write(tmp_path / "a", one), write(tmp_path / "b", other)
    for order in (paths, paths[::-1], paths * 2):
        run = run_of(*order)
        joined = next(moment for moment in run["moments"] if moment["time"] == 8)
        ((ends, link),) = links(joined).items()
        assert (ends, link["presumed"], joined["completed"]) == (("a/x", "b/y"), True, 5)
        assert link["hint"] == "a/x waits for b/y: answer (queued)"
        assert (run["unix_time"], run["moments"][-1]["time"]) == (1e9, 20)
        assert links(run["moments"][-1]) == {}, "the wait of a process that has gone still stands"


def test_a_knot_through_two_federations_is_whole_in_their_merged_journals(run_of, tmp_path):
    records = {"a": [], "b": []}

    async def main():
        transport = InProcessTransport()
        async with AsyncExitStack() as stack:
            casts = {}
            for name in records:
                federation = Federation(recovery=DETECT, transport=transport, shutdown=0)
                casts[name] = Cast(await stack.enter_async_context(federation))
                await casts[name].spawn(f"{name}/x")
            for name, peer in ("ab", "ba"):
                stack.enter_context(closing(Observer(casts[name].federation, records[name].append)))
                await tell(casts[name].refs[f"{name}/x"].ask, f"{peer}/x")
            await asyncio.sleep(2)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    paths = [write(tmp_path / name, [start(), *each[1:]]) for name, each in records.items()]
    assert sorted(link["hint"] for link in links(run_of(*paths)["moments"][-1]).values()) == [
        "a/x waits for b/x: answer (queued)",
        "b/x waits for a/x: answer (queued)",
    ]
    alone = links(opening(run_of(paths[0])))
    assert {ends: link["role"] for ends, link in alone.items()} == {
        ("a/x", "b/x"): "knot",
        ("b/x", "a/x"): "knot",
    }
    assert alone["b/x", "a/x"]["hint"] == "b/x waits for a/x: answer (queued)"


def test_only_a_sample_newer_than_a_knot_can_show_that_it_has_dissolved(run_of, tmp_path):
    aborting = [RecoveryInfo("a", ("a/x", "b/y"), None, "aborting", ("b",), 1.0)]
    sent = [WaitInfo("a:1", "a/x", "b/y", "answer", "sent", certain=True)]
    one = [start(), sample(1, waits=sent, recoveries=aborting)]
    other = [start(), sample(0.9, "b"), sample(1.4, "b", completed=1)]
    run = run_of(write(tmp_path / "a", one), write(tmp_path / "b", other))
    knots = {round(moment["time"], 1): moment["knots"] for moment in run["moments"]}
    assert (knots[1], knots[1.4]) == (1, 0)


def test_a_process_that_was_killed_is_named_until_it_is_back(run_of, tmp_path):
    silence = RecoveryEscalated(time=4, domain="a", cycle=(), reason="no answer from b")
    one = [start(), sample(0), silence, sample(5, completed=1), sample(10, completed=1)]
    killed = [start(), sample(0, "b"), start(0, 1e9 + 10), sample(0, "b")]
    run = run_of(write(tmp_path / "a", one), write(tmp_path / "b", killed))
    caveats = {moment["time"]: moment["caveats"] for moment in run["moments"]}
    assert (caveats[5], caveats[10]) == (["No longer recorded: b."], [])
    assert [event["text"] for event in run["events"]] == ["no answer from b"]


@pytest.mark.parametrize(
    ("after", "headline"),
    [(1, "1 deadlock stands"), (60, "1 deadlock stands, and recovery has stalled")],
)
def test_a_recording_that_begins_late_has_the_alarm_that_stands(run_of, tmp_path, after, headline):
    records = []

    async def scene(cast):
        await cast.ring("a/x", "a/y")
        await asyncio.sleep(after)
        with closing(Observer(cast.federation, records.append)):
            await asyncio.sleep(2)

    record(tmp_path / "whole", scene, seconds=0)
    assert headline in run_of(write(tmp_path / "late", records))["moments"][-1]["headline"]


@dataclass
class Count:
    value: int = 0


class Counter(DurableActor[Count]):
    async def add(self) -> None:
        self.state.value += 1


class Locked(SimulatedStore):
    async def commit(self, lease, changes):
        self.away = "the database is locked"
        await asyncio.sleep(100)
        await super().commit(lease, changes)


def test_a_store_that_is_away_comes_before_the_turns_that_wait_for_it(run_of, tmp_path):
    async def scene(cast):
        domain = await cast.federation.domain("a")
        counter = await domain.spawn(Counter, "counter")
        for _ in range(20):
            await tell(counter.add)

    run = run_of(record(tmp_path / "j", scene, seconds=50, interval=5, store=Locked()))
    moment = next(each for each in run["moments"] if each["stuck"])
    headlines = [moment["headline"], *(each["headline"] for each in moment["also"])]
    assert headlines == ["The store is away", "1 turn is stuck"]
    assert [(each["waits_for"], each["awaits_at"]) for each in moment["stuck"]] == [
        (["the store"], "")
    ]


def test_a_process_with_no_domain_is_not_taken_for_an_idle_app(run_of, tmp_path):
    run = run_of(write(tmp_path / "j", [start(), sample(0, domains=())]))
    assert opening(run)["sentence"].startswith("No domain runs here.")


def test_a_knot_of_pools_lists_calls_of_each_of_its_steps(run_of, tmp_path):
    async def scene(cast):
        await cast.spawn("a/x", "a/y", concurrency=30)
        for _ in range(30):
            await cast.ring("a/x", "a/y")

    (knot,) = opening(run_of(record(tmp_path / "j", scene)))["standing"]
    assert sorted(call["callee"] for call in knot["calls"]) == ["a/x"] * 12 + ["a/y"] * 12


def test_a_crashed_runs_alarm_does_not_last_until_the_next_run(run_of, tmp_path):
    stuck = [RecoveryInfo("a", ("a/x", "a/y"), None, "aborting", ("b",), 0.0)]
    alarm = RecoveryStalled(time=6, domain="a", in_progress=1, seconds=6)
    crashed = [start(), sample(0, recoveries=stuck), alarm, sample(9, recoveries=stuck)]
    run = run_of(write(tmp_path / "j", [*crashed, start(3, 1e9 + 100), sample(3)]))
    assert run["alarms"] == [[6, 9]]
    headlines = [each for each, _ in groupby(moment["headline"] for moment in run["moments"])]
    assert headlines[-3:] == ["Recovery has stalled", "Nothing is recorded", "No deadlock"]


def test_a_ticket_shows_a_knot_that_no_sample_caught(run_of, tmp_path):
    records = [start(), sample(0), broken(0.2, "a/x", "b/y", "c/z"), sample(0.5)]
    run = run_of(write(tmp_path / "j", records))
    assert run["opens_at"] == run["tickets"][0]["moment"]
    assert {ends: link["role"] for ends, link in links(opening(run)).items()} == {
        ("a/x", "b/y"): "knot",
        ("b/y", "c/z"): "knot",
        ("c/z", "a/x"): "victim",
    }


def test_the_victim_drawn_is_the_call_that_was_withdrawn(run_of, tmp_path):
    ring = "a/x", "b/y", "c/z"
    path = record(tmp_path / "j", lambda cast: cast.ring(*ring), recovery=Recovery())
    records = list(read(path))
    event = next(each for each in records if isinstance(each, DeadlockBroken))
    waits = (wait for each in records if isinstance(each, Sample) for wait in each.waits)
    call = next(wait for wait in waits if wait.call_id == event.call_id)
    run = run_of(path)
    assert links(opening(run))[call.caller, call.callee]["role"] == "victim"
    later = [moment for moment in run["moments"] if moment["id"] > run["opens_at"]]
    assert {moment["knots"] for moment in later} == {0}


def test_ten_thousand_actors_fold_into_a_few_nodes(run_of, tmp_path):
    async def crowd(cast):
        for n in range(40):
            await cast.ring(f"d{n % 10}/a{n}", f"d{(n + 1) % 10}/b{n}")
        await cast.queue_behind("d7/a27", *(f"d1/w{n}" for n in range(2420)))
        await cast.spawn(*(f"d2/idle{n}" for n in range(7500)))

    moment = opening(run_of(record(tmp_path / "j", crowd, seconds=1)))
    nodes = {node["id"]: node for node in moment["graph"]["nodes"]}
    assert (moment["actors"], moment["knots"]) == (10_000, 40)
    assert len(nodes) <= 30
    assert nodes["d7/a27"]["role"] == nodes["d8/b27"]["role"] == "knot", "it holds up the most"
    assert [node["label"] for node in nodes.values() if node["role"] == "bystander"] == [
        "1,920 actors"
    ]
    assert moment["caveats"] == ["The sample left out 500 waits.", "Not listed: 30 more knots."]


def test_a_knot_too_long_to_draw_is_still_closed(run_of, tmp_path):
    ring = [f"a/agent{n}" for n in range(100)]
    moment = opening(run_of(record(tmp_path / "j", lambda cast: cast.ring(*ring))))
    around = {source: target for source, target in links(moment) if source != target}
    assert sorted(around) == sorted(around.values())
    assert "76 more" in [node["label"] for node in moment["graph"]["nodes"]]


def test_nothing_overlaps_and_each_node_is_in_its_domain(run_of, tmp_path):
    run = run_of(record(tmp_path / "j", tangle))
    plan = opening(run)["plan"]
    for one, other in combinations(plan["boxes"].values(), 2):
        assert any(
            a[axis] + a[size] < b[axis]
            for a, b in ((one, other), (other, one))
            for axis, size in (("x", "width"), ("y", "height"))
        )
    assert len(set(map(tuple, plan["places"].values()))) == len(plan["places"])
    for node in opening(run)["graph"]["nodes"]:
        (x, y), box = plan["places"][node["id"]], plan["boxes"][node["domain"]]
        assert (0 < x - box["x"] < box["width"], 0 < y - box["y"] < box["height"]) == (True, True)


def test_a_long_journal_is_thinned_but_keeps_its_totals_alarms_and_knots(run_of, tmp_path):
    stuck = [RecoveryInfo("a", ("a/x", "a/y"), None, "claiming", ("b",), 3000.0)]
    records = [start()]
    for time in range(8000):
        recoveries = stuck if 3000 <= time < 3008 else []
        records.append(sample(time, recoveries=recoveries, completed=7 * time))
        if time == 3006:
            records.append(RecoveryStalled(time=time, domain="a", in_progress=1, seconds=6))
        if time < 500 or time == 6001:
            records.append(broken(time, f"a/p{time}", "a/q"))
    run = run_of(write(tmp_path / "j", records))
    first, last = run["moments"][0], run["moments"][-1]
    assert run["thinned"]
    assert 200 < len(run["moments"]) <= MAX_MOMENTS + DISTINCT_BREAKS + 1
    assert (first["completed"], last["completed"], last["broken"]) == (0, 7 * 7999, 501)
    assert run["totals"] == {"deadlock.broken": 501, "recovery.stalled": 1}
    assert run["alarms"] == [[3006, 3008]]
    assert opening(run)["headline"] == "Recovery has stalled"
    assert len(run["tickets"]) == DISTINCT_BREAKS
    assert run["tickets"][-1]["victim"] == "a/p6001.answer"
    assert len(run["events"]) == DISTINCT_BREAKS + 1


@pytest.mark.parametrize(
    "records",
    [
        [start()],
        [start(), broken(1, "a/x")],
        [start(), replace(broken(1, "a/x"), cycle=())],
        [start(), sample(0, recoveries=[RecoveryInfo("a", (), None, "", (), 5.0)])],
    ],
    ids=["only a start", "a knot of one", "a break with no cycle", "a recovery with no cycle"],
)
def test_an_odd_journal_opens(run_of, tmp_path, records):
    run = run_of(write(tmp_path / "j", records))
    moment = opening(run)
    assert {node["id"] for node in moment["graph"]["nodes"]} == set(moment["plan"]["places"])


def test_a_run_counts_once_however_often_and_under_whatever_name_it_is_given(run_of, tmp_path):
    records = [start(), sample(0), broken(1, "a/x", "a/y"), sample(2, completed=5)]
    whole, backup = write(tmp_path / "j", records), write(tmp_path / "backup", records[:3])
    twice = write(tmp_path / "twice", records * 2)
    os.link(whole, tmp_path / "link")
    for paths in ([whole, whole], [whole, tmp_path / "link"], [backup, whole], [twice]):
        run = run_of(*paths)
        assert (run["totals"], run["moments"][-1]["completed"]) == ({"deadlock.broken": 1}, 5)
        assert run["marks"] == []


def test_a_journal_may_come_through_a_pipe(run_of, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    records = [start(), sample(0), broken(1, "a/x", "a/y")]
    threading.Thread(target=write, args=(pipe, records), daemon=True).start()
    assert run_of(pipe)["totals"] == {"deadlock.broken": 1}


@pytest.mark.parametrize(
    ("options", "times"),
    [
        (["--since", "25m"], [1800, 2400, 3000]),
        (["--until", "1000s"], [0, 600]),
        (["--since", "2001-09-09T02:00Z", "--until", "2001-09-09 04:20+02:00"], [1200, 1800]),
        (["--since", "2:10+00:00", "--until", "0.75h"], [1800, 2400]),
    ],
)
def test_a_time_range_shows_and_counts_only_its_stretch(run_of, tmp_path, options, times):
    records = [start()]  # at 01:46:40 UTC
    for time in range(0, 3001, 100):
        records.append(sample(time, completed=time))
        records += [broken(time, "a/x", "a/y")] if time % 600 == 0 else []
    run = run_of(write(tmp_path / "j", records), *options)
    assert [ticket["time"] for ticket in run["tickets"]] == times
    assert run["moments"][-1]["broken"] == run["totals"]["deadlock.broken"] == len(times)
    assert (
        times[0] - 600 < run["moments"][0]["time"] <= run["moments"][-1]["time"] < times[-1] + 600
    )
    assert [bar["per_second"] for bar in run["throughput"]] == pytest.approx(
        [1] * len(run["throughput"])
    )


def test_an_alarm_from_before_a_time_range_still_stands_in_it(run_of, tmp_path):
    stuck = [RecoveryInfo("a", ("a/x", "a/y"), None, "aborting", ("b",), 0.0)]
    alarm = RecoveryStalled(time=6, domain="a", in_progress=1, seconds=6)
    records = [start(), sample(0, recoveries=stuck), alarm, sample(90, recoveries=stuck)]
    run = run_of(write(tmp_path / "j", records), "--since", "30s", "--until", "40s")
    assert (opening(run)["headline"], run["alarms"]) == ("Recovery has stalled", [[30, 40]])


def test_a_stalled_turn_in_a_journal_of_the_first_release_is_stuck_until_it_ends(run_of, tmp_path):
    waits = [
        WaitInfo("a:1", "a", "a/x", "work", "running", certain=True),
        WaitInfo("a:2", "a/y", "a/x", "answer", "queued", certain=True),
    ]
    stalled = TurnStalled(time=31, domain="a", address="a/x", method="work", seconds=30)
    records = [start(), sample(1, waits=waits), stalled, sample(601, waits=waits), sample(602)]
    moments = run_of(write(tmp_path / "j", records))["moments"]
    said = {moment["time"]: (moment["headline"], moment["sentence"]) for moment in moments}
    assert said[601] == ("1 turn is stuck", "a/x.work has run for 10 min, with 1 call behind it.")
    assert said[602][0] == "No deadlock"


NODES = "shop~n000000001", "shop~n000000002"


def of_node(index, time, *, version=1, members=NODES, dead=0, **fields):
    share = 256 // len(members)
    nodes = [NodeInfo("shop", it, "ready", share, it == NODES[index], version) for it in members]
    stores = [StoreInfo("shop", 0, dead, None)] if dead else []
    return sample(time, ["shop"], nodes=nodes, stores=stores, **fields)


def test_of_several_nodes_the_newest_shares_and_dead_letters_stand(run_of, tmp_path):
    one = [start(), of_node(0, 0, dead=3), of_node(0, 5, version=2, members=NODES[:1])]
    other = [start(), of_node(1, 1, dead=3), of_node(1, 4.5, dead=3)]
    paths = write(tmp_path / "a", one), write(tmp_path / "b", other)
    for order in (paths, paths[::-1]):
        *before, last = run_of(*order)["moments"]
        assert {moment["headline"] for moment in before} == {"3 scheduled calls are dead"}
        assert last["headline"] == "No deadlock"
        assert [(it["node"], it["partitions"]) for it in last["nodes"]] == [(NODES[0], 256)]


def test_calls_between_nodes_correct_their_clocks(run_of, tmp_path):
    sent = WaitInfo(f"{NODES[0]}:1", "shop/a/x", "shop/a/y", "answer", "sent", certain=True)
    received = replace(sent, caller="shop", state="queued")
    one = [start(), of_node(0, 1), of_node(0, 1.5, waits=[sent])]
    other = [start(0, 1e9 + 20), of_node(1, 1), of_node(1, 1.5, waits=[received])]
    run = run_of(write(tmp_path / "a", one), write(tmp_path / "b", other))
    assert run["notes"] == ["The clock of b was about 20 s ahead, and is corrected here."]


def test_a_knot_stands_though_one_nodes_sample_has_only_its_own_half(run_of, tmp_path):
    cycle = "shop/a/x", "shop/a/y"
    recovery = RecoveryInfo("shop", cycle, (1, NODES[0]), "aborting", NODES[1:], 1.0)
    sent = WaitInfo(f"{NODES[0]}:1", *cycle, "answer", "sent", certain=True)
    records = [start(), of_node(0, 2, waits=[sent], recoveries=[recovery])]
    last = run_of(write(tmp_path / "a", records))["moments"][-1]
    assert (last["knots"], last["graph"]["domains"]) == (1, ["shop"])
