"""A pydantic-ai agent inside a run, with each model request and tool call as a step."""

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise ImportError(
        "unknot.bridges.pydantic_ai needs the `pydantic-ai` extra: "
        'run pip install ".[pydantic-ai]" in a clone of unknot'
    ) from error

from unknot.bridges.pydantic_ai.durability import Durability

__all__ = ["Durability"]
