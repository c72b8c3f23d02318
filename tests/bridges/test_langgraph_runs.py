"""The docs' recipe for a LangGraph graph in a run, with its process killed in mid-graph."""

import asyncio
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph

from tests.test_docs import BLOCK, ROOT, read
from unknot import DurableActor, InvalidCall, current_call, emit, resumable, start, step
from unknot.testing import Crash, Faults, simulate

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


@dataclass
class Total:
    cents: int = 0


class Ledger(DurableActor[Total]):
    async def add(self, cents: int) -> int:
        self.state.cents += cents
        return self.state.cents


class Bills(TypedDict):
    due: list[int]
    total: int


def settle_through_a_crash(pay, *, thread=None, durability="sync"):
    """The crash comes in the second node, after its payment. The checkpoints outlive it."""
    saver = InMemorySaver()

    class Clerk(DurableActor[Total]):
        @resumable
        async def settle(self) -> int:
            return await step("graph", self._run_graph)

        async def _run_graph(self) -> int:
            builder = StateGraph(Bills).add_node("pay", self._pay).add_edge(START, "pay")
            builder.add_conditional_edges("pay", _next)
            config = {"configurable": {"thread_id": thread or current_call().key}}
            given = None if await saver.aget_tuple(config) else {"due": [10] * 3}
            graph = builder.compile(checkpointer=saver)
            return (await graph.ainvoke(given, config, durability=durability))["total"]

        async def _pay(self, bills: Bills) -> Bills:
            total = await pay(self.ref(Ledger, "bank/ledger"), bills["due"][0])
            await asyncio.sleep(1)
            return {"due": bills["due"][1:], "total": total}

    async def scenario(federation):
        bank, office = await federation.domain("bank"), await federation.domain("office")
        await bank.spawn(Ledger, "ledger")
        await office.spawn(Clerk, "clerk")
        return await (await start(bank.ref(Clerk, "office/clerk").settle)()).result()

    return simulate(scenario, faults=Faults(crashes=[Crash("office", at=1.5, restart_after=1)]))


async def _next(bills):
    return "pay" if bills["due"] else END


def bare(ledger, cents):
    return ledger.add(cents)


@pytest.mark.parametrize("pay", [bare, lambda ledger, cents: step("pay", ledger.add, cents)])
def test_a_resumed_nodes_call_is_not_taken_for_an_earlier_nodes(pay):
    assert settle_through_a_crash(pay) == 30


@pytest.mark.parametrize("settings", [{"thread": "ann"}, {"durability": "async"}])
def test_a_bare_call_is_refused_where_a_nodes_task_may_change(settings):
    with pytest.raises(InvalidCall, match="earlier node's reply"):
        settle_through_a_crash(bare, **settings)


def test_a_node_emits_only_in_a_step():
    async def pay(ledger, cents):
        with pytest.raises(InvalidCall, match="would be lost"):
            await emit(cents)
        await step("say", emit, cents)
        return await ledger.add(cents)

    assert settle_through_a_crash(pay) == 30
