"""One partition on a device, which finishes in this process whatever the device fails to run.

## What falls back

- If `execute` fails, the CPU runs the partition's accelerator model, with the same lowerings. The
  plan does not change, and the next run tries the device.
- If a prepare or a query fails, the CPU takes the nodes that it names, with the reason
  `device_failed`. If it names none, the CPU takes the partition of a prepare, or the graph of a
  query. That lasts for the session, or after a transient code until a later run plans again.
- If the device is lost in a prepare or a query, the CPU takes the graph until the first run after
  the device is back.
- A failed `release` changes nothing, and leaves no event.

Until a passing failure is over, each run leaves an event for each partition or graph that it
affects. A loop leaves one, and stays on the CPU for the rest of that run. A graph that still fails
after 32 rounds of moving nodes goes to the CPU whole.

## Retries and deadlines

A call that fails with `RESOURCE_EXHAUSTED_TRANSIENT` or `MISSED_DEADLINE_TRANSIENT` is made up to 3
more times, after 10, 50 and 200 ms. A retry that succeeds leaves no event.

`prepare_timeout` and `execute_timeout` each cover a whole call: connecting, uploads, retries, and
preparing again on a new stream. When one passes, the code is `MISSED_DEADLINE_TRANSIENT` and the
server is told to stop. Preparing again goes on in the background for up to `prepare_timeout`, so a
model that is slow to prepare still returns. A `Device` in this process is never interrupted.

After a timeout, the rest of that run does not call the device, so a hang costs a run one timeout.
`run_timeout` is a deadline for all the partitions of a run together, and for preparing a new shape,
which then goes on in the background.

From the third timeout, loss or failed prepare in a row, a partition tries the device only after a
pause that doubles up to 4 seconds. After a timeout while planning, the graph is planned again when
the server returns from an outage, or else after 10 times `prepare_timeout`.

## A lost server

`DEAD_OBJECT`, `UNAVAILABLE_DEVICE` or a timeout starts a thread that probes the device at once, and
then at intervals that double from 50 ms to 4 seconds. Runs wait up to a second for the first probe.
After that they go straight to the CPU until one succeeds. With `"raise"`, each call has a probe
made and waits for it, unless the last one hung. `npu.wait_for_device(timeout=60)` sleeps until the
device answers, and the next run then tries it.

- The server ended an idle stream, or was restarted between two runs: models are prepared on a new
  stream, with no event.
- The connection breaks during a call: the call is sent again if a server answers, as another
  replica may.
- The peer vanishes without a word: the call's timeout notices, or keepalive within 330 seconds. A
  stock gRPC server would cut off a client that pinged more often.
- An embedded server dies, or misses 3 probes in a row: it is started again on the same address.
- The server comes back with a device whose info differs: it counts as lost, with
  `UNAVAILABLE_DEVICE` and a message that names the change. A new `Delegate` can use it.
"""

import math
import threading
import time
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from delegate.device.client.checked import Prepared
from delegate.device.client.failures import (
    LOST,
    DeadlineError,
    FatalError,
    ReplayError,
    StillLostError,
)
from delegate.device.client.health import pause
from delegate.device.client.server_tensors import LoggedRun, ServerTensor
from delegate.device.protocol import Execution
from delegate.errors import DelegateError, DeviceError, ResultCode
from delegate.graph.graph import Graph
from delegate.ir.tensors import Array
from delegate.planner.linker import LoweredPartition
from delegate.planner.reasons import in_source_terms
from delegate.runtime import Program
from delegate.runtime.budget import Abandoned, expected_bytes
from delegate.session.fallbacks import Call, Fallback, FallbackLog, describe, differences
from delegate.session.link import Link
from delegate.session.progress import CannotTellError, Progress

_FREE_FAILURES = 2
"""After more costly failures in a row than this, the device is tried only now and then."""
_MOST_MESSAGE_BYTES = 2**21
_OF_THE_BATCH = (ResultCode.BAD_DATA, ResultCode.RESOURCE_EXHAUSTED_PERSISTENT)
"""These are one sample's fault, or the message's size, and single runs tell which."""


class _Rest(NamedTuple):
    """The device is left alone until then, or until it comes back from an outage."""

    end: float
    outages: int
    event: Fallback


class Partition:
    """Safe to share between threads. DeviceErrors come in terms of the graph's nodes.

    The device keeps no state and the inputs are never written, so a run can always be made again.
    """

    def __init__(
        self, link: Link, lowered: LoweredPartition, graph: Graph, log: FallbackLog
    ) -> None:
        self._link = link
        self._lowered = lowered
        self._graph = graph
        self._log = log
        self._target = link.target
        self._on_device: list[Prepared] = []
        """The prepared model, if there is one. It is a list so that the finalizer can share it."""
        weakref.finalize(self, link.abandon, self._on_device).atexit = False
        self._lock = threading.Lock()
        self._closed = False
        self._failures = 0
        self._rest: _Rest | None = None

    def prepare(self) -> None:
        """Raises DeviceError under either `on_error`. Without this, `execute` prepares."""
        try:
            self._prepared()
        except DeviceError as error:
            raise in_source_terms(error, self._lowered, self._graph) from None

    def execute(
        self,
        inputs: Sequence[Array],
        capture: Sequence[int] = (),
        progress: Progress | None = None,
    ) -> Execution:
        """Raises OpError for values that the CPU refuses too: those are no fault of the device.

        Calls that share a `progress` are one run, such as a loop's iterations. After a failure
        the rest of them stay in this process, under the one event.
        """
        progress = progress or Progress()
        if progress.is_look_ahead and self._differs:
            raise CannotTellError
        if progress.is_look_ahead or self in progress.fallen:
            return self._stand_in(inputs, capture, progress)
        rest = self._rest
        if rest and time.monotonic() < rest.end and rest.outages == self._link.health.outages:
            self._check_usable()
            event = rest.event
        else:
            prepared, failures = None, self._failures
            try:
                if progress.is_late:
                    message = "the run has timed out, so the device was not called"
                    raise StillLostError(ResultCode.MISSED_DEADLINE_TRANSIENT, message)
                prepared = self._prepared()
                if kept := progress.kept_outputs.get(self):
                    execution = self._execute_keeping(prepared, inputs, progress, kept)
                else:
                    execution = self._on_the_device(prepared, inputs, capture, progress)
            except DeviceError as error:
                progress.check_wanted()
                if isinstance(error, DeadlineError):
                    progress.time_out()
                event = self._recover(error, prepared, inputs, failures)
            else:
                self._failures = 0
                return execution
        return self._fall_back(inputs, capture, progress, event)

    def execute_many(
        self, runs: Sequence[Sequence[Array]], progress: Sequence[Progress]
    ) -> list[Sequence[Array]]:
        """Several runs a message. If one fails, that counts against its first run, and the others
        are then made one by one."""
        results: list[Sequence[Array]] = []
        is_late = any(each.is_late for each in progress)
        is_healthy = self._on_device and not self._failures and not is_late
        if is_healthy and runs[0]:
            results = self._execute_in_messages(runs, progress)
        for number in range(len(results), len(runs)):
            results.append(self.execute(runs[number], (), progress[number]).outputs)
        return results

    def _execute_in_messages(
        self, runs: Sequence[Sequence[Array]], progress: Sequence[Progress]
    ) -> list[Sequence[Array]]:
        """The outputs of the first runs. It stops at a failure, or where one run is left."""
        model = self._lowered.model
        input_bytes = sum(x.nbytes for x in runs[0])
        output_bytes = expected_bytes(model.operands[index] for index in model.outputs)
        runs_per_message = _MOST_MESSAGE_BYTES // (input_bytes + output_bytes + 1)
        results: list[Sequence[Array]] = []
        while True:
            done = len(results)
            batch = runs[done : done + runs_per_message]
            if len(batch) < 2:
                return results
            prepared, first = self._prepared(), progress[done]
            try:
                executions = prepared.execute_many(batch, deadline=first.deadline)
                results += (execution.outputs for execution in executions)
            except DeviceError as error:
                if isinstance(error, FatalError) or error.code not in _OF_THE_BATCH:
                    if isinstance(error, DeadlineError):
                        first.time_out()
                    event = self._recover(error, prepared, batch[0], self._failures)
                    results.append(self._fall_back(batch[0], (), first, event).outputs)
                return results

    def _on_the_device(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        capture: Sequence[int],
        progress: Progress,
        **options: Any,
    ) -> Execution:
        if progress.cancellation:
            options["abandoned"] = progress.cancellation
        start = time.perf_counter()
        execution = self._link.execute(prepared, inputs, capture, progress.deadline, **options)
        if progress.watcher:
            progress.watcher.on_device(execution.seconds or time.perf_counter() - start)
        return execution

    def _execute_keeping(
        self, prepared: Prepared, inputs: Sequence[Array], progress: Progress, kept: Sequence[int]
    ) -> Execution:
        """Asks the server to keep those outputs, and logs the run so that they can be rebuilt."""
        given: Sequence[object] = inputs
        on_server = [x for x in given if isinstance(x, ServerTensor)]
        state_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in on_server)
        logged = LoggedRun(inputs, lambda arrays: self._in_process(arrays, ()).outputs)
        if logged.should_fetch(state_bytes):
            kept = ()
        execution = self._on_the_device(prepared, inputs, (), progress, hold=kept)
        outputs: Sequence[object] = execution.outputs
        for position, output in enumerate(outputs):
            if isinstance(output, ServerTensor):
                output.made_by, output.position = logged, position
        return execution

    def _fall_back(
        self, inputs: Sequence[Array], capture: Sequence[int], progress: Progress, event: Fallback
    ) -> Execution:
        execution = self._stand_in(inputs, capture, progress)
        progress.fallen.add(self)
        self._log.add(event)
        return execution

    def close(self) -> None:
        self._closed = True
        self._link.release(self._on_device.copy())
        self._on_device.clear()

    def _prepared(self) -> Prepared:
        if existing := self._on_device[:1]:  # one read, since another thread may clear the list
            return existing[0]
        # Threads that get here together each prepare, so that none waits out another's timeout.
        self._check_usable()
        fresh = self._link.prepare(self._lowered.model)
        with self._lock:
            if not self._on_device:
                self._on_device.append(fresh)
            prepared = self._on_device[0]
        if prepared is not fresh or self._closed:
            self._link.release([fresh])
        return prepared

    def _recover(
        self, error: DeviceError, prepared: Prepared | None, inputs: Sequence[Array], failures: int
    ) -> Fallback:
        """The event for a failure that the CPU may make good. Raises any other.

        `failures` is the count from before the call, so that calls which fail together add one.
        """
        blamed = in_source_terms(error, self._lowered, self._graph)
        if isinstance(error, FatalError):
            raise blamed from None
        is_new = not isinstance(error, StillLostError)
        may_be_gone = is_new and error.code in (*LOST, ResultCode.BAD_STATE)
        if prepared and may_be_gone and self._link.address is None:  # RemoteDevice replays its own
            self._forget(prepared)
        if not self._target.options.may_fall_back:
            if error.code == ResultCode.BAD_DATA:
                self._in_process(inputs, ())
            raise blamed from None
        self._check_usable()
        unprepared = is_new and (prepared is None or isinstance(error, ReplayError))
        call: Call = "prepare" if unprepared else "execute"
        event = describe(call, blamed, self._target, self._lowered.model.operands)
        if unprepared or isinstance(error, DeadlineError) or (is_new and error.code in LOST):
            self._failures = failures + 1
            if self._failures > _FREE_FAILURES:
                end = time.monotonic() + pause(self._failures)
                self._rest = _Rest(end, self._link.health.outages, event)
        return event

    def _forget(self, prepared: Prepared) -> None:
        """The device may have lost the model. If not, it is freed at the next prepare."""
        with self._lock:
            self._on_device[:] = [other for other in self._on_device if other is not prepared]
        self._link.abandon([prepared])

    def _check_usable(self) -> None:
        self._link.check_usable()
        if self._closed:
            raise DelegateError("the Session is closed") from None

    def _stand_in(
        self, inputs: Sequence[Array], capture: Sequence[int], progress: Progress
    ) -> Execution:
        if progress.watcher:
            progress.watcher.on_device(None)
        return self._in_process(inputs, capture, progress.cancellation)

    def _in_process(
        self, inputs: Sequence[Array], capture: Sequence[int], abandoned: Abandoned = None
    ) -> Execution:
        arrays = list(map(np.asarray, inputs))
        outputs, captured = self._program.run(arrays, set(capture), abandoned)
        return Execution(outputs, captured=captured)

    @cached_property
    def _differs(self) -> bool:
        return bool(differences(self._target, self._lowered.model.operands))

    @cached_property
    def _program(self) -> Program:
        return Program(self._lowered.model)
