"""Session: a model, prepared to run across a device and the CPU."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from delegate.errors import ConfigError
from delegate.graph.host.custom import CustomOps
from delegate.ir.tensors import Array
from delegate.planner.interface import ShapesByName, TensorInfo
from delegate.planner.plan import Plan
from delegate.session.asynchronous import AsyncRunner
from delegate.session.control import RunControl, deadline_in
from delegate.session.delegate import Delegate, link_of
from delegate.session.engine import Engine, Inputs
from delegate.session.fallbacks import Fallback
from delegate.session.loading import ModelLike, parse
from delegate.session.sources import gatherer_for

if TYPE_CHECKING:
    from delegate.session.profiling import RunProfile

MAX_LOOP_ITERATIONS = 50_000


class Session:
    """Plans and prepares a model. Safe to share between threads.

    A model with state keeps it between runs, which then take turns. A failed run changes nothing.

    Args:
        model: What `load` takes or returns.
        device: Where to run what it can. Without one, everything runs on the CPU.
        signature: As for `load`. `inputs`, `outputs` and `run` use its names.
        input_shapes: As for `load`.
        max_shapes: The largest shapes expected. Memory is planned once for all shapes within them.
        custom_ops: As for `load`.
        max_loop_iterations: The most iterations that all the loops of one run may make together.
        example_inputs: As for `load`.
        carry: For an output, the input that it becomes in the next run. It is not returned, and
            stays on the server where it can. The input starts empty, or as zeros, unless given.
    """

    def __init__(
        self,
        model: ModelLike,
        device: Delegate | None = None,
        *,
        signature: str | None = None,
        input_shapes: ShapesByName | None = None,
        max_shapes: ShapesByName | None = None,
        custom_ops: CustomOps | None = None,
        max_loop_iterations: int = MAX_LOOP_ITERATIONS,
        example_inputs: Any = None,
        carry: Mapping[str, str] | None = None,
    ) -> None:
        link = None if device is None else link_of(device)
        if not isinstance(max_loop_iterations, int) or max_loop_iterations < 0:
            raise ConfigError(f"max_loop_iterations must be 0 or more, not {max_loop_iterations!r}")
        self._device = device  # an embedded server lives as long as its Delegate
        parsed = parse(
            model,
            custom_ops=custom_ops,
            example_inputs=example_inputs,
            signature=signature,
            input_shapes=input_shapes,
        )
        planning = parsed.planning(link.target if link else None, max_shapes)
        self._engine = Engine(
            planning,
            link,
            max_loop_iterations=max_loop_iterations,
            carry=carry,
            has_custom_ops=bool(parsed.custom_ops),
        )
        self._async_runner = AsyncRunner(self._engine)
        self._inputs, outputs = planning.interface()
        self._outputs = tuple(info for info in outputs if info.name not in (carry or ()))

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def plan(self) -> Plan:
        """Where each node runs, and why. On a static-only device, at the latest run's shapes."""
        return self._engine.plan()

    @property
    def fallbacks(self) -> list[Fallback]:
        """The latest 1,000 times that the CPU stood in for the device, oldest first."""
        return self._engine.log.events()

    def run(
        self, inputs: Inputs, *, signature: str | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """Takes a mapping, a list in input order, or one array. Results are the caller's own.

        `timeout` is the Delegate's `run_timeout` for this run alone: after so many seconds the
        server is told to stop, and the CPU finishes the run, or DeviceError is raised. That is also
        raised if earlier runs keep a model's state for all that time.
        """
        if timeout is None:
            return self._engine.run(inputs, signature).outputs
        return self._engine.run(inputs, signature, RunControl(deadline_in(timeout))).outputs

    async def run_async(
        self, inputs: Inputs, *, signature: str | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """As `run`, for asyncio. Runs of a model with state take turns in the order of their calls.

        Cancelling the task cancels the call on the server, and leaves the state as it was. Up to 64
        runs go on at once, on threads that `close` ends.
        """
        return (await self._async_runner.run(inputs, signature, deadline_in(timeout))).outputs

    def profile(
        self, inputs: Inputs, *, signature: str | None = None, runs: int = 3
    ) -> "RunProfile":
        """Measures each partition, transfer and CPU node. The state stays as it was.

        After one run to warm up, it makes `runs` more, and gives the one of median length.
        """
        from delegate.session.profiling import profile

        device = link_of(self._device).target.info.name if self._device else "the CPU"
        return profile(self._engine, device, inputs, signature, runs)

    def run_many(
        self, samples: Iterable[Inputs], *, signature: str | None = None
    ) -> Iterator[dict[str, Array]]:
        """Yields what `run` gives for each sample, in order, and reads only a few batches ahead.

        Samples that are ready share a batch. A source that is slow, or that waits for the last
        result, gets each result without having to give another sample. To that end, anything but
        a list, a tuple or an array may be read on another thread, always the same one.

        An error names the sample by its index, and comes after the results of those before it.
        """
        # A generator method keeps the session alive, and so its Delegate, while results are read.
        for result in self._engine.run_many(samples, signature, gatherer_for(samples)):
            yield result.outputs

    def reset(self) -> None:
        """Puts all state back to how it was before the first run."""
        self._engine.reset()

    def close(self) -> None:
        """Frees the model, here and on the device. `plan` remains, and the Delegate stays open."""
        try:
            self._engine.close()
        finally:
            self._async_runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def engine_of(session: Session) -> Engine:
    """For the package's own modules, which need more than a session's public methods give."""
    return session._engine  # noqa: SLF001 (this module's own class)
