"""The tutorial's agent, killed as its reader kills it, prints what the tutorial shows."""

import re
import signal
import subprocess
import sys

from tests.examples.running import EXAMPLES

TUTORIAL = (EXAMPLES.parent / "docs/tutorial.md").read_text("utf-8")
PROGRAM = re.findall(r"^```python\n(.*?)^```$", TUTORIAL, re.MULTILINE | re.DOTALL)[-1]
SHOWN = re.findall(r"^\$ python chat\.py (\w+)\n([^$`]*)", TUTORIAL, re.MULTILINE)
PAUSE = "asyncio.sleep(0.4)"


def chat(folder, text, *, pause):
    assert PAUSE in PROGRAM
    (folder / "chat.py").write_text(PROGRAM.replace(PAUSE, f"asyncio.sleep({pause})"), "utf-8")
    return subprocess.Popen(
        [sys.executable, "chat.py", text],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def whole_reply(folder, text):
    with chat(folder, text, pause=0) as process:
        try:
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output.replace(" \n", "\n")


def test_the_agent_remembers_streams_and_survives_a_kill(tmp_path):
    (first, reply), (second, until_frozen), (again, resumed) = SHOWN
    assert whole_reply(tmp_path, first) == reply

    # The model rests after its first word, so the kill cannot come too late.
    begun = until_frozen.removesuffix("^Z\n")
    with chat(tmp_path, second, pause=60) as process:
        try:
            assert process.stdout.read(len(begun)) == begun
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL

    assert whole_reply(tmp_path, again) == resumed
