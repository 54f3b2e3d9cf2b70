"""The server's log: named events with fields, which the command writes as lines of JSON.

The command writes a JSON object a line to stderr, with `time`, `level` and `event`: `listening`,
`stream_opened`, `stream_refused`, `stream_failed`, `stream_ended`, `unauthenticated`,
`request_failed`, `release_failed`, `device_raised` or `stopping`. Clients' text is escaped, and cut
at 1,000 characters. A run that fails on its data has no message, which could quote a value.
If nobody reads stderr, lines are dropped. `serve` logs the same events to the
Python logger `accelerator_server`.
"""

import json
import logging
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler

_log = logging.getLogger("accelerator_server")
_MOST_CHARACTERS = 1000
_MOST_UNWRITTEN_LINES = 10_000
_FLUSH_SECONDS = 1


def event(
    name: str, level: int = logging.INFO, error: Exception | None = None, **fields: object
) -> None:
    """Users' text goes in `fields`, which every handler gets escaped."""
    if _log.isEnabledFor(level):
        fields = {k: v[:_MOST_CHARACTERS] if isinstance(v, str) else v for k, v in fields.items()}
        extra = {"fields": {"event": name, **fields}}
        _log.log(level, "%s %s", name, json.dumps(fields), exc_info=error, extra=extra)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **getattr(record, "fields", {"event": record.name, "message": record.getMessage()}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class JsonLines(QueueHandler):
    """Writes to stderr from its own thread, and drops lines rather than let a full pipe stall
    the clients."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_UNWRITTEN_LINES)
        super().__init__(self._lines)
        self.setFormatter(_JsonFormatter())
        self._writer = threading.Thread(target=self._write, name="accelerator-log", daemon=True)
        self._writer.start()

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(record.getMessage())

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_FLUSH_SECONDS)
        super().close()

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                print(line, file=sys.stderr, flush=True)
