"""The support desk as its users meet it: a process of its own, seen through HTTP and Chromium."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.examples.running import EXAMPLES
from tests.tools.dashboard import conftest as chromium

browser, complaints, visit = chromium.browser, chromium.complaints, chromium.visit

PHONE = {"width": 360, "height": 700}
FROZEN = "--word-seconds=3600"  # the model writes one word, and then hangs
WHERE, REFUND = "Where is order A17?", "Please refund $25 for order A17"
STOPPED = "The customer stopped this reply."
PAID = [{"reference": "order A17", "cents": 2500}]


class Desk:
    def __init__(self, url, http):
        self.url, self.http = url, http
        self.same_port = f"--port={http.base_url.port}"
        self.model_requests = None  # known once it is killed

    def say(self, customer, text):
        reply = f"{customer}/replies/{self.http.get(f'{customer}/reply').json()['id']}"
        self.http.put(reply, content=text).raise_for_status()
        return reply

    def events(self, path, after=0):
        with self.http.stream("GET", path, headers={"Last-Event-ID": str(after)}) as response:
            event = {}
            for line in response.raise_for_status().iter_lines():
                if line:
                    event.update([line.split(": ", 1)])
                else:
                    yield from [event] if "data" in event else []
                    event = {}

    def text_of(self, reply):
        *events, end = self.events(reply)
        assert end == {"event": "end", "data": "done"}
        items = (json.loads(event["data"]) for event in events)
        return "".join(item for item in items if isinstance(item, str))

    def approval_of(self, reply):
        items = (json.loads(event["data"]) for event in self.events(reply))
        return f"{reply}/{next(item for item in items if 'signal' in item)['signal']}"


@contextmanager
def until_killed(store, *options):
    command = [sys.executable, EXAMPLES / "support_desk", "--port=0", f"--store={store}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--word-seconds=0", *options], **pipes) as process:
        try:
            url = process.stdout.readline().removeprefix("listening on ").strip()
            assert url, process.stderr.read()
            with httpx.Client(base_url=f"{url}/chats/", trust_env=False, timeout=60) as http:
                yield (desk := Desk(url, http))
        finally:
            process.kill()
            print(errors := process.stderr.read())
        desk.model_requests = [line.removeprefix("model request: ") for line in process.stdout]
        assert "Traceback" not in errors


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with until_killed(tmp_path_factory.mktemp("desk") / "desk.db") as desk:
        yield desk


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def press(page, name):
    page.get_by_role("button", name=name).click()


def test_replies_go_on_through_reloads_and_kills_and_repeat_no_request_that_had_ended(
    tmp_path, visit, complaints
):
    store, so_far = tmp_path / "desk.db", [WHERE, "find_order: order A17", "Thank"]
    with until_killed(store, FROZEN) as first:
        ann, bob = visit(first.url), visit(first.url, viewport=PHONE)
        bob.goto(f"{first.url}/?customer=bob")
        press(ann, WHERE)
        press(bob, REFUND)
        expect(ann.locator("#live .line")).to_have_text(so_far)
        ann.reload()
        expect(ann.locator("#live .line")).to_have_text(so_far)
        expect(ann.get_by_role("button", name="Stop")).to_be_visible()
        expect(bob.locator(".approval")).to_contain_text("cents: 2500")
        assert first.http.get("bob/payments").json() == []
    expect(ann.get_by_role("status")).to_have_text("Reconnecting…")
    ann.locator(".agent").evaluate("line => line.classList.add('void')")

    with until_killed(store, FROZEN, first.same_port) as second:
        with closing(second.events("ann/replies/1.1", after=3)) as events:
            assert next(events) == {"id": "4", "event": "retract", "data": "[3]"}
            assert next(events) == {"id": "5", "data": '"Thank "'}
        expect(ann.locator("#live .line:not(.void)")).to_have_text(so_far)
        bob.reload()
        press(bob, "Approve")
        expect(bob.locator(".agent")).to_have_text("Thank")

    with until_killed(store, first.same_port, "--approval-seconds=0.05") as third:
        expect(ann.locator("#history .agent")).to_have_text(re.compile("^Thank you .* two days.$"))
        expect(ann.locator(".line")).to_have_count(3)
        expect(bob.locator(".note")).to_have_text("The bank has paid $25.00 for order A17.")
        assert third.http.get("bob/payments").json() == PAID
        say(bob, "Any news?")
        expect(bob.locator("#history .agent").last).to_contain_text("message number 2")
        expect(bob.locator(".customer")).to_have_text([REFUND, "Any news?"])
        assert "Nobody approved" in third.text_of(third.say("cy", "refund $5 for order B2"))
        assert third.http.get("cy/payments").json() == []
        ann.close()
        bob.close()

    # The request that chose the tool had ended. The one that was writing had not.
    def requests_for(text):
        lives = (desk.model_requests for desk in (first, second, third))
        return [[each.split()[0] for each in life if text in each] for life in lives]

    assert requests_for(WHERE) == [["user-prompt", "tool-return"], ["tool-return"], ["tool-return"]]
    assert requests_for(REFUND) == [["user-prompt"], ["tool-return"], ["tool-return"]]
    complaints[:] = [each for each in complaints if "net::ERR_" not in each]


class Started:
    """A command of the docs, with its output in a file."""

    def __init__(self, command, log, env):
        program, *arguments = shlex.split(command.removesuffix("&"))
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                cwd=EXAMPLES.parent,
                env=os.environ | env,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that its workers can be killed with it
            )

    def says(self, pattern, times=1):
        give_up = time.monotonic() + 120
        while len(found := re.findall(pattern, self.log.read_text())) < times:
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < give_up, self.log.read_text()
            time.sleep(0.05)
        return found[0]

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def test_by_the_documented_commands_a_reply_is_followed_at_another_worker_and_outlives_its_node(
    nats_server, tmp_path
):
    page = (EXAMPLES.parent / "docs/deployment.md").read_text(encoding="utf-8")
    *serve, uvicorn = re.findall(r"^(?:unknot|uvicorn) .*support_desk.*", page, re.MULTILINE)
    env = {"UNKNOT_NATS": nats_server.url, "UNKNOT_STORE": str(tmp_path / "desk.db")}
    # Nobody can choose among the workers of one port, so one more has a port of its own.
    commands = [*serve, f"{uvicorn} --port 0", f"{uvicorn} --port 0 --workers 1"]
    with ExitStack() as stack:
        leaving, staying, many, lone = started = [
            stack.enter_context(closing(Started(command, tmp_path / f"{number}.log", env)))
            for number, command in enumerate(commands)
        ]

        def desk_of(server, workers):
            server.says("startup complete", workers)
            url = server.says(r"running on (\S+)")
            http = httpx.Client(base_url=f"{url}/chats/", trust_env=False, timeout=60)
            return Desk(url, stack.enter_context(http))

        one, other = desk_of(many, 2), desk_of(lone, 1)
        for node in (leaving, staying):
            node.says("ready, hosting bank, desk over NATS")
        for number in range(100):
            customer, text = f"c{number}", f"refund $25 for order A{number}x"
            approval = other.approval_of(reply := one.say(customer, text))
            if text in leaving.log.read_text():
                break
        one.http.put(approval, content="approve").raise_for_status()
        events = other.events(reply)
        seen = [next(event for event in events if event["data"] == '"Thank "')]
        leaving.process.terminate()  # as its model writes
        assert leaving.process.wait(60) == 0
        *rest, end = events
        words = "".join(json.loads(event["data"]) for event in seen + rest)
        assert (words, end["data"]) == (other.text_of(reply), "done")
        assert words.endswith(f"order A{number}x is approved, and on its way.")
        assert [each["cents"] for each in one.http.get(f"{customer}/payments").json()] == [2500]
        assert "number 2" in one.text_of(other.say(customer, "Still there?"))
        staying.says("Still there")
        for each in (many, lone, staying):
            each.process.terminate()
            each.process.wait(60)
        for each in started:
            assert not re.search("Traceback|WARNING|ERROR", log := each.log.read_text()), log


@pytest.mark.parametrize(
    ("customer", "text", "shown"),
    [("cy", "Find order Z9", "#live .tool"), ("di", REFUND, ".approval")],
    ids=["in a tool", "in a wait for approval"],
)
def test_stop_leaves_a_history_that_the_next_message_can_use(desk, visit, customer, text, shown):
    page = visit(desk.url)
    page.goto(f"{desk.url}/?customer={customer}")
    say(page, text)
    expect(page.locator(shown)).to_be_visible()
    press(page, "Stop")
    expect(page.locator(".note")).to_have_text(STOPPED)
    say(page, "Hello")
    expect(page.locator("#history .agent")).to_contain_text(f"number 2. The first was: {text}")
    expect(page.locator(".line")).to_have_class(
        [f"line {kind}" for kind in ("customer", "tool", "note", "customer", "agent")]
    )
    assert desk.http.get(f"{customer}/payments").json() == []


def test_a_reply_that_is_stopped_as_the_model_writes_keeps_its_question(tmp_path):
    with until_killed(tmp_path / "desk.db", FROZEN) as desk:
        with closing(desk.events(reply := desk.say("ann", "One"))) as events:
            assert [next(events)["id"], next(events)["data"]] == ["1", '"This "']
        desk.http.delete(reply)
        desk.text_of(reply)
        with closing(desk.events(reply := desk.say("ann", "Two"))) as events:
            next(events)
        desk.http.delete(reply)
        desk.text_of(reply)
        with closing(desk.events("ann/history")) as events:
            lines = (line for event in events for line in json.loads(event["data"]))
            assert [next(lines)["text"] for _ in range(4)] == ["One", STOPPED, "Two", STOPPED]


def test_text_stays_text_and_fits_a_phone(desk, visit):
    text = f"<img src=x onerror=alert(1)> é😀 {'w' * 200}"
    page = visit(desk.url, viewport=PHONE)
    say(page, text)
    expect(page.locator("#history .line")).to_contain_text([text, text])
    assert page.locator("img").count() == 0
    for box in ("html", "main"):
        assert page.locator(box).evaluate("box => box.scrollWidth") <= PHONE["width"]


def test_a_refund_that_is_rejected_or_out_of_range_is_not_paid(desk):
    for dollars in (0, 10**30):
        assert "cannot refund" in desk.text_of(desk.say("ed", f"refund ${dollars} for order B1"))
    approval = desk.approval_of(reply := desk.say("ed", REFUND))
    assert desk.http.put(approval, content="maybe").status_code == 400
    assert desk.http.put(approval, content="reject").status_code == 202
    assert "denied" in desk.text_of(reply)
    assert desk.http.put(approval, content="approve").status_code == 409
    assert desk.http.get("ed/payments").json() == []


def test_a_message_sent_twice_is_answered_once(desk):
    reply = desk.say("flo", "Hello")
    assert desk.http.put(reply, content="Hello").status_code == 202
    assert desk.http.put(reply, content="From another tab").status_code == 409
    desk.text_of(reply)
    assert "number 2" in desk.text_of(desk.say("flo", "Again"))


def test_a_reply_that_was_cancelled_before_it_began_does_not_block_the_next(desk):
    desk.http.put("gus/replies/early", content="Find order Z9")
    desk.http.delete(desk.say("gus", "Hello"))
    assert desk.http.get("gus/reply").json() == {"id": "1.2", "open": False}


@pytest.mark.parametrize(
    ("method", "path", "request_", "status", "cause"),
    [
        ("PUT", "hal/replies/1.1", {"content": " \n"}, 400, "empty"),
        ("PUT", "hal/replies/1.1", {"content": b"\xff"}, 400, "utf-8"),
        ("PUT", "hal/replies/1.1", {"content": "x" * 20_001}, 413, "20,000 bytes"),
        ("PUT", f"hal/replies/{'1' * 300}", {"content": "Hello"}, 400, "256"),
        ("GET", f"{'h' * 2000}/reply", {}, 400, "key"),
        ("GET", "hal/replies/9.9", {}, 404, "no run"),
        ("DELETE", "hal/replies/9.9", {}, 404, "no run"),
        ("GET", "hal/history", {"headers": {"Last-Event-ID": "-1"}}, 400, "Last-Event-ID"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_told_why(desk, method, path, request_, status, cause):
    response = desk.http.request(method, path, **request_)
    assert (response.status_code, cause in response.text) == (status, True), response.text
