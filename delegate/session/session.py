"""Session: a model, prepared to run across a device and the CPU."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from delegate.errors import ConfigError, DelegateError, DeviceError, InputError
from delegate.formats import ModelSource, load_model
from delegate.formats.pytorch import as_file
from delegate.graph.graph import Model, Signature
from delegate.graph.host.base import is_stateful
from delegate.graph.host.custom import CustomOps
from delegate.ir.dims import is_static
from delegate.ir.tensors import Array
from delegate.planner.interface import (
    ShapesByName,
    TensorInfo,
    arrays_by_tensor,
    find_signature,
)
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.session.batching import run_in_batches
from delegate.session.carry import Carry
from delegate.session.delegate import Delegate
from delegate.session.deployment import Deployment
from delegate.session.fallbacks import Fallback, FallbackLog
from delegate.session.look_ahead import LookAhead
from delegate.session.pipeline import Values, is_on_host
from delegate.session.run import Run
from delegate.session.runners import AnyShapeRunner, PerShapeRunner, Runner
from delegate.session.sources import Gatherer, gatherer_for, in_full_groups

MAX_LOOP_ITERATIONS = 50_000
_BATCH_SECONDS = 0.1

Inputs = Mapping[str, npt.ArrayLike] | Sequence[npt.ArrayLike] | npt.ArrayLike
_Result = tuple[dict[str, Array], bool]
"""A run's outputs, and whether the CPU stood in for the device."""


class Session:
    """Loads, plans and prepares a model. Safe to share between threads.

    A model with state keeps it between runs, which then take turns. A failed run changes nothing.

    Args:
        model: The path of a TFLite, ONNX or NNEF model, or the bytes of a TFLite or ONNX file.
        delegate: Where to run what it can. Without one, everything runs on the CPU.
        signature: The entry point whose names `inputs`, `outputs` and `run` use. Without one, the
            main graph runs, under its tensors' names.
        input_shapes: Fixes these inputs' shapes, or resizes inputs that were saved static.
        max_shapes: The largest shapes expected. Memory is planned once for all shapes within them.
        custom_ops: A function for each custom op, by name. It takes an array per input, and
            `options` (the node's bytes) if it has such a parameter. It returns an array, or a list.
            Where the file gives an output no rank, the function is tried once on zeros, at load.
        max_loop_iterations: The most iterations that all the loops of one run may make together.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
        carry: For an output, the input that it becomes in the next run. It is not returned, and
            stays on the server where it can. The input starts empty, or as zeros, unless given.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        delegate: Delegate | None = None,
        *,
        signature: str | None = None,
        input_shapes: ShapesByName | None = None,
        max_shapes: ShapesByName | None = None,
        custom_ops: CustomOps | None = None,
        max_loop_iterations: int = MAX_LOOP_ITERATIONS,
        example_inputs: Any = None,
        carry: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(delegate, Delegate | None):
            raise ConfigError(
                f"delegate must be a Delegate, such as Delegate({delegate!r}), or None"
            )
        if not isinstance(max_loop_iterations, int) or max_loop_iterations < 0:
            raise ConfigError(f"max_loop_iterations must be 0 or more, not {max_loop_iterations!r}")
        self._delegate = delegate  # an embedded server lives as long as its Delegate
        self._link = link = delegate._link if delegate else None
        planning = Planning(
            load_model(as_file(model, example_inputs), custom_ops),
            link.target if link else None,
            signature,
            input_shapes,
            max_shapes,
        )
        planning.check_runnable()
        tensors = planning.inferences[planning.signature.graph].tensors
        self._carry = Carry(carry, planning.signature, tensors) if carry else None
        runners: dict[int, Runner] = {}
        self._log = FallbackLog()
        deploy = partial(Deployment, link=link, log=self._log)
        deployments = {index: deploy(a) for index, a in planning.first_inferences().items()}
        planning.check_placement(deployment.schedule for deployment in deployments.values())
        with ExitStack() as stack:
            for index, deployment in deployments.items():
                deployment.prepare()
                runners[index] = (
                    PerShapeRunner(deployment, deploy)
                    if planning.per_shape
                    else AnyShapeRunner(deployment)
                )
                stack.callback(runners[index].close)
            self._stack = stack.pop_all()
        self._loaded: tuple[Planning, dict[int, Runner]] | None = planning, runners
        """All that holds weights. None once the session is closed."""
        self._timeout = link.target.options.run_timeout if link else None
        # A custom op must not be called twice, since it may do more than compute.
        self._looks_ahead = bool(link and link.address and not custom_ops)
        self._variables: dict[Hashable, Any] = {}
        self._most_iterations = max_loop_iterations
        stateful = any(is_stateful(inference.graph) for inference in planning.inferences.values())
        self._turn = threading.RLock() if stateful or carry else nullcontext()
        self._reported: tuple[dict[int, Schedule], Plan] | None = None
        self._reporting = threading.RLock()
        self._inputs, outputs = planning.interface()
        self._outputs = tuple(info for info in outputs if info.name not in (carry or ()))
        self._holdable = self._holdable_pairs(planning)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def plan(self) -> Plan:
        """Where each node runs, and why. On a static-only device, at the latest run's shapes."""
        with self._reporting:
            if self._loaded:
                planning, runners = self._loaded
                schedules = {index: runner.schedule for index, runner in runners.items()}
                if self._reported is None or self._reported[0] != schedules:
                    self._reported = (schedules, planning.report(schedules))
            assert self._reported
            return self._reported[1]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The latest 1,000 times that the CPU stood in for the device, oldest first."""
        return self._log.events()

    def run(
        self,
        inputs: Inputs,
        *,
        signature: str | None = None,
    ) -> dict[str, Array]:
        """Takes a mapping, a list in input order, or one array. Results are the caller's own."""
        entry = self._entry(signature)
        return self._run_one(entry, inputs)[0]

    def run_many(
        self, samples: Iterable[Inputs], *, signature: str | None = None
    ) -> Iterator[dict[str, Array]]:
        """Yields what `run` gives for each sample, in order, and reads only a few batches ahead.

        Samples that are ready share a batch. A source that is slow, or that waits for the last
        result, gets each result without having to give another sample. To that end, anything but
        a list, a tuple or an array may be read on another thread, always the same one.

        An error names the sample by its index, and comes after the results of those before it.
        """
        results = self._run_many(samples, signature, gatherer_for(samples))
        return (outputs for outputs, _ in results)

    def _run_many(
        self, samples: Iterable[Inputs], signature: str | None, gather: Gatherer = in_full_groups
    ) -> Iterator[_Result]:
        """By default for a data set, which is read on this thread and never waits for a result."""
        entry, link = self._entry(signature), self._link
        if isinstance(samples, Mapping | str | bytes) or not np.iterable(samples):
            raise InputError(
                f"run_many takes an iterable of samples, not a {type(samples).__name__}"
            )
        graph, done = self._planning.model.graphs[entry.graph], 0
        results: Iterator[_Result]
        if (
            self._carry
            or graph.variables
            or any(map(is_on_host, graph.nodes))
            or (link and not link.runs_many)
        ):
            results = (self._run_one(entry, sample) for sample in samples)
        else:
            given = (self._checked(entry, sample) for sample in samples)
            timeouts = (self._timeout, link and link.target.options.execute_timeout)
            seconds = min([_BATCH_SECONDS, *(limit / 20 for limit in timeouts if limit)])
            overlaps = bool(link and link.address)
            results = run_in_batches(
                given, partial(self._run_batch, entry), seconds, overlaps=overlaps, gather=gather
            )
        try:
            for result in results:
                yield result
                done += 1
        except InputError as error:
            raise InputError(f"sample {done}: {error}") from error.__cause__
        except DeviceError as error:
            message = f"sample {done}: {error.message}"
            raise DeviceError(
                error.code, message, operations=error.operations, nodes=error.nodes
            ) from None

    def _entry(self, signature: str | None) -> Signature:
        planning = self._planning
        return (
            planning.signature if signature is None else find_signature(planning.model, signature)
        )

    def _checked(self, entry: Signature, inputs: Inputs) -> Values:
        return arrays_by_tensor(inputs, entry, self._planning.inferences[entry.graph].tensors)

    def _holdable_pairs(self, planning: Planning) -> dict[int, int]:
        """The carried tensors that a server may hold: it must run the same model each time."""
        inference = planning.inferences[planning.signature.graph]
        is_fixed = all(
            is_static(inference.tensors[index].shape) for index in inference.graph.inputs
        )
        is_plain = (is_fixed or not planning.per_shape) and not any(
            map(is_on_host, inference.graph.nodes)
        )
        if not (self._carry and self._link and self._link.address and is_plain):
            return {}
        taken = Counter([*self._carry.rest.outputs.values(), *(a for a, _ in self._carry.pairs)])
        return {output: target for output, target in self._carry.pairs if taken[output] == 1}

    def _run_one(self, entry: Signature, inputs: Inputs) -> _Result:
        planning, runners = self._open()
        carry = self._carry if entry == planning.signature else None
        if self._link:
            self._link.check_usable()  # before any lock, which a fork may have copied while held
        with self._turn:
            arrays = (
                carry.inputs(inputs, self._variables) if carry else self._checked(entry, inputs)
            )
            graph = planning.model.graphs[entry.graph]
            setting = runners, self._variables, self._most_iterations
            watch = LookAhead(*setting, graph, arrays).on_iteration if self._looks_ahead else None
            run = Run(*setting, self._timeout, watch)
            run.progress.carry = self._holdable if carry else {}
            values = run.execute(graph, arrays)
            self._variables = run.variables | carry.kept(values) if carry else run.variables
        return _result(carry.rest if carry else entry, values, run)

    def _run_batch(self, entry: Signature, batch: list[Values]) -> list[_Result]:
        _, runners = self._open()
        if self._link:
            self._link.check_usable()
        runs = [Run(runners, {}, 0, self._timeout) for _ in batch]
        return list(map(partial(_result, entry), runners[entry.graph].run_batch(batch, runs), runs))

    def reset(self) -> None:
        """Puts all state back to how it was before the first run."""
        with self._turn:
            self._variables = {}

    def close(self) -> None:
        """Frees the model, here and on the device. `plan` remains, and the Delegate stays open."""
        try:
            with self._reporting:
                self._reported, self._loaded, self._variables = ({}, self.plan), None, {}
        finally:
            self._stack.close()

    def _open(self) -> tuple[Planning, dict[int, Runner]]:
        if (loaded := self._loaded) is None:
            raise DelegateError("the Session is closed")
        return loaded

    @property
    def _planning(self) -> Planning:
        return self._open()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _result(entry: Signature, values: Values, run: Run) -> _Result:
    outputs = {name: values[index].copy() for name, index in entry.outputs.items()}
    return outputs, bool(run.progress.fallen)
