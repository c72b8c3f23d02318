"""What the tests in Chromium share."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from playwright.sync_api import expect

import unknot.dashboard
from tests.tools.dashboard.apps import HOSTILE, HOSTILE_ERROR, Cast
from unknot import Federation, tell

PLACES = "nodes => nodes.map(node => [node.firstChild.textContent, node.getAttribute('transform')])"


def off_this_thread(function, *arguments, **keywords):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **keywords).result()


@contextmanager
def live_app(*, interval=0.05, token=None, **settings):
    """Yields its URL, and a function that runs a scene on its loop."""
    started, stop = queue.SimpleQueue(), threading.Event()

    async def app():
        federation = Federation(shutdown=0, **settings)
        page = unknot.dashboard.serve(federation, interval=interval, operator_token=token)
        async with federation, page as url:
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


def tile(scope, name):
    return scope.locator(".tiles div").filter(has_text=name).locator("dd")


def expect_readable_graph(scope):
    """No name is tiny, cut off or like another in its domain, and no part is outside the frame."""
    found = scope.locator(".stage svg").evaluate("""svg => {
        const frame = svg.getBoundingClientRect(), scale = frame.width / svg.viewBox.baseVal.width;
        const within = (a, b) =>
            a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
        const box = part => part.getBoundingClientRect();
        const all = selector => [...svg.querySelectorAll(selector)];
        const parts = all('.link *, .node *').map(box).filter(part => part.width);
        const sizes = all('text').map(text => parseFloat(getComputedStyle(text).fontSize));
        return {
            least: scale * Math.min(...sizes),
            outside: parts.filter(part => !within(part, frame)).length,
            spilt: all('.node text').filter(t => t.textContent
                && !within(box(t), box([...t.parentNode.querySelectorAll('rect')].at(-1)))).length,
            names: all('.node.actor').map(node =>
                node.firstChild.textContent.split('/')[0] + node.querySelector('text').textContent),
        };
    }""")
    assert found["least"] >= 11
    assert (found["outside"], found["spilt"]) == (0, 0)
    assert len(set(found["names"])) == len(found["names"])


def least_contrast(page):
    """Of all text outside the drawings, by the WCAG's formula."""
    return page.evaluate("""() => {
        const channels = colour => colour.match(/[\\d.]+/g).map(Number);
        const light = colour => channels(colour).slice(0, 3).map(v => v / 255)
            .map(v => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
            .reduce((sum, v, at) => sum + v * [0.2126, 0.7152, 0.0722][at], 0.05);
        const lineage = e => (e ? [getComputedStyle(e), ...lineage(e.parentElement)] : []);
        const hasText = e => [...e.childNodes].some(n => n.nodeType === 3 && n.data.trim());
        const texts = [...document.querySelectorAll('body *:not(svg *)')]
            .filter(e => hasText(e) && e.checkVisibility());
        return Math.min(...texts.map(lineage).map(styles => {
            const ground = styles.find(s => channels(s.backgroundColor)[3] !== 0).backgroundColor;
            const [ink, paper] = [light(styles[0].color), light(ground)];
            return styles.some(s => s.opacity < 1) ? 0 : Math.max(ink / paper, paper / ink);
        }));
    }""")


def expect_fit_for_a_phone(page):
    """Nothing is cropped, and every control can be hit with a thumb."""
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    for stage in page.locator(".stage").all():
        assert stage.evaluate("it => it.scrollWidth <= it.clientWidth")
    controls = page.locator("button, input, select, summary").filter(visible=True)
    heights = controls.evaluate_all("all => all.map(it => [it.offsetHeight, it.outerHTML])")
    assert min(heights)[0] >= 44, min(heights)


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
