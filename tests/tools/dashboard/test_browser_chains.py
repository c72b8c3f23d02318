"""A slow request on the live page, in `unknot ps`, and in a recording."""

import asyncio
import json
from contextlib import closing, suppress

import pytest
from playwright.sync_api import expect

from tests.tools.dashboard.apps import HOSTILE
from tests.tools.dashboard.pages import least_contrast, live_app
from unknot import Actor, current_call, tell
from unknot.cli import main
from unknot.journal import Journal

pytestmark = pytest.mark.timeout(600)


class Agent(Actor):
    async def answer(self, seconds: float, then: list[str]) -> list[str]:
        await asyncio.sleep(seconds)
        if then:
            return await self.ref(Agent, then[0]).answer(seconds, then[1:])
        return [current_call().chain_id, current_call().call_id]

    async def fail(self) -> None:
        raise KeyError("a secret")


def test_a_slow_request_is_found_by_its_ids_and_drawn(visit, write_page, tmp_path, capsys):
    journal = tmp_path / "app.jsonl"

    async def request(cast):
        async with Journal(cast.federation, journal):
            desk, lab = await cast.federation.domain("desk"), await cast.federation.domain("lab")
            front, busy = await desk.spawn(Agent, "front"), await lab.spawn(Agent, HOSTILE)
            await tell(busy.answer, 0.8, [])
            ids = await front.answer(0.3, [busy.address])
            with suppress(KeyError):
                await front.fail()
            return ids

    with live_app() as (url, play):
        chain_id, call_id = play(request)
        with closing(visit(url)) as page:
            panel = page.locator(".chains")
            expect(panel.locator(".chain", has_text="desk/front.fail")).to_contain_text("KeyError")
            panel.get_by_role("searchbox").fill(call_id)
            expect(panel.locator(".chain")).to_have_count(1)
            expect(panel.locator(".id")).to_have_text(chain_id)
            expect(panel.locator(".name")).to_have_text(
                ["desk/front.answer", f"lab/{HOSTILE}.answer"]
            )
            expect(panel.locator("li.span").last.locator(".stretch.queued")).to_be_visible()
            assert panel.locator("img, b, script").count() == 0
            assert "a secret" not in page.content()
            assert least_contrast(page) >= 4.5
            page.set_viewport_size({"width": 375, "height": 700})
            assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

        main(["ps", url, "--chains"])
        assert chain_id in capsys.readouterr().out
        main(["ps", url, "--chain", chain_id])
        assert capsys.readouterr().out.count("#|") == 2
        main(["ps", url, "--chain", call_id, "--json"])
        [chain] = json.loads(capsys.readouterr().out)["chains"]
        assert [bar["depth"] for bar in chain["bars"]] == [0, 1]
        with pytest.raises(SystemExit, match="no chain that is kept there has the id nobody"):
            main(["ps", url, "--chain", "nobody"])

    page = visit(write_page("dashboard", journal, "--chain", call_id).as_uri())
    expect(page.locator(".chain")).to_have_count(1)
    expect(page.locator(".chains li.span")).to_have_count(2)
