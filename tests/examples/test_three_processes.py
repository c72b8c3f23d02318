import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.examples.running import EXAMPLES, run_example
from tests.nats_server import require_nats_server

COMMAND = [sys.executable, EXAMPLES / "three_processes.py"]


def test_one_call_gives_way_and_no_process_is_left():
    require_nats_server()
    output = run_example("three_processes.py")
    hosts = {name: pid for pid, name in re.findall(r"process (\d+): hosting (\w+)", output)}
    (cycle,) = re.findall("gave way in (.*)", output)
    assert sorted(cycle.split(" -> ")) == ["alpha/agent", "beta/agent", "gamma/agent"]
    advisers = re.findall(r"advice from (\w+)/agent in process (\d+)", output)
    assert len(set(advisers) & hosts.items()) == 2
    started = set(re.findall(r"process (\d+):", output))
    assert len(started) == 4
    for pid in started:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_a_signal_leaves_no_process(send, number):
    require_nats_server()
    with subprocess.Popen(
        COMMAND, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as example:
        assert "nats-server on" in example.stdout.readline()
        send(example.pid, number)
        _, errors = example.communicate(timeout=60)
    assert errors.endswith("interrupted\n")
    with pytest.raises(ProcessLookupError):
        os.killpg(example.pid, 0)


def test_a_url_with_no_server_gets_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"nats://127.0.0.1:{unused.getsockname()[1]}"
        done = subprocess.run([*COMMAND, url], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot connect to NATS at {url}" in done.stderr
