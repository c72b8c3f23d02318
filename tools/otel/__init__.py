"""OpenTelemetry traces and metrics for a federation. It needs the `otel` extra."""

from collections.abc import Callable
from importlib.metadata import version
from weakref import WeakKeyDictionary

try:
    from opentelemetry import metrics, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'unknot.otel needs the otel extra: run pip install ".[otel]" in a clone of unknot'
    ) from error

from unknot.actors.api.federation import Federation
from unknot.actors.api.support import call_at_exit, set_tracer
from unknot.core.checks import require_type
from unknot.otel.measures import Measures, instruments_of
from unknot.otel.spans import Spans

__all__ = ["instrument"]

_instrumented: WeakKeyDictionary[Federation, object] = WeakKeyDictionary()


def instrument(
    federation: Federation,
    *,
    traces: bool = True,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> Callable[[], None]:
    """Report to OpenTelemetry, by default through its global providers. Returns what undoes it.

    Call it on the federation's loop. It ends with the federation.

    Args:
        federation: What to report on.
        traces: If False there are only metrics, and calls cost nothing more.
        tracer_provider, meter_provider: The providers to use in place of the global ones.

    Raises:
        RuntimeError: The federation is instrumented already.
    """
    require_type("federation", federation, Federation)
    if federation in _instrumented:
        raise RuntimeError("this federation is instrumented already: call instrument() once")
    measures = Measures(federation, instruments_of(meter_provider or metrics.get_meter_provider()))
    if traces:
        tracer = trace.get_tracer("unknot", version("unknot"), tracer_provider)
        set_tracer(federation, Spans(tracer))
    token = _instrumented[federation] = object()

    def undo() -> None:
        if _instrumented.get(federation) is token:
            del _instrumented[federation]
            set_tracer(federation, None)
            measures.close()

    call_at_exit(federation, undo)
    return undo
