"""The tools that a foreign agent's card describes."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from a2a.types import AgentCard
from msgspec.structs import replace

from unknot.bridges.a2a.card import SKILLS_EXTENSION, extensions_of
from unknot.bridges.a2a.tasks import InputRequired
from unknot.bridges.json_schemas import Json
from unknot.bridges.outside.foreign_tools import ForeignTool, for_model
from unknot.bridges.outside.replies import Reply
from unknot.core.terms import SLA

Call = Callable[..., Awaitable[Reply]]

_ASK_SCHEMA = {
    "properties": {
        "message": {"type": "string", "description": "What to ask or tell the agent."},
        "task_id": {
            "type": ["string", "null"],
            "description": "Only to answer a question from the agent: the id that came with it.",
        },
    },
    "required": ["message"],
}


def offered_tools(card: AgentCard, call: Call, sla: SLA | None) -> Iterator[ForeignTool]:
    """A tool for each skill if our extension gives their schemas, and otherwise only `ask`."""
    call_stream = partial(call, sla=sla)
    call = partial(call, sla=sla and replace(sla, first_item=None))
    schemas = extensions_of(card).get(SKILLS_EXTENSION)
    if schemas is None:
        skills = [f"- {each.name}: {each.description}" for each in card.skills]
        description = "\n".join([f"Ask the agent {card.name}. {card.description}", *skills])
        yield ForeignTool("ask", description.strip(), _ASK_SCHEMA, partial(_ask, call))
        return
    for skill in card.skills:
        match schemas.get(skill.id):
            case {"input": dict(schema)}:
                streams = "stream" in skill.tags
                use = partial(_use_skill, call_stream if streams else call, skill.id, streams)
                yield ForeignTool(skill.id, skill.description, schema, use)


async def _ask(call: Call, arguments: dict[str, Json]) -> Any:
    task_id = str(arguments.get("task_id") or "") or None
    try:
        return for_model(await call(arguments["message"], task_id=task_id))
    except InputRequired as paused:
        return f'{paused}\nTo answer, call this tool again with task_id="{paused.task_id}".'


async def _use_skill(call: Call, skill: str, streams: bool, arguments: dict[str, Json]) -> Any:
    reply = await call(arguments, skill=skill)
    return list(reply.parts) if streams else for_model(reply)
