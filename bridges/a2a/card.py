"""The agent's card."""

from collections.abc import MutableSequence
from operator import attrgetter
from typing import Any

from a2a.types import AgentCapabilities, AgentCard, AgentExtension, AgentInterface, AgentSkill
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

from unknot.bridges.a2a.parts import with_integers
from unknot.bridges.a2a.sla import SLA_EXTENSION
from unknot.bridges.outside.gateway import Gateway
from unknot.bridges.outside.skills import Skill

SKILLS_EXTENSION = "urn:unknot:a2a:skills:v1"

_JSON, _TEXT = "application/json", "text/plain"
_IDENTITIES = {"skills": "id", "extensions": "uri"}


def describe(
    gateway: Gateway, for_text: Skill | None, url: str, own: AgentCard | None
) -> AgentCard:
    card = AgentCard(
        name=gateway.address,
        description=gateway.description or f"The actor {gateway.address}.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=AgentCapabilities(
            streaming=True, push_notifications=False, extensions=_extensions(gateway)
        ),
        default_input_modes=[_JSON] if for_text is None else [_JSON, _TEXT],
        default_output_modes=[_JSON, _TEXT],
        skills=[
            AgentSkill(
                id=skill.name,
                name=skill.name,
                description=skill.description,
                tags=["stream" if skill.streams else "call"],
                input_modes=[_JSON, _TEXT] if skill is for_text else [_JSON],
            )
            for skill in gateway.skills.values()
        ],
    )
    if own is not None:
        _merge(card, own)
    return card


def extensions_of(card: AgentCard) -> dict[str, dict[str, Any]]:
    """The parameters of each extension, by its URI. Raises `ValueError` if they are not JSON."""
    extensions = card.capabilities.extensions
    return {each.uri: with_integers(MessageToDict(each.params)) for each in extensions}


def _merge(made: Any, own: Any) -> None:
    """Like protobuf's `MergeFrom`, which would list twice what both messages hold."""
    for field, value in own.ListFields():
        target = getattr(made, field.name)
        if field.name == "capabilities":
            _merge(target, value)
        elif field.name in _IDENTITIES:
            identity = attrgetter(_IDENTITIES[field.name])
            for entry in value:
                same = [each for each in target if identity(each) == identity(entry)]
                _merge(same[0] if same else target.add(), entry)
        elif isinstance(value, MutableSequence):
            target.extend([each for each in value if each not in target])
        elif hasattr(target, "MergeFrom"):
            target.MergeFrom(value)
        else:
            setattr(made, field.name, value)


def _extensions(gateway: Gateway) -> list[AgentExtension]:
    """Our two extensions. The first holds the skills' schemas, for which a skill has no field."""
    schemas = {
        name: {"input": skill.input_schema, "output": skill.output_schema}
        for name, skill in gateway.skills.items()
    }
    return [
        AgentExtension(
            uri=SKILLS_EXTENSION,
            description='Send a data part {"skill": id, "arguments": {...}}. The parameters hold '
            "the JSON Schemas of each skill's arguments and of its reply or streamed items.",
            params=schemas,
        ),
        AgentExtension(
            uri=SLA_EXTENSION,
            description='Put {"deadline": seconds} under this URI in the message\'s metadata. A '
            'task that cannot be promised is rejected with counters; send one back as "counter".',
        ),
    ]
