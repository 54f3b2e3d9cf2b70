"""Prometheus metrics over HTTP. No label holds a client's text, so their number is fixed.

Each name begins with `accelerator_`.

- `requests_total{call, code}`: requests answered. `code` is `NO_ERROR` or the result code.
- `request_seconds{call}`: a histogram of wall time from arrival to reply, which is no estimate of a
  chip's time.
- `streams_ended_total{reason}`: the reasons above, `refused` and `unauthenticated`.
- `clients`, `models`, `constant_bytes`, `arena_bytes`, `running`, `queued`: what is in use now.
"""

from accelerator_server.rpc.capacity import Capacity
from delegate.device.wire.addresses import host_and_port
from delegate.errors import ConfigError
from delegate.extras import needs_extra
from delegate.text import printable

with needs_extra("metrics", "serving metrics"):
    import prometheus_client as prometheus

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300)


class Metrics:
    def __init__(self, capacity: Capacity, listen: str) -> None:
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "accelerator_requests", "Requests answered", ["call", "code"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "accelerator_request_seconds",
            "Wall time from a request's arrival to its reply; no estimate of a device's time",
            ["call"],
            registry=registry,
            buckets=_BUCKETS,
        )
        self._endings = prometheus.Counter(
            "accelerator_streams_ended", "Streams ended or refused", ["reason"], registry=registry
        )
        for name, meaning, read in (
            ("clients", "Open streams", lambda: capacity.clients.used),
            ("models", "Prepared models", lambda: capacity.models.used),
            ("constant_bytes", "Stored constants", lambda: capacity.constants.used),
            ("arena_bytes", "Working memory", lambda: capacity.budget.used),
            ("running", "Requests being worked on", lambda: capacity.workers.running),
            ("queued", "Requests that wait for a worker", lambda: len(capacity.workers.queue)),
        ):
            prometheus.Gauge(f"accelerator_{name}", meaning, registry=registry).set_function(read)
        host, port = host_and_port(listen)
        try:
            self._http, _ = prometheus.start_http_server(port, host.strip("[]"), registry)
        except OSError as error:
            raise ConfigError(
                f"cannot serve metrics on {printable(listen)}: {error.strerror}"
            ) from None
        self.url = f"http://{host}:{self._http.server_port}/metrics"

    def answered(self, call: str, code: str, seconds: float) -> None:
        self._requests.labels(call, code).inc()
        self._seconds.labels(call).observe(seconds)

    def ended(self, reason: str) -> None:
        self._endings.labels(reason).inc()

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()
