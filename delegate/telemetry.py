"""In a process that uses OpenTelemetry, there are these spans.

- `delegate.run` is a run, or a batch of `run_many`. It has `delegate.device`, and `delegate.runs`,
  their number. It and a partition have `delegate.fell_back` if the CPU stood in.
- `delegate.partition` and `delegate.cpu` are its children, with `delegate.nodes`, the number of
  their nodes, and `delegate.first_node`. A run with loops has at most 1,000 of them.
- `accelerator.execute`, `accelerator.prepare` and so on are a server's, under the client's span.
  Start a server with `opentelemetry-instrument`, or set a tracer provider before `serve`.

A failed span has `error.type`, which for a device is the result code. No span has a tensor's values
or an error's message. Only W3C's `traceparent` goes to the server, and no baggage.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from delegate.errors import DeviceError
from delegate.version import VERSION

_HEADER = "traceparent"


class Span(Protocol):
    def set_attribute(self, key: str, value: str | int | bool, /) -> None: ...

    def is_recording(self) -> bool: ...


def is_in_use() -> bool:
    """An app that has not imported it has no tracer, and need not pay for the import."""
    return "opentelemetry.trace" in sys.modules


@contextmanager
def span(
    name: str, attributes: Mapping[str, str | int], parent: str | None = None
) -> Iterator[Span]:
    """`parent` is a client's `traceparent`, which makes this a server's span."""
    from opentelemetry import trace

    tracer = trace.get_tracer("npu-delegate", VERSION)
    context = None if parent is None else _propagator().extract({_HEADER: parent})
    with tracer.start_as_current_span(
        name,
        context,
        trace.SpanKind.INTERNAL if parent is None else trace.SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield current
        except Exception as error:
            kind = error.code.value if isinstance(error, DeviceError) else type(error).__name__
            current.set_attribute("error.type", kind)
            current.set_status(trace.StatusCode.ERROR)
            raise


def traceparent() -> str:
    """That of the current span, if there is one."""
    if not is_in_use():
        return ""
    headers: dict[str, str] = {}
    _propagator().inject(headers)
    return headers.get(_HEADER, "")


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
