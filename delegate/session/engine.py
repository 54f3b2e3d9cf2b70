"""What a Session does: it prepares each graph of a planned model, and runs them."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from delegate import telemetry
from delegate.device.client.failures import Deadline
from delegate.device.wire.pieces import JoinedBytes
from delegate.errors import DelegateError, DeviceError, InputError
from delegate.graph.graph import Signature
from delegate.graph.host.base import is_stateful
from delegate.ir.dims import is_static
from delegate.ir.tensors import Array
from delegate.kernels import fused
from delegate.log import log
from delegate.planner.interface import arrays_by_tensor, find_signature
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.session.batching import run_in_batches
from delegate.session.carry import Carry
from delegate.session.control import RunControl, missed_its_turn
from delegate.session.deployment import Deployment
from delegate.session.fallbacks import FallbackLog
from delegate.session.link import Link
from delegate.session.look_ahead import LookAhead
from delegate.session.pipeline import Values, is_on_host
from delegate.session.progress import Progress, in_a_span
from delegate.session.run import Run
from delegate.session.runners import AnyShapeRunner, PerShapeRunner, Runner
from delegate.session.sources import Gatherer, in_full_groups
from delegate.text import counted, printable

_BATCH_SECONDS = 0.1
_BATCHES_PER_TIMEOUT = 20

Inputs = Mapping[str, npt.ArrayLike] | Sequence[npt.ArrayLike] | npt.ArrayLike


class RunOutputs(NamedTuple):
    outputs: dict[str, Array]
    fell_back: bool
    """Whether the CPU stood in for the device."""


class UncommittedRun(NamedTuple):
    """A run that has ended, and has not changed the session's state."""

    result: RunOutputs
    state_before: dict[Hashable, Any]
    state_after: dict[Hashable, Any]


_PLAIN = RunControl()


class _PreparedModel(NamedTuple):
    """Everything that keeps the weights in memory."""

    planning: Planning
    runners: dict[int, Runner]


class Engine:
    """Safe to share between threads. Without a link, everything runs on the CPU."""

    def __init__(
        self,
        planning: Planning,
        link: Link | None,
        *,
        max_loop_iterations: int,
        carry: Mapping[str, str] | None,
        has_custom_ops: bool,
    ) -> None:
        planning.check_runnable()
        self._link = link
        self._is_remote = bool(link and link.address)
        self._timeout = link.target.options.run_timeout if link else None
        self._max_loop_iterations = max_loop_iterations
        # Looking ahead would call a custom op twice, and it may do more than compute.
        self._looks_ahead = self._is_remote and not has_custom_ops

        tensors = planning.inferences[planning.signature.graph].tensors
        self._carry = Carry(carry, planning.signature, tensors) if carry else None
        self._kept_on_server = self._carried_by_server(planning)
        self.has_state = any(is_stateful(each.graph) for each in planning.inferences.values())
        self._variables: dict[Hashable, Any] = {}
        self.takes_turns = bool(self.has_state or carry)
        self._state_lock = threading.RLock()

        if link and link.target.options.preference == "sustained_speed":
            fused.LOADER.load()  # for the nodes on the CPU, and for fallbacks
        self.log = FallbackLog()
        with ExitStack() as stack:
            runners = self._prepare(planning, stack)
            self._stack = stack.pop_all()
        self._prepared: _PreparedModel | None = _PreparedModel(planning, runners)
        self._plan: Plan | None = None
        self._schedules_of_plan: dict[int, Schedule] = {}
        self._plan_lock = threading.RLock()
        if link:
            partitions = sum(len(runner.schedule.partitions) for runner in runners.values())
            log.info(
                "%s is ready, with %s on %s",
                planning.model.name,
                counted(partitions, "partition"),
                printable(link.target.info.name),
            )

    @property
    def planning(self) -> Planning:
        return self._open().planning

    def plan(self) -> Plan:
        """It is made again only when a schedule has changed, and outlasts `close`."""
        with self._plan_lock:
            if self._prepared:
                planning, runners = self._prepared
                schedules = {index: runner.schedule for index, runner in runners.items()}
                if schedules != self._schedules_of_plan:
                    self._plan = planning.report(schedules)
                    self._schedules_of_plan = schedules
            assert self._plan
            return self._plan

    def run(
        self, inputs: Inputs, signature: str | None = None, control: RunControl = _PLAIN
    ) -> RunOutputs:
        return self._run_one(self._entry(signature), inputs, control)

    def attempt(self, inputs: Inputs, signature: str | None, control: RunControl) -> UncommittedRun:
        entry = self._entry(signature)
        with self._turn(control.deadline):
            return self._attempt(entry, inputs, control)

    def commit(self, run: UncommittedRun) -> bool:
        """Never waits. False if another run has had a turn since, so this one is void."""
        if not self.takes_turns:
            return True
        if not self._state_lock.acquire(blocking=False):
            return False
        try:
            is_current = self._variables is run.state_before
            if is_current:
                self._variables = run.state_after
            return is_current
        finally:
            self._state_lock.release()

    def run_many(
        self,
        samples: Iterable[Inputs],
        signature: str | None = None,
        gather: Gatherer = in_full_groups,
    ) -> Iterator[RunOutputs]:
        """The default `gather` suits a data set, which never waits for a result."""
        entry = self._entry(signature)
        if isinstance(samples, Mapping | str | bytes) or not np.iterable(samples):
            raise InputError(
                f"run_many takes an iterable of samples, not a {type(samples).__name__}"
            )
        results: Iterator[RunOutputs]
        if self._can_batch(entry):
            results = run_in_batches(
                (self._checked(entry, sample) for sample in samples),
                partial(self._run_batch, entry),
                self._batch_seconds(),
                overlaps=self._is_remote,
                gather=gather,
            )
        else:
            results = (self._run_one(entry, sample) for sample in samples)
        done = 0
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

    def check_open(self) -> None:
        self._open()

    def reset(self) -> None:
        with self._state_lock:
            self._variables = {}

    def close(self) -> None:
        try:
            with self._plan_lock:
                self.plan()
                self._prepared = None
                self._schedules_of_plan = {}
                self._variables = {}
        finally:
            self._stack.close()

    def _prepare(self, planning: Planning, stack: ExitStack) -> dict[int, Runner]:
        """A runner for each graph. `stack` closes them."""
        deploy = partial(Deployment, link=self._link, log=self.log)
        deployments = {index: deploy(each) for index, each in planning.first_inferences().items()}
        planning.check_placement(deployment.schedule for deployment in deployments.values())
        runners: dict[int, Runner] = {}
        for index, deployment in deployments.items():
            deployment.prepare()
            if planning.per_shape:
                runners[index] = PerShapeRunner(deployment, deploy)
            else:
                runners[index] = AnyShapeRunner(deployment)
            stack.callback(runners[index].close)
        return runners

    def _carried_by_server(self, planning: Planning) -> dict[int, int]:
        """For each carried output that may stay on the server, the input that it becomes.

        That needs the same prepared model in every run, and an output that has no other use.
        """
        if not (self._carry and self._is_remote):
            return {}
        inference = planning.inferences[planning.signature.graph]
        graph = inference.graph
        has_fixed_shapes = all(is_static(inference.tensors[i].shape) for i in graph.inputs)
        if (planning.per_shape and not has_fixed_shapes) or any(map(is_on_host, graph.nodes)):
            return {}
        uses = Counter(self._carry.rest.outputs.values())
        uses.update(output for output, _ in self._carry.pairs)
        return {output: target for output, target in self._carry.pairs if uses[output] == 1}

    def _can_batch(self, entry: Signature) -> bool:
        graph = self.planning.model.graphs[entry.graph]
        if self._carry or graph.variables or any(map(is_on_host, graph.nodes)):
            return False
        return self._link is None or self._link.runs_many

    def _batch_seconds(self) -> float:
        """How long a batch should take, which is far less than any timeout."""
        if self._link is None:
            return _BATCH_SECONDS
        timeout = self._link.target.options.execute_timeout
        if self._timeout:
            timeout = min(timeout, self._timeout)
        return min(_BATCH_SECONDS, timeout / _BATCHES_PER_TIMEOUT)

    def _entry(self, signature: str | None) -> Signature:
        if signature is None:
            return self.planning.signature
        return find_signature(self.planning.model, signature)

    def _checked(self, entry: Signature, inputs: Inputs) -> Values:
        return arrays_by_tensor(inputs, entry, self.planning.inferences[entry.graph].tensors)

    def _run_one(
        self, entry: Signature, inputs: Inputs, control: RunControl = _PLAIN
    ) -> RunOutputs:
        if not self.takes_turns:
            return self._attempt(entry, inputs, control).result
        with self._turn(control.deadline):
            run = self._attempt(entry, inputs, control)
            self._variables = run.state_after
        return run.result

    @contextmanager
    def _turn(self, deadline: Deadline | None) -> Iterator[None]:
        if not self.takes_turns:
            yield
            return
        if self._link:
            self._link.check_usable()  # before any lock, which a fork may have copied while locked
        if deadline is None:
            with self._state_lock:  # unlike `acquire`, safe from Ctrl-C
                yield
            return
        if not self._state_lock.acquire(timeout=deadline.left()):
            raise missed_its_turn(deadline)
        try:
            yield
        finally:
            self._state_lock.release()

    def _attempt(self, entry: Signature, inputs: Inputs, control: RunControl) -> UncommittedRun:
        planning, runners = self._open()
        if self._link:
            self._link.check_usable()
        graph = planning.model.graphs[entry.graph]
        carry = self._carry if entry == planning.signature else None
        variables, limit = self._variables, self._max_loop_iterations
        arrays = carry.inputs(inputs, variables) if carry else self._checked(entry, inputs)
        on_iteration = None
        if self._looks_ahead:
            on_iteration = LookAhead(runners, variables, limit, graph, arrays).on_iteration
        run = Run(runners, variables, limit, self._timeout, on_iteration)
        progress = run.progress
        progress.deadline = control.deadline or progress.deadline
        if progress.deadline:
            fused.LOADER.note_timeout(progress.deadline.seconds)
        progress.cancellation, progress.watcher = control.cancellation, control.watcher
        if carry:
            progress.carry = self._kept_on_server
        with self._traced([progress]):
            values = run.execute(graph, arrays)
        state = run.variables | carry.kept(values) if carry else run.variables
        result = _outputs(carry.rest if carry else entry, values, run, self.takes_turns)
        return UncommittedRun(result, variables, state)

    def _run_batch(self, entry: Signature, batch: list[Values]) -> list[RunOutputs]:
        runners = self._open().runners
        if self._link:
            self._link.check_usable()
        if self._timeout:
            fused.LOADER.note_timeout(self._timeout)
        runs = [Run(runners, {}, 0, self._timeout) for _ in batch]
        with self._traced([run.progress for run in runs]):
            results = runners[entry.graph].run_batch(batch, runs)
        return [_outputs(entry, values, run) for values, run in zip(results, runs, strict=True)]

    def _traced(self, runs: Sequence[Progress]) -> AbstractContextManager[None]:
        if not telemetry.is_in_use() or runs[0].watcher:
            return nullcontext()
        return in_a_span(self._link.target.info.name if self._link else "cpu", runs)

    def _open(self) -> _PreparedModel:
        prepared = self._prepared
        if prepared is None:
            raise DelegateError("the Session is closed")
        return prepared


def _outputs(entry: Signature, values: Values, run: Run, keeps_state: bool = False) -> RunOutputs:
    """Copies, but for a large result from a server that nothing else refers to."""
    outputs: dict[str, Array] = {}
    for name, index in entry.outputs.items():
        x = values[index]
        if isinstance(x.base, JoinedBytes) and not (keeps_state or x.flags.writeable):
            x.flags.writeable = True  # so another output that is the same array gets a copy
            outputs[name] = x
        else:
            outputs[name] = x.copy()
    return RunOutputs(outputs, fell_back=bool(run.progress.fallen))
