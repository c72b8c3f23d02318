"""A span for each call and each turn, and for the recoveries and decisions that befall them."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context as PythonContext
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import asdict
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from unknot.core.events import DeadlockBroken, Event, RecoveryEscalated
from unknot.core.tracing import Body, Parent, TracedCall, TracedTurn

T = TypeVar("T")

_PROPAGATOR = TraceContextTextMapPropagator()
_MAX_NAMES = 64
"""The most names of a cycle that an attribute holds."""


class Spans:
    """The `Tracer` that records OpenTelemetry spans."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def send(self, call: TracedCall, send: Callable[[str, str], T]) -> T:
        address, method, kind, reply, afresh = call
        if kind == "admission" and method == "renew":
            return send("", "")  # or a contract would add to its trace for as long as it lasts
        origin = trace.get_current_span().get_span_context()
        span = self._tracer.start_span(
            f"{'call' if kind == 'ask' else kind} {method}",
            Context() if afresh else None,
            SpanKind.CLIENT if isinstance(reply, asyncio.Future) else SpanKind.PRODUCER,
            {"unknot.address": address, "unknot.method": method},
            [Link(origin)] if afresh and origin.is_valid else None,
        )
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
        try:
            sent = send(carrier.get("traceparent", ""), carrier.get("tracestate", ""))
        except BaseException as error:
            _end(span, error)
            raise
        if isinstance(reply, asyncio.Future):
            reply.add_done_callback(partial(_end_with_reply, span), context=PythonContext())
        else:
            span.end()
        return sent

    def turn(self, turn: TracedTurn, body: Body) -> Body:
        async def traced(*args: Any, **kwargs: Any) -> Any:
            if turn.kind == "hook":
                kind = SpanKind.INTERNAL
            elif turn.has_reply and turn.kind != "stream":
                kind = SpanKind.SERVER
            else:
                kind = SpanKind.CONSUMER
            span = self._tracer.start_span(
                f"{turn.actor_class}.{turn.method}",
                _sender_of(turn.parent),
                kind,
                {
                    "unknot.address": turn.address,
                    "unknot.method": turn.method,
                    "unknot.hops": turn.hops,
                },
            )
            try:
                # An exception's message can hold an argument, so only its type is recorded.
                with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                    result = await body(*args, **kwargs)
            except BaseException as error:
                _end(span, error)
                raise
            span.end()
            return result

        return traced

    def event(self, event: Event, about: Parent | None) -> None:
        if isinstance(event, DeadlockBroken):
            self._recovery(event, _sender_of(about))
        elif about is not None or isinstance(event, RecoveryEscalated):
            self._tracer.start_span(event.kind, _sender_of(about), attributes=_fields(event)).end()

    def _recovery(self, event: DeadlockBroken, parent: Context) -> None:
        """It is known only once it is over, so its spans are dated back."""
        phases = {"waiting": event.waiting, "probing": event.probing, "claiming": event.claiming}
        end = time.time_ns()
        at = max(0, end - int(1e9 * sum(phases.values())))
        span = self._tracer.start_span(event.kind, parent, attributes=_fields(event), start_time=at)
        for name, seconds in phases.items():
            phase = self._tracer.start_span(name, trace.set_span_in_context(span), start_time=at)
            at = min(end, at + int(1e9 * seconds))
            phase.end(at)
        span.end(end)


def _sender_of(parent: Parent | None) -> Context:
    """The context of the span that sent a call. If its text is malformed, a new trace begins."""
    headers = dict(zip(("traceparent", "tracestate"), parent or (), strict=False))
    return _PROPAGATOR.extract(headers, Context())


def _fields(event: Event) -> dict[str, Any]:
    return {
        f"unknot.{name}": tuple(map(str, value[:_MAX_NAMES])) if isinstance(value, tuple) else value
        for name, value in asdict(event).items()
        if name != "time" and value is not None
    }


def _end_with_reply(span: Span, reply: asyncio.Future[Any]) -> None:
    _end(span, asyncio.CancelledError() if reply.cancelled() else reply.exception())


def _end(span: Span, error: BaseException | None) -> None:
    if isinstance(error, asyncio.CancelledError):
        span.set_attribute("unknot.cancelled", True)
    elif error is not None:
        span.set_attribute("error.type", type(error).__name__)
        span.set_status(StatusCode.ERROR)
    span.end()
