"""What stands out on the page, and what it says of all that it leaves out, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.tools.dashboard.apps import record, write
from tests.tools.dashboard.pages import expect_fit_for_a_phone, least_contrast, off_this_thread
from tests.tools.dashboard.records import broken, sample, start
from unknot import tell
from unknot.actors.api.snapshot import RecoveryInfo, WaitInfo

pytestmark = pytest.mark.timeout(600)


async def bystanders(cast):
    """Eleven turns wait behind a knot, and one is stuck for a reason of its own."""
    await cast.ring("shop/cart", "shop/ledger")
    await cast.queue_behind("shop/cart", "shop/web", "shop/mail")
    await cast.queue_behind("shop/web", *(f"shop/user{number}" for number in range(9)))
    await cast.spawn("shop/sleeper")
    await tell(cast.refs["shop/sleeper"].work, 1000)


def test_bystanders_are_quieter_than_their_knot_and_folded_lists_say_so(
    visit, write_page, tmp_path
):
    journal = off_this_thread(record, tmp_path / "j", bystanders, seconds=130, interval=10)
    page = visit(write_page("dashboard", journal).as_uri())
    expect(page.locator(".also.alarm em")).to_have_text("1 turn is stuck.")
    expect(page.locator(".also.calm em")).to_have_text("11 turns wait behind a knot.")
    cards = page.locator(".trouble .card")
    looks = cards.evaluate_all("all => all.map(card => card.classList[1])")
    assert looks == ["knot-card", "stuck-card", *["bystander-card"] * 11]
    expect(cards.filter(has_text="shop/web.ask")).to_contain_text("and 4 more")
    rows = page.locator(".actors tbody tr")
    expect(rows).to_contain_text(["shop/cart in a knot", "ledger in a knot", "web behind a knot"])
    grey = page.locator(".soft").first.evaluate("it => getComputedStyle(it).color")
    expect(page.locator(".actors tr.bystander").first).to_have_css("color", grey)
    expect(page.locator(".bystander-card .age").first).to_have_css("color", grey)
    expect(page.locator(".node.bystander text").first).to_have_css("fill", grey)
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert least_contrast(page) >= 4.5

    page.get_by_role("navigation").get_by_role("button", name="this actor doing").click()
    expect(page.get_by_label("Search the actors")).to_be_focused()
    expect(rows.first).to_be_in_viewport()
    table, fold = page.locator(".actors .rows").first, page.locator(".actors .fold")
    end = table.bounding_box()["y"] + table.bounding_box()["height"]
    hidden = sum(
        box["y"] + box["height"] > end + 1 for box in (r.bounding_box() for r in rows.all())
    )
    expect(fold).to_have_text(f"Show {hidden} more")
    fold.click()
    assert table.evaluate("it => it.scrollHeight === it.clientHeight")
    expect(page.locator(".events .fold")).to_be_hidden()
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.get_by_role("button", name="Enlarge")).to_be_visible()
    expect_fit_for_a_phone(page)


def test_knots_and_calls_that_are_not_listed_are_counted(visit, write_page, tmp_path):
    cycles = [(f"a/x{number}", f"a/y{number}") for number in range(13)]
    recoveries = [RecoveryInfo("a", cycle, None, "escalated", (), 0.0) for cycle in cycles]
    waits = [WaitInfo(f"a:{n}", *cycles[0], "answer", "queued", certain=True) for n in range(30)]
    journal = write(tmp_path / "j", [start(), sample(1, "a", waits, recoveries)])
    page = visit(write_page("dashboard", journal).as_uri())
    expect(page.locator(".knot-card")).to_have_count(10)
    expect(page.locator("header .caveats")).to_contain_text("Not listed: 3 more knots.")
    expect(page.locator(".knot-card").first.locator(".call")).to_have_count(12)
    expect(page.locator(".knot-card").first).to_contain_text("and 18 more")


def test_a_victims_label_is_clear_of_every_node(visit, write_page, tmp_path):
    names = "a/p", "a/q", "a/r", "a/s"
    cycles = [(one, other) for one in names for other in names if one != other]
    records = [start()]
    for time, cycle in enumerate([*cycles, names]):
        recovery = RecoveryInfo("a", cycle, None, "claiming", (), time)
        records += [sample(time, recoveries=[recovery]), broken(time + 0.5, *cycle)]
    page = visit(write_page("dashboard", write(tmp_path / "j", records)).as_uri())
    expect(page.locator(".ticket")).to_have_count(13)
    covered = page.locator(".ticket").evaluate_all("""rows => rows.flatMap(row => {
        row.click();
        const a = document.querySelector('.stage .victim text').getBoundingClientRect();
        const isUnder = b =>
            a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        return [...document.querySelectorAll('.node')]
            .filter(node => isUnder(node.getBoundingClientRect())).map(node => node.dataset.id);
    })""")
    assert covered == []
