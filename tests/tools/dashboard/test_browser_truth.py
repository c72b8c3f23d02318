"""What the page and the commands say of goodput, of turns that do not end, and of deaths."""

import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.actors.test_aborts import Stubborn
from tests.tools.dashboard.apps import record, write
from tests.tools.dashboard.pages import live_app, off_this_thread, tile
from tests.tools.dashboard.records import sample, start
from tests.tools.dashboard.test_headlines import fail_for_good
from unknot import SLA, Admission, Restart, delegate, tell
from unknot.actors.assembly import open_calls
from unknot.cli import main
from unknot.dashboard.journals import merge
from unknot.journal.records import Alive

pytestmark = pytest.mark.timeout(600)
TOKEN = "a-token-for-these-tests"


async def tasks_that_end_badly(cast):
    await cast.spawn("a/cancels", "a/raises", concurrency=20, admission=Admission())
    sla = SLA(600)
    for ref in cast.refs.values():
        for _ in range(20):
            await ref.work(1)
    run = delegate(cast.refs["a/cancels"].work, sla)
    tasks = [asyncio.ensure_future(run(1)) for _ in range(20)]
    await asyncio.sleep(0.1)
    for task in tasks:
        task.cancel()
    for _ in range(3):
        with suppress(ValueError):
            await delegate(cast.refs["a/raises"].fail, sla)()
    await delegate(cast.refs["a/raises"].work, sla)(1)


def test_goodput_counts_only_results_and_an_old_journal_has_none(visit, write_page, tmp_path):
    path = off_this_thread(record, tmp_path / "j", tasks_that_end_badly)
    page = visit(write_page("dashboard", path).as_uri())
    cancels, raises = (page.locator(".executor", has_text=it) for it in ("a/cancels", "a/raises"))
    expect(tile(cancels, "goodput")).to_have_text("0.0%")
    expect(tile(cancels, "cancelled")).to_have_text("20")
    expect(tile(raises, "goodput")).to_have_text("25.0%")
    expect(tile(raises, "failed")).to_have_text("3")
    path.write_text(re.sub(r',"(on_time|failed|cancelled)":\d+', "", path.read_text()))
    write_page("dashboard", path)
    page.reload()
    expect(tile(cancels, "goodput")).to_have_text("not recorded")


async def stubborn(cast):
    await cast.spawn("a/broken", restart=Restart(limit=1))
    await fail_for_good(cast.refs["a/broken"])
    await tell((await cast.domains["a"].spawn(Stubborn, "x")).swallow, 3)
    ref = await cast.domains["a"].spawn(Stubborn, "y")
    cast.call = asyncio.gather(ref.clean_up(3600), return_exceptions=True)
    await asyncio.sleep(0.05)
    return cast.federation.snapshot().waits[0].call_id


def test_turns_that_outlive_an_abort_or_a_drain_are_told_of_until_the_app_has_gone(
    visit, complaints, capsys, monkeypatch
):
    monkeypatch.setenv("UNKNOT_OPERATOR_TOKEN", TOKEN)
    monkeypatch.setattr(open_calls, "SECONDS_TO_END", 0.2)

    def unknot(*arguments):
        try:
            main(arguments)
        except SystemExit as ended:
            return ended.code, capsys.readouterr().out
        return None, capsys.readouterr().out

    with live_app(token=TOKEN) as (url, play):
        call_id, page = play(stubborn), visit(url)
        expect(page.locator(".verdict strong")).to_have_text("1 actor has stopped for good")
        assert "1 actor has stopped for good. a/broken" in unknot("ps", url)[1]
        code, said = unknot("abort", url, call_id)
        assert (code, said.startswith("not ended: ")) == (3, True)
        assert re.search(r"awaits at .* in Stubborn.clean_up\n.*Abort it again", said)
        expect(page.locator(".verdict")).to_contain_text("It was cancelled, but has not ended")
        expect(page.locator(".stuck-card .id")).to_have_text(call_id)
        assert unknot("abort", url, call_id) == (None, f"aborted {call_id}\n")

        for _ in range(2):
            code, said = unknot("drain", url)
            assert (code, "but 1 turn still runs" in said) == (3, True)
        call_id = re.search(r"call id +(\S+)", said)[1]
        code, said = unknot("abort", url, call_id)
        assert (code, "in Stubborn.swallow" in said, "restart" in said) == (3, True, True)
        expect(page.locator(".stuck-card .id")).to_have_text(call_id)
        expect(page.locator(".trouble .advice:visible")).to_have_count(2)
    expect(page.get_by_role("alert")).to_contain_text("The app has gone")
    expect(page.locator(".stuck-card")).to_be_visible()
    assert not re.search(r"\babort\b", page.locator(".trouble").inner_text())
    page.close()
    complaints[:] = [each for each in complaints if "net::ERR_" not in each]


VICTIM = """
import asyncio, sys, time
import unknot
from tests.tools.dashboard.apps import DETECT, Cast
from unknot.journal import Journal, writer

async def main():
    writer.HEARTBEAT = 0.2
    async with unknot.Federation(recovery=DETECT) as app, Journal(app, sys.argv[1], interval=0.1):
        await Cast(app).ring("a/x", "a/y")
        await asyncio.sleep(0.5)
        print(flush=True)
        time.sleep(600)  # a process that is killed has often blocked its loop first

unknot.run(main)
"""


def test_a_kill_is_bounded_opened_on_and_gets_no_advice(visit, write_page, tmp_path):
    path = tmp_path / "j"
    with subprocess.Popen([sys.executable, "-c", VICTIM, path], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(2.5)
            alive = time.time()
        finally:
            process.kill()
    began = json.loads(path.read_text().splitlines()[0])["unix_time"]
    restarted = [start(0, began + 60, detailed=True), sample(0), sample(5, last=True)]
    path.write_bytes(path.read_bytes() + write(tmp_path / "next", restarted).read_bytes())

    page = visit(write_page("dashboard", path).as_uri(), timezone_id="UTC")
    headline = page.locator(".verdict strong").inner_text()
    bounds = re.fullmatch(r"The process died between (\S+).* and (\S+).*", headline).groups()
    near = [f"{datetime.fromtimestamp(alive + n, UTC):%H:%M:%S}" for n in range(-2, 4)]
    assert (bounds[0] in near[:3], bounds[1] in near[3:]) == (True, True)
    expect(page.locator(".event", has_text=headline)).to_have_count(1)
    expect(page.locator(".verdict .also")).to_contain_text("1 deadlock stands")
    expect(page.locator(".knot-card")).to_be_visible()
    assert not re.search(r"\babort\b", page.locator(".trouble").inner_text())


def test_a_journal_that_is_still_being_written_shows_no_death(tmp_path):
    records = [start(0, time.time(), detailed=True, heartbeat=600), sample(0)]
    (run,) = merge([write(tmp_path / "j", records)]).runs
    assert [moment.headline for moment in run.moments] == ["No deadlock"] * len(run.moments)


@pytest.mark.parametrize(
    ("heartbeat", "restart", "before"),
    [(2, None, 13), (2, 11, 11), (2, 100, 13), (None, 100, 100), (None, None, None)],
)
def test_a_death_is_bounded_by_what_its_journal_can_tell(tmp_path, heartbeat, restart, before):
    records = [start(detailed=True, heartbeat=heartbeat), sample(0), Alive(time=10)]
    if restart:
        records += [start(0, 1e9 + restart, detailed=True), sample(0, last=True)]
    (run,) = merge([write(tmp_path / "j", records)]).runs
    (death,) = (moment.death for moment in run.moments if moment.id == run.opens_at)
    assert (death.after, death.before) == (10, before)
