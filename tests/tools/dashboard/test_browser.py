"""Recordings, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.tools.dashboard.apps import HOSTILE_ERROR, record, tangle, write
from tests.tools.dashboard.pages import (
    PLACES,
    expect_fit_for_a_phone,
    expect_only_text,
    expect_readable_graph,
    hostile,
    least_contrast,
    off_this_thread,
    tile,
)
from tests.tools.dashboard.records import broken, sample, start
from unknot import Recovery
from unknot.actors.api.activity import KindInfo, StoreInfo, TurnInfo
from unknot.actors.api.snapshot import RecoveryInfo, WaitInfo
from unknot.cli import main
from unknot.events import DeadlockDetected, DelegationMissed, RecoveryThrashing

pytestmark = pytest.mark.timeout(600)  # a loaded machine can take a minute to open a page


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.html"
    off_this_thread(main, ["demo", "--html", str(path)])
    return path.as_uri()


def test_the_demo_opens_on_the_interlock_beside_its_cure(visit, demo):
    page = visit(demo)
    failure, cure = page.locator(".run").nth(0), page.locator(".run").nth(1)
    story = page.locator(".story")
    expect(story).to_contain_text(re.compile(r"6 jobs finish in 3.7 s.* 41 minutes.*A ticket is"))
    expect(cure.locator("output")).to_contain_text("of 3.66 s")
    expect(failure.locator(".verdict")).to_contain_text(
        re.compile(r"alpha → beta → gamma → alpha\), and nothing has completed for 2\d min")
    )
    expect(failure.locator(".stage .link.interlock")).to_have_count(3)
    expect(failure.locator(".stage .link.knot")).to_have_count(6)
    expect(failure.locator(".progress")).to_contain_text("alarm for 41 min")
    expect(failure.locator(".event", has_text="recovery.interlocked")).to_have_count(3)
    expect(cure.locator(".stage .link.victim")).to_have_count(1)
    expect(cure.locator(".stage .link.interlock")).to_have_count(0)
    expect(cure.locator(".ticket", has_text="ticket")).to_have_count(3)
    assert "ticket" not in failure.locator(".tickets").inner_text().lower()
    for run in (failure, cure):
        expect_readable_graph(run)
        assert run.locator(".stage").evaluate("stage => stage.scrollWidth <= stage.clientWidth")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert least_contrast(page) >= 4.5
    assert failure.bounding_box()["y"] == cure.bounding_box()["y"]

    opened = dict(cure.locator(".node.actor").evaluate_all(PLACES))
    for ticket in cure.locator(".ticket").all():
        ticket.click()
        victim = re.search(r"[a-z]+/reviewer", ticket.inner_text())[0]
        expect(cure.locator(".stage .link.victim")).to_contain_text(f"waits for {victim}")
        assert dict(cure.locator(".node.actor").evaluate_all(PLACES)).items() <= opened.items()

    expect(failure.locator(".knot-card .id")).to_have_count(6)
    expect(failure.locator(".chart .annotation", has_text="drain")).to_have_count(1)
    failure.locator(".event", has_text="An operator drained").first.click()
    expect(failure.locator("header")).to_contain_text("Here an operator ends it with `drain`")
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


def test_a_healthy_apps_panels_leave_no_hole_and_its_table_fits_a_phone(
    visit, write_page, tmp_path
):
    kinds = [KindInfo("a/customer-conversation", 1200, 3.5, 4, 5, -130.0, pending=7, dead=0)]
    journal = write(tmp_path / "j", [start(detailed=True), sample(1, kinds=kinds)])
    page = visit(write_page("dashboard", journal).as_uri())
    assert page.locator(".waits").bounding_box()["y"] == page.locator(".actors").bounding_box()["y"]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".actors .rows").evaluate("rows => rows.scrollWidth <= rows.clientWidth")


def test_in_a_crowded_graph_an_actor_that_is_pointed_at_has_its_arrows_picked_out(
    visit, write_page, tmp_path
):
    ends = [(f"a/caller{one}", f"b/callee{other}") for one in range(6) for other in range(one)]
    ends += [("b/callee0", "b/callee1"), ("b/callee1", "b/callee2")]
    waits = [WaitInfo(str(pair), *pair, "answer", "queued", certain=True) for pair in ends]
    journal = write(tmp_path / "j", [start(), sample(1, "ab", waits)])
    page = visit(write_page("dashboard", journal).as_uri())
    page.locator(".node", has_text="a/caller3").hover()
    clear = page.locator(".stage .link").evaluate_all(
        "links => links.filter(it => getComputedStyle(it).opacity == 1).map(it => it.textContent)"
    )
    assert sorted(clear) == [f"a/caller3 waits for b/callee{n}: answer (queued)" for n in range(3)]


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


def test_a_recording_keeps_names_as_text_and_shows_what_is_missing(visit, write_page, tmp_path):
    journal = off_this_thread(record, tmp_path / "&lt;$x.jsonl", hostile, recovery=Recovery())
    journal.write_bytes(journal.read_bytes() + b'{"kind":"dead')
    page = visit(write_page("dashboard", journal).as_uri())
    expect(page).to_have_title("&lt;$x.jsonl · unknot")
    expect_only_text(page)
    expect(page.locator("header .caveats")).to_contain_text("1 of the records")
    page.get_by_label("Kind of event").select_option("journal.dropped")
    expect(page.locator(".event")).to_contain_text("1 record is missing here")


@pytest.mark.parametrize("options", [[], ["--take-counters"]], ids=str)
def test_a_replay_has_the_reports_figures_under_the_traces_names(
    visit, write_page, tmp_path, capsys, options
):
    rows = [
        {"time": n / 4, "duration_s": 1 + n % 7, "deadline_s": 9, "method": HOSTILE_ERROR}
        for n in range(300)
    ]
    rows[2]["duration_s"] = 100  # the rule runs it to its end, and so ends later
    trace = tmp_path / "<i>.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    page = visit(off_this_thread(write_page, "replay", trace, "--json", *options).as_uri())
    report = json.loads(capsys.readouterr().out)
    policies = report["policies"]
    assert (policies["admission"]["total"]["countered"] > 0) == bool(options)
    runs = page.locator(".run").all()
    for run, name in zip(runs, ("rule_60s_fifo", "admission"), strict=True):
        total = policies[name]["total"]
        counts = {
            "accepted": 300 - total["refused"],
            **{k: total[k] for k in ("refused", "missed")},
        }
        assert (
            run.locator(".tiles").inner_text().split()
            == (
                f"offered 300 accepted {counts['accepted']} "
                f"refused, {total['refused_share']:.1%} {total['refused']} "
                f"countered, {total['countered_share']:.1%} {total['countered']} "
                f"missed, {total['missed_share']:.2%} {total['missed']} "
                f"goodput {total['goodput']:.1%} load {report['load']:.2f}"
            ).split()
        )
        bars = run.locator(".chart").first.evaluate("chart => chart.data.map(trace => trace.y)")
        assert [sum(each) for each in bars] == pytest.approx(list(counts.values()))
        expect(run.locator(".figures")).to_contain_text(HOSTILE_ERROR)
    assert (
        policies["rule_60s_fifo"]["total"]["missed"] > 0 < policies["admission"]["total"]["refused"]
    )
    totals = page.locator(".tiles").all_inner_texts()
    assert len(set(page.locator("output b").all_inner_texts())) == 2  # they end at different times
    for moved, other in (runs, runs[::-1]):
        moved.get_by_role("slider").press("Home")
        expect(other.locator("output b")).to_have_text("0.00 s")
        moved.get_by_role("slider").press("End")
        assert page.locator(".tiles").all_inner_texts() == totals
    assert page.locator("img, a, i, main script").count() == 0


def knotted(page):
    return set(page.locator(".node.knot title").all_text_contents())


def test_a_click_on_a_deadlocks_event_shows_that_knot(visit, write_page, tmp_path):
    records = [start(), sample(0)]
    for number in range(300):  # all in one instant, and three of them rare
        cycle = (f"a/rare{number}", "b/y") if number in (7, 8, 150) else ("a/x", "a/y")
        found = DeadlockDetected(time=1, domain="a", cycle=cycle, methods=(), certain=True)
        records += [found, broken(1, *cycle)]
    page = visit(write_page("dashboard", write(tmp_path / "j", records)).as_uri())
    expect(page.locator(".tickets .heading")).to_contain_text("54 of 300 kept")
    for number in (7, 8, 150):
        rows = page.locator(".event, .ticket").filter(has_text=f"a/rare{number}").all()
        assert len(rows) == 3
        for row in rows:
            page.locator(".ticket").last.click()
            assert knotted(page) == {"a/x", "a/y"}
            row.click()
            assert knotted(page) == {f"a/rare{number}", "b/y"}
            expect_readable_graph(page)
    page.locator(".ticket").last.click()
    expect_readable_graph(page)


def long_run(began, *, ends_frozen=False):
    """An hour of work with some deadlocks. Its very last sample has a call that no other has."""
    records = [start(0, began, detailed=True)]
    for time in range(0, 3600, 2):
        records.append(sample(time, completed=10 * time))
        records += [broken(time, "a/x", "a/y")] if time % 1000 == 0 else []
    cycle = "a/last", "a/words"
    frozen = [RecoveryInfo("a", cycle, None, "escalated", (), 3599.0)] if ends_frozen else []
    waits = [WaitInfo("a:9", *cycle, "answer", "queued", certain=True)]
    return [*records, sample(3599, waits=waits, recoveries=frozen, completed=35_990)]


def test_a_kill_and_a_restart_are_marked_with_their_date_and_zone(visit, write_page, tmp_path):
    records = [*long_run(1e9), *long_run(1e9 + 4000, ends_frozen=True)]
    url = write_page("dashboard", write(tmp_path / "j", records)).as_uri()
    page = visit(url, timezone_id="Asia/Tokyo")
    expect(page.locator(".verdict strong")).to_have_text("The process died after 12:53:19")
    expect(page.locator(".verdict .also")).to_contain_text("1 deadlock stands")
    expect(page.locator("output")).to_have_text(re.compile(r"12:53:19.000 9 Sept? 2001, GMT\+9"))
    for label, count in [("killed", 2), ("restart", 1)]:
        expect(page.locator(".chart .annotation", has_text=label)).to_have_count(count)
    page.locator(".event", has_text="died between 11:46:39 and 11:53:20").click()
    expect(page.locator("output b")).to_have_text("11:46:39.000")
    expect(page.locator(".stage .link")).to_contain_text("a/last waits for a/words")
    page.locator(".event", has_text="starts again").click()
    expect(page.locator("output b")).to_have_text("11:53:20.000")
    rates = page.locator(".chart").evaluate("chart => chart.data[1].y")
    assert (min(rates), max(rates)) == pytest.approx((0, 10))


@pytest.mark.parametrize("skew", [0, 0.05, 7.3, -3600])
def test_journals_with_skewed_clocks_are_lined_up_by_their_shared_calls(
    visit, write_page, tmp_path, skew
):
    one, other = [start(500)], [start(9, 1e9 + skew)]
    for step in range(40):  # a call is open in every other five seconds
        call = f"a:{step // 5}"
        sent = [WaitInfo(call, "a/x", "b/y", "answer", "sent", certain=True)] * (step // 5 % 2)
        received = [WaitInfo(call, "a", "b/y", "answer", "queued", certain=True)] * len(sent)
        one.append(sample(500 + step, "a", sent))
        other.append(sample(9.3 + step, "b", received))
        other += [broken(26.5, "b/p", "b/q")] if step == 17 else []
    paths = write(tmp_path / "a.jsonl", one), write(tmp_path / "b.jsonl", other)
    page = visit(write_page("dashboard", *paths).as_uri(), timezone_id="UTC")
    expect(page.locator(".stage .link.plain")).to_have_text("a/x waits for b/y: answer (queued)")
    expect(page.locator("output b")).to_have_text(re.compile(r"^01:46:57\."))  # 17.5 s in
    note = {7.3: "b.jsonl was about 7.6 s ahead", -3600: "b.jsonl was about 60 min behind"}
    if skew in note:
        expect(page.locator("header .caveats")).to_contain_text(note[skew])
    else:
        expect(page.locator("header .caveats")).not_to_contain_text("clock")


def test_on_a_phone_a_swipe_over_a_chart_scrolls_and_a_tap_moves_the_time(visit, demo):
    page = visit(demo, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    expect_fit_for_a_phone(page)
    waits = page.locator(".waits").first
    assert waits.locator(".node.actor text").first.bounding_box()["height"] >= 12
    expect(waits.locator(".node.actor")).not_to_contain_text(["…"])
    waits.get_by_role("button", name="Enlarge").tap()
    expect_readable_graph(waits)
    waits.get_by_role("button", name="Fit").tap()
    expect_fit_for_a_phone(page)
    chart, readout = page.locator(".chart").first, page.locator("output b").first
    chart.scroll_into_view_if_needed()
    box, before, top = chart.bounding_box(), readout.inner_text(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] - 40, box["y"] + 120
    touch = page.context.new_cdp_session(page)
    for kind, up in [("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 6))]:
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - up}]}
        )
    page.wait_for_function("top => scrollY > top", arg=top)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert readout.inner_text() == before
    chart.tap(position={"x": box["width"] - 40, "y": 120})
    expect(readout).to_have_text(re.compile(r"^3\d min"))


def test_the_headline_is_the_worst_thing_and_the_rest_follow_it(visit, write_page, tmp_path):
    cycle = "a/x", "(outside)/supplier"
    knot = {"recoveries": [RecoveryInfo("a", cycle, None, "escalated", (), 0.0)]}
    turn = TurnInfo("a:1", "a/z", "buy", 0.0, 3, ("ask from b",), ("(outside)/supplier",))
    store = {"stores": [StoreInfo("a", 7, 2, 1.0)]}
    kind = {"kinds": [KindInfo("a/chat", 1200, 3.5, 4, 5, None, pending=7, dead=2)]}
    where = {"domain": "a", "address": "a/x", "method": "ask"}
    records = [
        start(detailed=True),
        sample(1),
        DelegationMissed(time=9, proposer="b", started=True, penalty=0, **where),
        RecoveryThrashing(time=9, victims=80, finished=1, **where),
        sample(10, stuck=[turn], **knot, **store, **kind),
        sample(11, stuck=[turn], **store),
        sample(40, stuck=[turn], **store),
        sample(41, **store),
        sample(42, stores=[StoreInfo("a", 7, 2, None)]),
        sample(80, stores=[StoreInfo("a", 7, 2, None)]),
        sample(81, last=True),
    ]
    worst_first = [
        "1 deadlock stands",
        "Recovery is thrashing",
        "1 turn is stuck",
        "The store is away",
        "1 promise missed in the last minute",
        "2 scheduled calls are dead",
        "No deadlock",
    ]
    page = visit(write_page("dashboard", write(tmp_path / "j", records)).as_uri())
    slider, headline = page.get_by_role("slider"), page.locator(".verdict strong")
    slider.press("Home")
    while headline.inner_text() != worst_first[0]:
        slider.press("ArrowRight")
    expect(page.locator(".also em")).to_have_text([f"{each}." for each in worst_first[1:-1]])
    expect(page.locator(".stuck-card")).to_contain_text("waits for (outside)/supplier")
    expect(page.locator(".node.knot", has_text="(outside)/supplier")).to_have_count(1)
    row = ["a/chat/* 1,200 active", "3.5", "4", "5", "", "7", "2"]
    expect(page.locator(".actors td")).to_have_text(row)
    assert least_contrast(page) >= 4.5
    seen = []
    for _ in range(int(slider.get_attribute("max"))):
        seen.append(headline.inner_text())
        slider.press("ArrowRight")
    assert list(dict.fromkeys(seen)) == worst_first
