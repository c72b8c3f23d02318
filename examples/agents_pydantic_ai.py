"""Two pydantic-ai agents in two domains deadlock, and one is told. Then a delegation is refused.

It needs `pip install pydantic-ai-slim`, and runs offline on a scripted model. To use a real one:

    python examples/agents_pydantic_ai.py openai:gpt-5-mini
"""

import asyncio
import re
import sys

import pydantic_ai
from pydantic_ai import Agent, UserError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.function import FunctionModel

import unknot
from unknot import SLA, Actor, Admission, Federation
from unknot.bridges import tools

LANGUAGES = ["Dutch", "French", "German", "Polish"]


class Colleague(Actor):
    def __init__(self, model: Model, peer: str) -> None:
        self._model = model
        self._ask_peer = tools(self.ref(Colleague, peer), only=["advise"])

    async def work(self, task: str) -> str:
        return await self._run(f"{task}. Ask your colleague's advice first.", self._ask_peer)

    async def advise(self, question: str) -> str:
        """Ask your colleague for advice."""
        return await self._run(question, [])

    async def publish(self, slogan: str) -> str:
        translate = tools(self.ref(Translator, "bureau/translator"), sla=SLA(deadline=30.0))
        task = f"Have {slogan!r} translated into {', '.join(LANGUAGES)}, all at once if you can."
        return await self._run(task, translate)

    async def _run(self, prompt: str, kit: list) -> str:
        run = await Agent(self._model, instructions="Be brief.", tools=kit).run(prompt)
        for result in parts(run.all_messages(), ToolReturnPart):
            print(f"{self.address} got: {result.content}")
        return run.output


class Translator(Actor):
    async def translate(self, text: str, language: str) -> str:
        """Translate a text."""
        await asyncio.sleep(0.2)
        return f"[{language}] {text}"


def parts(messages, kind):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


async def script(messages, info) -> ModelResponse:
    """Stands in for a model. Like one, it sees only its tools and what they have returned."""
    results = [part.content for part in parts(messages, ToolReturnPart)]
    match [tool.name for tool in info.function_tools], results:
        case ["translate"], _:
            return translation_step(results)
        case ["advise"], []:
            return ModelResponse([ToolCallPart("advise", {"question": "What matters most?"})])
        case ["advise"], [told] if "answer without it" in told:
            return ModelResponse([TextPart("Done on my own, as my colleague is waiting for me.")])
        case ["advise"], [advice]:
            return ModelResponse([TextPart(f"Done, on this advice: {advice}")])
    return ModelResponse([TextPart("Keep it short.")])


def translation_step(results: list[str]) -> ModelResponse:
    missing = [each for each in LANGUAGES if f"[{each}] Untie it" not in results]
    if not missing:
        return ModelResponse([TextPart(f"Published in {len(LANGUAGES)} languages.")])
    if counter := re.search(r"keep to (\d+) at once", " ".join(results)):
        missing = missing[: int(counter[1])]
    elif results:
        return ModelResponse([TextPart(f"Not published in {', '.join(missing)}.")])
    calls = [ToolCallPart("translate", {"text": "Untie it", "language": each}) for each in missing]
    return ModelResponse(calls)


async def main(model: Model) -> None:
    async with Federation() as federation:
        studio, press, bureau = [await federation.domain(n) for n in ("studio", "press", "bureau")]
        writer = await studio.spawn(lambda: Colleague(model, "press/editor"), "writer")
        await press.spawn(lambda: Colleague(model, "studio/writer"), "editor")
        await bureau.spawn(Translator, "translator", admission=Admission())
        editor = studio.ref(Colleague, "press/editor")

        # Each is busy with its own task when it asks the other.
        done = await asyncio.gather(writer.work("Write a slogan"), editor.work("Write a headline"))
        print(f"writer: {done[0]}\neditor: {done[1]}")
        print("deadlocks broken:", federation.snapshot().counters.deadlocks_broken, end="\n\n")
        print("editor:", await editor.publish("Untie it"))


def chosen_model() -> Model:
    if len(sys.argv) < 2:
        return FunctionModel(script)
    try:
        return infer_model(sys.argv[1])
    except (ImportError, UserError) as error:
        sys.exit(f"cannot use {sys.argv[1]}: {' '.join(str(error).split())}")


pydantic_ai.BANNER_ENABLED = False  # with its banner, it looks online for a newer version
unknot.run(main, chosen_model())
