import json
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.examples.running import EXAMPLES


class Desk:
    def __init__(self, url):
        self.url = url

    def send(self, path, body=None):
        with build_opener(ProxyHandler({})).open(self.url + path, body, timeout=60) as response:
            return response.read().decode()

    def say(self, customer, text):
        return self.send(f"/{customer}/say", text.encode()).strip()

    def wait_for(self, customer, refund, status):
        deadline = time.monotonic() + 60
        while json.loads(self.send(f"/{customer}/refunds"))[refund]["status"] != status:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@contextmanager
def until_killed(store, *options):
    command = [sys.executable, EXAMPLES / "support_desk", "--port=0", f"--store={store}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Desk(process.stdout.readline().split()[-1])
        finally:
            process.kill()


def test_a_refund_is_paid_once_though_the_desk_is_killed_before_and_after_its_approval(tmp_path):
    store = tmp_path / "desk.db"
    with until_killed(store) as desk:
        desk.say("ann", "Hello")
        assert desk.say("ann", "Please refund $25 for order A17").endswith("waiting for approval.")
        assert desk.send("/ann/payments") == "[]"
    with until_killed(store) as desk:
        assert desk.say("ann", "Any news?").endswith("number 3. The first was: Hello")
        assert json.loads(desk.send("/ann/refunds/R1/approve", b""))["status"] == "approved"
    with until_killed(store, "--approval-seconds=0.05") as desk:
        desk.send("/ann/refunds/R1/approve", b"")
        desk.wait_for("ann", "R1", "paid")

        assert "must be above $0" in desk.say("bob", "refund $0 for order B1")
        assert "must be above $0" in desk.say("bob", f"refund ${10**30} for order B1")
        desk.say("bob", "refund $5 for order B2")
        desk.wait_for("bob", "R1", "expired")
        assert json.loads(desk.send("/bob/refunds/R1/approve", b""))["status"] == "expired"
        with pytest.raises(HTTPError, match="404") as unknown:
            desk.send("/bob/refunds/R9/approve", b"")
        unknown.value.close()
        assert json.loads(desk.send("/ann/payments")) == [{"reference": "R1", "cents": 2500}]
        assert desk.send("/bob/payments") == "[]"
