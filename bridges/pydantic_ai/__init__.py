"""A pydantic-ai agent inside a run, with its requests and tool calls as steps, or under a quota."""

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise ImportError(
        "unknot.bridges.pydantic_ai needs the `pydantic-ai` extra: "
        'run pip install ".[pydantic-ai]" in a clone of unknot'
    ) from error

from unknot.bridges.pydantic_ai.durability import Durability
from unknot.bridges.pydantic_ai.quota import QuotaModel

__all__ = ["Durability", "QuotaModel"]
