"""OpenTelemetry traces and metrics for a federation. It needs the `otel` extra."""

from collections.abc import Callable
from importlib.metadata import version

try:
    from opentelemetry import metrics, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'unknot.otel needs the otel extra: run pip install ".[otel]" in a clone of unknot'
    ) from error

from unknot.actors.api.federation import Federation
from unknot.otel.measures import Measures, instruments_of
from unknot.otel.spans import Spans
from unknot.transport.checks import require_type

__all__ = ["instrument"]


def instrument(
    federation: Federation,
    *,
    traces: bool = True,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> Callable[[], None]:
    """Report to OpenTelemetry, by default through its global providers. Returns what undoes it.

    Call it on the federation's loop; it ends with the federation. With `traces=False` there are
    only metrics, and calls cost nothing more.
    """
    require_type("federation", federation, Federation)
    hub = federation._hub
    if hub.uninstrument is not None:
        raise RuntimeError("this federation is instrumented already: call instrument() once")
    measures = Measures(federation, instruments_of(meter_provider or metrics.get_meter_provider()))
    if traces:
        hub.trace_with(Spans(trace.get_tracer("unknot", version("unknot"), tracer_provider)))

    def undo() -> None:
        if hub.uninstrument is undo:
            hub.uninstrument = None
            hub.trace_with(None)
            measures.close()

    hub.uninstrument = undo
    return undo
