"""Which methods of a class can be called, and with what arguments.

It owns one table of handlers for each class, which is built on first use and never changes.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from unknot.core.checks import is_async
from unknot.core.errors import InvalidCall

RESERVED = frozenset(
    {"on_start", "on_stop", "address", "domain", "ref", "start_soon", "every", "compensate"}
)
"""`Actor`'s own members."""

READER = "__unknot_reader__"
KEEP = "__unknot_keep__"

_MAX_REMEMBERED_SHAPES = 64
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Handler:
    """One method that can be called, with its signature."""

    def __init__(
        self, cls: type, name: str, function: Callable[..., Any], *, bound: bool, streams: bool
    ) -> None:
        self.cls = cls
        self.name = name
        self.function = function
        self.streams = streams
        self.reads = getattr(function, READER, False)
        """Whether it is a reader, which takes no slot."""
        self.keep: float | None = getattr(function, KEEP, None)
        """If it is resumable, for how long an ended run is kept."""
        signature = _signature(function)
        parameters = list(signature.parameters.values())
        if bound and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self.signature = signature.replace(parameters=parameters)
        self.arities: set[int] = set()
        """Counts of positional arguments that are known to fit, since `bind` is slow."""
        self._shapes: set[tuple[object, ...]] = set()

    @cached_property
    def positional(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]

    def check_arguments(self, address: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        shape = (len(args), *kwargs)
        if shape in self._shapes:
            return
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidCall(
                f"wrong arguments for {address}.{self.name}: {str(error)[:200]}. "
                f"Call it as {self.name}{self.signature}"
            ) from None
        if len(self._shapes) < _MAX_REMEMBERED_SHAPES:
            self._shapes.add(shape)
            if not kwargs:
                self.arities.add(len(args))


class Handlers:
    """A class's handlers: `calls` reply once, and `streams` yield."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.calls: dict[str, Handler] = {}
        self.streams: dict[str, Handler] = {}
        for name in dir(cls):
            if not name.startswith("_") and name not in RESERVED:
                self._consider(name, inspect.getattr_static(cls, name))
        self.resumables = [name for name, each in self.calls.items() if each.keep is not None]
        self.questions = questions_of(cls) if self.resumables else {}
        """The readers through which its runs are reached. Refs do not show them."""
        self.readers = frozenset(name for name, each in self.all().items() if each.reads)
        self.readers = self.readers.union(self.questions)

    def all(self) -> dict[str, Handler]:
        return self.calls | self.streams

    def explain_missing(self, address: str, name: str) -> str:
        label = f"{address}.{name[:80]}"
        if name in self.streams:
            return f"{label} is a stream: read it with `async for`"
        if name in self.calls:
            return f"{label} is not a stream: await it"
        if name.startswith("__run_"):
            return f"{address} has no runs: mark a handler of a DurableActor with @resumable"
        if name in RESERVED or name.startswith("_"):
            return f"{label} is not a handler: hooks, Actor's members and _names cannot be called"
        if inspect.isfunction(inspect.getattr_static(self.cls, name, None)):
            return f"{label} is a plain `def`, so it is not a handler: make it `async def`"
        known = ", ".join(self.all()) or "none, so give it a public `async def` method"
        return f"{address} has no handler {name[:80]!r}; its handlers are: {known}"

    def _consider(self, name: str, member: object) -> None:
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not inspect.isfunction(function):
            return
        inner = inspect.unwrap(function, stop=is_async)
        streams = inspect.isasyncgenfunction(inner) or self._declares_stream(inner)
        if streams or inspect.iscoroutinefunction(inner):
            bound = not isinstance(member, staticmethod)
            table = self.streams if streams else self.calls
            table[name] = Handler(self.cls, name, function, bound=bound, streams=streams)

    def _declares_stream(self, function: Callable[..., Any]) -> bool:
        """A protocol has no bodies, so only the annotation shows that a method yields."""
        if not is_protocol(self.cls):
            return False
        returns = str(_signature(function).return_annotation).partition("[")[0]
        return returns.endswith(("AsyncIterator", "AsyncIterable", "AsyncGenerator"))


handlers_of: Callable[[type], Handlers] = lru_cache(maxsize=4096)(Handlers)


def questions_of(cls: type) -> dict[str, Handler]:
    functions = {name: getattr(cls, name) for name in dir(cls) if name.startswith("__run_")}
    return {
        name: Handler(cls, name, function, bound=True, streams=inspect.isasyncgenfunction(function))
        for name, function in functions.items()
    }


def mark_handler(function: Any, decorator: str, mark: str, value: object) -> None:
    """Set an attribute that `Handler` reads. `functools.wraps` passes it on."""
    if not (inspect.isfunction(function) and is_async(inspect.unwrap(function, stop=is_async))):
        raise TypeError(f"@{decorator} goes right above an `async def` handler, not {function!r}")
    if function.__name__ in RESERVED:
        raise TypeError(f"{function.__name__} is no handler, so @{decorator} cannot mark it")
    setattr(function, mark, value)


def is_protocol(cls: object) -> bool:
    """By name, since `typing_extensions` has a `Protocol` of its own."""
    return isinstance(cls, type) and any(base.__name__ == "Protocol" for base in cls.__bases__)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # An annotation may name what is imported only for type checkers.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
