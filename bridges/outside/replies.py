"""What a foreign agent or tool answers, in the same form for both protocols."""

from typing import Any

from msgspec import Struct


class File(Struct, frozen=True, kw_only=True):
    """A file in a message. It has either its bytes or a link, which unknot never follows.

    Attributes:
        data: The content.
        url: Where the content is.
        media_type: Such as "image/png", or "" if it is not given.
        name: The file's name, or "".
    """

    data: bytes | None = None
    url: str | None = None
    media_type: str = ""
    name: str = ""


class Reply(Struct, frozen=True, kw_only=True):
    """A foreign agent's or tool's answer. Nothing in it has been checked against a type of yours.

    Attributes:
        text: All its text, or "".
        data: A2A's last data part, or MCP's structured result. None if there is none.
        parts: Everything in order: a `str` for text, a `File`, or the JSON value of a data part.
        task_id: The A2A task that made it, or "".
        context_id: The A2A conversation. Pass it to the next call to go on with that.
    """

    text: str = ""
    data: Any = None
    # Spelled out, since under `Any` a step's stored reply would give a file back as a dict.
    parts: tuple[File | str | int | float | bool | list[Any] | dict[str, Any] | None, ...] = ()
    task_id: str = ""
    context_id: str = ""


class Progress(Struct, frozen=True):
    """An MCP tool's report on the way to its reply.

    Attributes:
        done: How much is done, in the tool's own unit.
        total: How much there is to do, if the tool knows.
        message: What the tool says. From a stream that unknot serves, it is one item.
    """

    done: float
    total: float | None = None
    message: str | None = None
