import asyncio
import json
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import unknot.dashboard
from tests.facade.dashboard.apps import HOSTILE, HOSTILE_ERROR, Cast, record, tangle, write
from tests.facade.dashboard.records import broken, sample, start
from unknot import Federation, Recovery, tell
from unknot.cli import main

PLACES = "nodes => nodes.map(node => [node.firstChild.textContent, node.getAttribute('transform')])"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.html"
    off_this_thread(main, ["demo", "--html", str(path)])
    return path.as_uri()


def off_this_thread(function, *arguments, **keywords):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def tile(scope, name):
    return scope.locator(".tiles div").filter(has_text=name).locator("dd")


def test_the_demo_opens_on_the_interlock_beside_its_cure(visit, demo):
    page = visit(demo)
    failure, cure = page.locator(".run").nth(0), page.locator(".run").nth(1)
    expect(failure.locator(".verdict")).to_contain_text(
        re.compile(r"alpha → beta → gamma → alpha\), and nothing has completed for 2\d min")
    )
    expect(failure.locator(".stage .link.interlock")).to_have_count(3)
    expect(failure.locator(".stage .link.knot")).to_have_count(6)
    expect(failure.locator(".progress")).to_contain_text("alarm for 41 min")
    expect(failure.locator(".event", has_text="recovery.interlocked")).to_have_count(3)
    expect(cure.locator(".stage .link.victim")).to_have_count(1)
    expect(cure.locator(".stage .link.interlock")).to_have_count(0)
    expect(cure.locator(".ticket")).to_have_count(3)
    assert failure.bounding_box()["y"] == cure.bounding_box()["y"]

    opened = dict(cure.locator(".node.actor").evaluate_all(PLACES))
    for ticket in cure.locator(".ticket").all():
        ticket.click()
        victim = re.search(r"[a-z]+/reviewer", ticket.inner_text())[0]
        expect(cure.locator(".stage .link.victim")).to_contain_text(f"waits for {victim}")
        assert dict(cure.locator(".node.actor").evaluate_all(PLACES)).items() <= opened.items()

    failure.get_by_role("slider").press("End")
    expect(failure.locator(".verdict strong")).to_have_text("No deadlock")
    expect(tile(failure, "recoveries")).to_have_text("0")
    failure.locator(".event", has_text="recovery.stalled").first.click()
    expect(failure.locator(".verdict strong")).to_have_text("Recovery has stalled")
    failure.locator(".chart").click()
    expect(failure.locator("output b")).to_have_text(re.compile(r"^(18|19|20) min"))
    cure.get_by_role("button", name="Play").click()
    expect(cure.locator(".verdict strong")).to_have_text("No deadlock")

    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert failure.bounding_box()["y"] < cure.bounding_box()["y"]


def test_only_a_recorded_domain_is_said_to_have_no_waits(visit, write_page, tmp_path):
    records = [start(), sample(0), broken(0.2, "a/x", "b/y"), sample(0.5)]
    page = visit(write_page("dashboard", write(tmp_path / "j", records)).as_uri())
    page.get_by_role("slider").press("End")
    expect(page.locator(".stage .domain")).to_have_text(["aano waits", "bb"])


def test_each_kind_of_wait_has_its_own_shape_and_nothing_else_may_load(
    visit, write_page, tmp_path, complaints
):
    page = visit(write_page("dashboard", off_this_thread(record, tmp_path / "j", tangle)).as_uri())
    links = page.locator(".stage .link").evaluate_all("all => all.map(a => a.classList.value)")
    assert sorted(links) == sorted(
        f"link {kind}" for kind in ["knot", "knot", "knot", "bystander", "plain", "plain presumed"]
    )
    expect(page.locator(".node.crowd.bystander")).to_contain_text("40 actors")
    expect(page.locator(".stage")).not_to_contain_text("idle")
    shapes = page.locator(".legend .link").evaluate_all("""all => all.map(link => {
        const [line, head] = ['.line', '.head'].map(s => getComputedStyle(link.querySelector(s)));
        const isHollow = head.fill !== head.stroke;
        return [line.strokeWidth, line.strokeDasharray, isHollow, link.children.length].join();
    })""")
    assert len(set(shapes)) == len(shapes) == 7

    refused = page.evaluate("""() => new Promise(resolve => {
        const refused = [];
        addEventListener('securitypolicyviolation', event => {
            if (refused.push(event.effectiveDirective) === 2) resolve(refused.sort());
        });
        document.head.append(Object.assign(document.createElement('script'), {text: 'alert(1)'}));
        fetch(location.href).catch(() => {});
    })""")
    assert refused == ["connect-src", "script-src-elem"]
    page.close()
    complaints[:] = [each for each in complaints if "Content Security Policy" not in each]


async def hostile(cast):
    await cast.ring(f"constructor/{HOSTILE}", "toString/__proto__")
    await cast.overload(f"constructor/x{HOSTILE}")
    await tell(cast.refs[f"constructor/x{HOSTILE}"].fail)


def expect_only_text(page):
    expect(page.locator(".event", has_text="call.lost")).to_contain_text(HOSTILE_ERROR)
    expect(page.locator(".executor h4").first).to_have_text(f"constructor/x{HOSTILE}")
    expect(tile(page.locator(".executor"), "refused")).to_have_text("6")
    page.locator(".ticket").click()
    expect(page.locator(".verdict strong")).to_have_text("A deadlock is broken")
    expect(page.locator(".stage .link.victim")).to_contain_text(HOSTILE)
    expect(page.locator(".node.knot", has_text=HOSTILE)).to_have_count(1)
    assert page.locator("img, a, main script, .verdict b, .rows b").count() == 0
    assert page.locator("script").count() == 3


def test_a_recording_keeps_names_as_text_and_shows_what_is_missing(visit, write_page, tmp_path):
    journal = off_this_thread(record, tmp_path / "&lt;$x.jsonl", hostile, recovery=Recovery())
    journal.write_bytes(journal.read_bytes() + b'{"kind":"dead')
    page = visit(write_page("dashboard", journal).as_uri())
    expect(page).to_have_title("&lt;$x.jsonl · unknot")
    expect_only_text(page)
    expect(page.locator("header .caveats")).to_contain_text("1 of the records")
    page.get_by_label("Kind of event").select_option("journal.dropped")
    expect(page.locator(".event")).to_contain_text("1 record is missing here")


def test_a_replay_has_the_reports_figures_under_the_traces_names(
    visit, write_page, tmp_path, capsys
):
    rows = [
        {"time": n / 4, "duration": 1 + n % 7, "deadline": 9, "method": HOSTILE_ERROR}
        for n in range(300)
    ]
    trace = tmp_path / "<i>.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    page = visit(off_this_thread(write_page, "replay", trace, "--json").as_uri())
    policies = json.loads(capsys.readouterr().out)["policies"]
    runs = page.locator(".run").all()
    for run, name in zip(runs, ("rule_60s_fifo", "admission"), strict=True):
        total = policies[name]["total"]
        counts = {
            "accepted": 300 - total["refused"],
            **{k: total[k] for k in ("refused", "missed")},
        }
        for outcome, count in counts.items():
            expect(tile(run, outcome)).to_have_text(str(count))
        bars = run.locator(".chart").first.evaluate("chart => chart.data.map(trace => trace.y)")
        assert [sum(each) for each in bars] == pytest.approx(list(counts.values()))
        expect(run.locator(".figures")).to_contain_text(HOSTILE_ERROR)
    assert (
        policies["rule_60s_fifo"]["total"]["missed"] > 0 < policies["admission"]["total"]["refused"]
    )
    runs[1].get_by_role("slider").press("Home")
    expect(runs[0].locator("output b")).to_have_text("0.00 s")
    assert page.locator("img, a, i, main script").count() == 0


@contextmanager
def live_app():
    """Yields its URL, and a function that runs a scene on its loop."""
    started, stop = queue.SimpleQueue(), threading.Event()

    async def app():
        federation = Federation(shutdown=0)
        async with federation, unknot.dashboard.serve(federation, interval=0.05) as url:
            started.put((url, Cast(federation), asyncio.get_running_loop()))
            await asyncio.to_thread(stop.wait)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(unknot.run, app)
        try:
            url, cast, loop = started.get(timeout=60)
            yield url, lambda scene: asyncio.run_coroutine_threadsafe(scene(cast), loop).result()
        finally:
            stop.set()
        running.result()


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
