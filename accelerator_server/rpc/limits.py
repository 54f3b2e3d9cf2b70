"""A server's limits, and the checks of a model against them.

A request past a limit gets `RESOURCE_EXHAUSTED_PERSISTENT` in its reply, or
`RESOURCE_EXHAUSTED_TRANSIENT` if it could succeed later, and its stream goes on. Too many clients,
or too large a request, ends the stream with gRPC's status `RESOURCE_EXHAUSTED`.

- `message_bytes` (default: 1,088 MiB). One request, or the results of one run. It can only be
  lowered.
- `structure_bytes` (default: 64 MiB). One request, less the data of its inputs or upload. Checked
  before it is parsed.
- `tensor_bytes` (default: 1 GiB). One constant, input or intermediate. It can only be lowered.
- `operands` (default: 400,000). One model.
- `operations` (default: 100,000). One model.
- `model_bytes` (default: 8 GiB). One model's constants, each counted once for each use.
- `arena_bytes` (default: 16 GiB). One run's working memory; likewise its captures, and a model's
  folded constants.
- `total_arena_bytes` (default: 32 GiB). All clients' arenas and folded constants.
- `models` (default: 10,000). One client's prepared models.
- `total_models` (default: 100,000). All clients' prepared models.
- `constant_bytes` (default: 8 GiB). One client's stored constants, counted in full from the first
  chunk.
- `total_constant_bytes` (default: 16 GiB). All clients' stored constants.
- `clients` (default: 256). Open streams.
- `workers` (default: 32). Queries, prepares and runs worked on at once. Others wait.
- `requests` (default: 256). One client's requests that are running or waiting.
- `queue` (default: 1,024). All waiting requests.
- `queue_bytes` (default: 4 GiB). Their size.
- `unread_bytes` (default: 2 GiB). One client's unread replies, past which its work is refused. At
  256 replies its stream is read no further.
- `idle_seconds` (default: 600). How long a stream may do nothing, or read nothing. 0 is for ever.
- `keepalive_seconds` (default: 30). The time between pings, and the wait for an answer. 0 sends
  none.
- `shutdown_seconds` (default: 5). How long SIGTERM or SIGINT waits for calls in flight.

Sizes are checked before memory is allocated, except for an output such as `WHERE`'s, whose size
only computing it tells. Kernels' temporaries and prepared weights are outside the arena, so leave
room for them when you lower the totals to suit a machine. For a device of your own, the server
checks declared shapes, inputs and results; its working memory is its own affair.

An embedded server has the same limits, but no idle timeout, keepalive or log.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.tensors import MAX_MESSAGE_BYTES
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import MAX_TENSOR_BYTES
from delegate.runtime.budget import MAX_ARENA_BYTES, expected_bytes
from delegate.text import known_name, quoted, suggestion

_MOST_SECONDS = 1_000_000  # gRPC takes milliseconds, in 32 bits
_CEILINGS = {"message_bytes": MAX_MESSAGE_BYTES, "tensor_bytes": MAX_TENSOR_BYTES}


@dataclass(frozen=True, kw_only=True)
class Limits:
    message_bytes: int = MAX_MESSAGE_BYTES
    structure_bytes: int = 2**26
    tensor_bytes: int = MAX_TENSOR_BYTES
    operands: int = 400_000
    operations: int = 100_000
    model_bytes: int = 2**33
    arena_bytes: int = MAX_ARENA_BYTES
    total_arena_bytes: int = 2**35
    models: int = 10_000
    total_models: int = 100_000
    constant_bytes: int = 2**33
    total_constant_bytes: int = 2**34
    clients: int = 256
    workers: int = 32
    requests: int = 256
    queue: int = 1024
    queue_bytes: int = 2**32
    unread_bytes: int = 2**31
    idle_seconds: float = 600
    keepalive_seconds: float = 30
    shutdown_seconds: float = 5

    def check(self, key: str, amount: int, what: str) -> None:
        if amount > getattr(self, key):
            raise self.excess(key, amount, what)

    def excess(self, key: str, amount: int, what: str) -> DeviceError:
        """The refusal of what passes a limit by itself, and so will never be taken."""
        return DeviceError(
            ResultCode.RESOURCE_EXHAUSTED_PERSISTENT,
            f"{amount:,} {what} are above the server's limit of {getattr(self, key):,} ({key})",
        )

    def reached(self, key: str, what: str) -> DeviceError:
        """The refusal of what might be taken at another time."""
        return DeviceError(
            ResultCode.RESOURCE_EXHAUSTED_TRANSIENT,
            f"the server's limit of {getattr(self, key):,} {what} is reached ({key})",
        )

    def check_counts(self, model: pb.Model) -> None:
        self.check("operations", len(model.operations), "operations in one model")
        listed = max(len(model.operands), len(model.inputs), len(model.outputs))
        self.check("operands", listed, "operands in one model")

    def check_sizes(self, model: AcceleratorModel) -> None:
        """A constant counts once for each use, since each kernel keeps it in a form of its own."""
        sizes = [expected_bytes([operand]) for operand in model.operands]
        self.check("tensor_bytes", max(sizes, default=0), "bytes in one tensor")
        uses = [*model.outputs, *(i for operation in model.operations for i in operation.reads)]
        total = sum(sizes[i] for i in uses if model.operands[i].data is not None)
        self.check("model_bytes", total, "bytes of weights in one model")


def parse_limits(settings: Iterable[str]) -> dict[str, float]:
    """The values in some `KEY=N`. The last for a key counts."""
    limits = {}
    for setting in settings:
        key, _, number = setting.partition("=")
        try:
            limits[_spelled(key)] = float(number)
        except ValueError:
            raise ConfigError(f"--limit {quoted(setting)}: write KEY=N, with a number") from None
    return limits


def make_limits(given: Mapping[str, float]) -> Limits:
    return Limits(**{_spelled(k): _checked(_spelled(k), v) for k, v in given.items()})  # type: ignore[arg-type]


def _spelled(written: str) -> str:
    known = [field.name for field in fields(Limits)]
    word = written.strip().replace("-", "_")
    if key := known_name(word, known):
        return key
    raise ConfigError(
        f"there is no limit {quoted(written)}; there are {', '.join(known)}"
        + suggestion(word, known)
    )


def _checked(key: str, value: object) -> float:
    timed = key.endswith("_seconds")
    least = 0 if timed or key == "queue" else 1
    most = _MOST_SECONDS if timed else _CEILINGS.get(key, 2**53 if "bytes" in key else 10**9)
    if isinstance(value, int | float) and least <= value <= most and (timed or value % 1 == 0):
        return value if timed else int(value)
    kind = "number" if timed else "whole number"
    raise ConfigError(f"the limit {key} must be a {kind} from {least} to {most:,}, not {value!r}")
