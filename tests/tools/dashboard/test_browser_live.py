"""Live pages, in Chromium."""

import asyncio
import re
import statistics
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.tools.dashboard.apps import DETECT
from tests.tools.dashboard.pages import (
    PLACES,
    expect_only_text,
    expect_readable_graph,
    hostile,
    live_app,
    tile,
)
from unknot import Recovery, tell
from unknot.actors.api import long_turns
from unknot.dashboard import live
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.timeout(600)  # a loaded machine can take a minute to open a page


@pytest.fixture
def watch(visit):
    """`with watch(url) as page` closes the page before its app goes, which it would complain of."""
    return lambda url, **settings: closing(visit(url, **settings))


async def slow_call(cast):
    await cast.spawn("a/slow")
    await tell(cast.refs["a/slow"].work, 3600)
    await cast.queue_behind("a/slow", "b/first")


def test_a_live_page_follows_the_app_and_says_when_it_has_gone(visit, complaints):
    with live_app() as (url, play):
        page = visit(url)
        expect(page.locator("#status")).to_have_text("live")
        expect(page.locator(".stage")).to_have_text("No actor waits for another.")
        play(slow_call)
        expect(page.locator(".stage .link")).to_contain_text("b/first waits for a/slow")
        page.get_by_role("button", name="Pause").click()
        play(lambda cast: cast.queue_behind("a/slow", "b/second"))
        play(hostile)
        expect(page.locator(".ticket")).to_have_count(1)
        expect(page.locator(".stage .link")).to_have_count(1)
        page.get_by_role("button", name="Follow").click()
        expect(page.locator(".stage .link")).to_have_count(2)
        expect_only_text(page)
        assert complaints == []
    expect(page.get_by_role("alert")).to_contain_text("The app has gone")
    expect(page.locator(".stage .link.victim")).to_have_count(1)
    page.close()
    complaints[:] = [each for each in complaints if "net::ERR_" not in each]


async def backlog(cast):
    await cast.spawn("a/slow", "a/quick", "b/idle")
    for _ in range(501):
        await tell(cast.refs["a/slow"].work, 3600)


def test_an_operator_sees_a_backlog_then_its_stuck_turn_and_copies_its_id(watch, monkeypatch):
    monkeypatch.setattr(long_turns, "STUCK_AFTER", 1e9)
    clipboard = ["clipboard-read", "clipboard-write"]
    with (
        live_app(recovery=Recovery("off")) as (url, play),
        watch(url, permissions=clipboard) as page,
    ):
        play(backlog)
        expect(page.locator(".verdict strong")).to_have_text("500 calls are backed up")
        expect(page.locator(".verdict")).to_contain_text("a/slow has 500 calls queued")
        names = page.locator(".actors td:first-child")
        expect(page.locator(".actors tbody tr").first).to_contain_text("a/slow01 of 1500")
        page.get_by_role("button", name="actor", exact=True).click()
        expect(names).to_have_text(["a/quick", "a/slow", "b/idle"])
        page.get_by_label("Search the actors").fill("A/")
        page.get_by_role("button", name="queued").click()
        expect(names).to_have_text(["a/slow", "a/quick"])

        monkeypatch.setattr(long_turns, "STUCK_AFTER", 0.0)
        expect(page.locator(".verdict strong")).to_have_text("1 turn is stuck")
        expect(page.locator("header .caveats")).to_have_text("Deadlock detection is off.")
        card = page.locator(".stuck-card")
        expect(card.locator(".awaits")).to_have_text(re.compile(r"apps.py:\d+ in Agent.work$"))
        expect(card.locator(".behind")).to_contain_text("500 calls: 500 × work from a")
        expect(card.locator(".age")).not_to_have_text(card.locator(".age").inner_text())
        card.get_by_role("button", name="Copy").click()
        call_id = page.evaluate("navigator.clipboard.readText()")
        assert play(lambda cast: cast.federation.abort(call_id))
        expect(card.locator(".behind")).to_contain_text("499 calls")
        expect(names).to_have_text(["a/slow", "a/quick"])


def test_a_paused_page_says_so_and_tells_of_new_trouble(watch):
    with live_app(recovery=DETECT) as (url, play), watch(url) as page:
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#status")).to_have_text("paused")
        play(lambda cast: cast.ring("a/x", "a/y"))
        expect(page.get_by_role("alert")).to_contain_text("Now: 1 deadlock stands")
        expect(page.locator(".verdict strong")).to_have_text("No deadlock")
        page.get_by_role("button", name="Follow").click()
        expect(page.locator("#status")).to_have_text("live")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_deadlocks_older_than_the_charts_are_still_listed_and_shown(watch, monkeypatch):
    monkeypatch.setattr(live, "KEEPS_SECONDS", 0.5)
    with live_app() as (url, play), watch(url) as page:
        play(lambda cast: cast.ring("a/x", "a/y"))
        play(lambda cast: tell(cast.refs["a/x"].fail))
        expect(page.locator(".event", has_text="call.lost")).to_be_disabled()
        page.locator(".ticket").click()
        expect(page.locator(".stage .link.victim")).to_have_count(1)
        expect(tile(page, "broken")).to_have_text("1")


def test_a_steady_rate_is_a_flat_chart(watch):
    ended = []

    async def steady(cast):
        await cast.spawn("a/x")
        loop = asyncio.get_running_loop()
        began = loop.time()
        for turn in range(1, 51):
            await asyncio.sleep(began + turn / 10 - loop.time())
            await cast.refs["a/x"].answer()
            ended.append(loop.time() - began - turn / 10)

    with live_app(interval=0.5) as (url, play), watch(url) as page:
        play(steady)
        expect(tile(page, "turns done")).to_have_text("50")
        bars = page.locator(".chart").evaluate("chart => chart.data[1].y")
    # A sample's turns are spread over the half second before it, which blurs each end.
    busy = [bar for bar in bars if bar][1:4]
    # On a loaded machine the turns themselves come late, and the chart is right to show it.
    slack = 1.5 + 20 * max(ended)
    assert busy == pytest.approx([10] * len(busy), abs=slack)
    assert statistics.mean(busy) == pytest.approx(10, abs=slack / 2)


LONG = "customer-support-agent-{:04}-for-the-european-region"


async def busy_app(cast):
    """Six domains, in each of which three actors hold up about 37 calls each."""
    for domain in range(6):
        slow = [f"d{domain}/{LONG.format(n)}" for n in range(3)]
        await cast.spawn(*slow, *(f"d{domain}/idle{n}" for n in range(1552)))
        for n, address in enumerate(slow):
            await tell(cast.refs[address].work, 3600)
            await cast.queue_behind(address, *(f"d{(domain + 1) % 6}/w{n}-{k}" for k in range(37)))


async def churn(cast, turn):
    await cast.spawn(*(f"d{n}/brief{turn}" for n in range(6)))
    for n in range(6):
        await tell(cast.refs[f"d{n}/brief{turn}"].ask, f"d{n}/{LONG.format(turn % 3)}", 0)


def test_a_large_app_has_a_readable_graph_that_stands_still(watch):
    with live_app(recovery=DETECT) as (url, play):
        play(busy_app)
        with watch(url, viewport={"width": 800, "height": 450}) as page:
            expect(page.locator(".node .detail", has_text="37 queued").first).to_be_visible()
            expect(tile(page, "actors")).to_have_text("9,996")
            queues = page.locator(".actors td:nth-child(4)")
            expect(queues.filter(has_text="37")).to_have_count(18)
            expect_readable_graph(page)
            page.get_by_role("button", name="Fit").click()
            page.get_by_role("button", name="Enlarge").click()
            page.locator(".stage").evaluate("stage => stage.scrollTo(120, 30)")
            before = dict(page.locator(".node").evaluate_all(PLACES))
            for turn in range(2):
                play(lambda cast, turn=turn: churn(cast, turn))
                expect(queues.filter(has_text="38")).to_have_count(6 + 6 * turn)
                now = dict(page.locator(".node").evaluate_all(PLACES))
                assert len(before.items() & now.items()) >= 0.7 * len(before)
                assert all(before.get(name, at) == at for name, at in now.items() if "-eu" in name)
            scroll = page.locator(".stage").evaluate("stage => [stage.scrollLeft, stage.scrollTop]")
            assert scroll == [120, 30]
            expect_readable_graph(page)


def test_a_live_page_over_nats_shows_a_knot_through_another_federation(watch, nats_server):
    one, other = (live_app(recovery=DETECT, transport=NatsTransport(nats_server.url)) for _ in "ab")
    with one as (url, play_a), other as (_, play_b), watch(url) as page:
        play_a(lambda cast: cast.spawn("a/x"))
        play_b(lambda cast: cast.spawn("b/y"))
        gate = threading.Event()
        play_a(lambda cast: tell_when(cast, "a/x", "b/y", gate))
        play_b(lambda cast: tell_when(cast, "b/y", "a/x", gate))
        gate.set()
        expect(page.locator(".verdict strong")).to_have_text(re.compile("stands|stalled"))
        expect(page.locator(".stage .link.knot")).to_have_count(2)
        expect(page.locator(".knot-card .call")).to_have_count(2)
        call = page.locator(".knot-card .call", has_text="b/y → a/x.answer")
        call_id = call.locator(".id").inner_text()
        assert play_a(lambda cast: cast.federation.abort(call_id))
        expect(page.locator(".verdict strong")).to_have_text("No deadlock")


async def tell_when(cast, address, peer, gate):
    await tell(cast.refs[address].ask_when, gate, peer)
