"""Three LangGraph agents in three domains ask each other for advice in a ring, and deadlock.

It needs `pip install langgraph`, and runs offline on a scripted model. A real one needs
`langchain` and its provider's package too:

    python examples/agents_langgraph.py openai:gpt-5-mini
"""

import asyncio
import sys

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import unknot
from unknot import Actor, Federation
from unknot.bridges import tools

RING = ["design/architect", "build/engineer", "audit/reviewer"]


class Library(Actor):
    async def look_up(self, topic: str) -> str:
        """Look a topic up in the handbook."""
        return f"the handbook's page on {topic}"


class Expert(Actor):
    def __init__(self, model, peer: str) -> None:
        kit = [
            *tools(self.ref(Expert, peer), only=["advise"]),
            *tools(self.ref(Library, "design/library")),
        ]
        self._model = model
        self._graph = agent_graph(model.bind_tools(kit), kit)

    async def work(self, task: str) -> str:
        prompt = f"{task}, in one sentence. First ask your colleague, and look it up."
        messages = (await self._graph.ainvoke({"messages": [("user", prompt)]}))["messages"]
        for message in messages:
            if isinstance(message, ToolMessage):
                print(f"{self.address} got: {message.text}")
        return messages[-1].text

    async def advise(self, question: str) -> str:
        """Ask your colleague for advice."""
        return (await self._model.ainvoke(f"In one sentence: {question}")).text


def agent_graph(model, kit):
    async def think(state: MessagesState):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(kit))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile()


class Script:
    """Stands in for a chat model. Like one, it sees only the messages."""

    def bind_tools(self, kit):
        return self

    async def ainvoke(self, messages) -> AIMessage:
        if isinstance(messages, str):
            return AIMessage("Keep it simple.")
        results = {each.name: each.text for each in messages if isinstance(each, ToolMessage)}
        if not results:
            advise = {"id": "1", "name": "advise", "args": {"question": "What matters most?"}}
            look_up = {"id": "2", "name": "look_up", "args": {"topic": "bridges"}}
            return AIMessage("", tool_calls=[advise, look_up])
        if "answer without it" in results["advise"]:
            return AIMessage(f"Done without advice, from {results['look_up']}.")
        return AIMessage(f"Done, on this advice: {results['advise']}")


async def main(model) -> None:
    async with Federation() as federation:
        domains = [await federation.domain(address.partition("/")[0]) for address in RING]
        await domains[0].spawn(Library, "library")
        for domain, address, peer in zip(domains, RING, RING[1:] + RING[:1], strict=True):
            await domain.spawn(lambda peer=peer: Expert(model, peer), address.partition("/")[2])

        # Each is busy with its own task when it asks the next.
        experts = [domains[0].ref(Expert, address) for address in RING]
        answers = await asyncio.gather(*(each.work("Plan a footbridge") for each in experts))
        for address, answer in zip(RING, answers, strict=True):
            print(f"{address}: {answer}")
        print("deadlocks broken:", federation.snapshot().counters.deadlocks_broken)


def chosen_model():
    if len(sys.argv) < 2:
        return Script()
    try:
        from langchain.chat_models import init_chat_model

        return init_chat_model(sys.argv[1])
    except ModuleNotFoundError as error:
        sys.exit(f"cannot use {sys.argv[1]}: {error}. Run: pip install langchain")
    except Exception as error:  # each provider has its own error for a missing key
        sys.exit(f"cannot use {sys.argv[1]}: {' '.join(str(error).split())}")


unknot.run(main, chosen_model())
