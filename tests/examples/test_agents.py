import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.examples.running import EXAMPLES, run_example

TOLD = "is waiting for you; answer without it"


def test_pydantic_ai_agents_recover_and_take_a_counter():
    deadlock, refusal = run_example("agents_pydantic_ai.py").split("\n\n")
    assert f"press/editor got: DeadlockError: studio/writer {TOLD}" in deadlock
    assert deadlock.endswith(
        "writer: Done, on this advice: Keep it short.\n"
        "editor: Done on my own, as my colleague is waiting for me.\n"
        "deadlocks broken: 1"
    )
    assert "You can keep to 2 at once" in refusal
    assert refusal.endswith("got: [Polish] Untie it\neditor: Published in 4 languages.\n")


def test_langgraph_agents_recover():
    output = run_example("agents_langgraph.py")
    assert f"audit/reviewer got: DeadlockError: design/architect {TOLD}" in output
    assert output.count("Done, on this advice: Keep it simple.") == 2
    assert output.endswith(
        "audit/reviewer: Done without advice, from the handbook's page on bridges.\n"
        "deadlocks broken: 1\n"
    )


def run_on(example, model, **environment):
    """In an empty environment, so that no key of the user's is ever used."""
    return subprocess.run(
        [sys.executable, EXAMPLES / example, model],
        env={"PATH": os.defpath, **environment},
        capture_output=True,
        text=True,
        timeout=100,
    )


@pytest.mark.parametrize("example", ["agents_pydantic_ai.py", "agents_langgraph.py"])
def test_a_missing_package_or_key_gets_one_line(example):
    done = run_on(example, "openai:gpt-5-mini")
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert line.startswith("cannot use openai:gpt-5-mini: ")
    assert "pip install" in line or "OPENAI_API_KEY" in line


class Provider(BaseHTTPRequestHandler):
    """OpenAI's chat completions: it calls the first tool once, and then repeats the result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        last = request["messages"][-1]
        message = {"role": "assistant", "content": f"heard: {last['content']}"}
        if request.get("tools") and last["role"] != "tool":
            tool = request["tools"][0]["function"]
            arguments = json.dumps(dict.fromkeys(tool["parameters"]["required"], "x"))
            function = {"name": tool["name"], "arguments": arguments}
            message["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "mock"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({**reply, "choices": [choice]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("example", "model"),
    [
        ("agents_pydantic_ai.py", "openai-chat:mock"),
        ("agents_langgraph.py", "openai:mock"),
    ],
)
def test_a_named_model_is_told_of_the_deadlock(example, model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            done = run_on(example, model, OPENAI_API_KEY="mock", OPENAI_BASE_URL=url)
        finally:
            server.shutdown()
    assert (done.returncode, done.stderr) == (0, "")
    assert ": heard: DeadlockError: " in done.stdout
    assert "deadlocks broken: 1\n" in done.stdout
