"""The docs' recipe for a LangGraph graph in a run, with its process killed in mid-graph."""

import signal
import subprocess
import sys

from tests.test_docs import BLOCK, ROOT, read

DYING = """
import builtins, os, signal

def print(*words):
    builtins.print(*words, flush=True)
    if words == ("paid", 20):
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_graph_goes_on_from_its_checkpoint_and_pays_each_bill_once(tmp_path):
    blocks = (block[1] for block in BLOCK.finditer(read(ROOT / "docs/agents.md")))
    (recipe,) = (code for code in blocks if "AsyncSqliteSaver" in code)

    def run(code):
        (tmp_path / "app.py").write_text(code, encoding="utf-8")
        command = [sys.executable, "app.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    killed = run(DYING + recipe)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "paid 10\npaid 20\n")
    resumed = run(recipe)
    assert resumed.stdout == "paid 20\npaid 30\ntotal 60\n", resumed.stderr
