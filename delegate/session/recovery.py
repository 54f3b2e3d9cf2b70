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
`run_timeout` is a deadline for all the partitions of a run together.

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
from typing import NamedTuple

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
from delegate.planner.blame import in_source_terms
from delegate.planner.linker import LoweredPartition
from delegate.runtime import Program
from delegate.runtime.budget import expected_bytes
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
        self._link, self._built, self._graph, self._log = link, lowered, graph, log
        self._target = link.target
        self._held: list[Prepared] = []
        """The model on the device, if it is there."""
        weakref.finalize(self, link.abandon, self._held).atexit = False
        self._lock = threading.Lock()
        self._closed = False
        self._failures = 0
        self._rest: _Rest | None = None

    def prepare(self) -> None:
        """Raises DeviceError under either `on_error`. Without this, `execute` prepares."""
        try:
            self._prepared()
        except DeviceError as error:
            raise in_source_terms(error, self._built, self._graph) from None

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
            return self._in_process(inputs, capture)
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
                hold = progress.kept_outputs.get(self)
                execution = (
                    self._holding(prepared, inputs, progress, hold)
                    if hold
                    else self._link.execute(prepared, inputs, capture, progress.deadline)
                )
            except DeviceError as error:
                if isinstance(error, DeadlineError):
                    progress.time_out()
                event = self._recover(error, prepared, inputs, failures)
            else:
                self._failures = 0
                return execution
        return self._standing_in(inputs, capture, progress, event)

    def execute_many(
        self, runs: Sequence[Sequence[Array]], progress: Sequence[Progress]
    ) -> list[Sequence[Array]]:
        """Several runs a message. If one fails, that counts against its first run, and the others
        are then made one by one."""
        model, results = self._built.model, list[Sequence[Array]]()
        size = sum(x.nbytes for x in runs[0]) + expected_bytes(
            model.operands[i] for i in model.outputs
        )
        count = _MOST_MESSAGE_BYTES // (size + 1)
        is_healthy = self._held and not self._failures and not any(p.is_late for p in progress)
        while is_healthy and runs[0] and len(part := runs[len(results) :][:count]) > 1:
            prepared, own = self._prepared(), progress[len(results)]
            try:
                results += (e.outputs for e in prepared.execute_many(part, deadline=own.deadline))
            except DeviceError as error:
                if isinstance(error, FatalError) or error.code not in _OF_THE_BATCH:
                    if isinstance(error, DeadlineError):
                        own.time_out()
                    event = self._recover(error, prepared, part[0], self._failures)
                    results.append(self._standing_in(part[0], (), own, event).outputs)
                break
        rest = list(zip(runs, progress, strict=True))[len(results) :]
        return results + [self.execute(inputs, (), own).outputs for inputs, own in rest]

    def _holding(
        self, prepared: Prepared, inputs: Sequence[Array], progress: Progress, hold: Sequence[int]
    ) -> Execution:
        """Asks the server to hold those outputs, and logs the run so that they can be had again."""
        given: Sequence[object] = inputs
        held = [x for x in given if isinstance(x, ServerTensor)]
        logged = LoggedRun(inputs, lambda arrays: self._in_process(arrays, ()).outputs)
        fetches = logged.should_fetch(sum(math.prod(x.shape) * x.dtype.itemsize for x in held))
        execution = self._link.execute(
            prepared, inputs, (), progress.deadline, hold=() if fetches else hold
        )
        for position, y in enumerate(list[object](execution.outputs)):
            if isinstance(y, ServerTensor):
                y.made_by, y.position = logged, position
        return execution

    def _standing_in(
        self, inputs: Sequence[Array], capture: Sequence[int], progress: Progress, event: Fallback
    ) -> Execution:
        execution = self._in_process(inputs, capture)
        progress.fallen.add(self)
        self._log.add(event)
        return execution

    def close(self) -> None:
        self._closed = True
        self._link.release(self._held.copy())
        self._held.clear()

    def _prepared(self) -> Prepared:
        for prepared in self._held:
            return prepared
        # Threads that get here together each prepare, so that none waits out another's timeout.
        self._check_usable()
        fresh = self._link.prepare(self._built.model)
        with self._lock:
            if not self._held:
                self._held.append(fresh)
            prepared = self._held[0]
        if prepared is not fresh or self._closed:
            self._link.release([fresh])
        return prepared

    def _recover(
        self, error: DeviceError, prepared: Prepared | None, inputs: Sequence[Array], failures: int
    ) -> Fallback:
        """The event for a failure that the CPU may make good. Raises any other.

        `failures` is the count from before the call, so that calls which fail together add one.
        """
        blamed = in_source_terms(error, self._built, self._graph)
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
        event = describe(call, blamed, self._target, self._built.model.operands)
        if unprepared or isinstance(error, DeadlineError) or (is_new and error.code in LOST):
            self._failures = failures + 1
            if self._failures > _FREE_FAILURES:
                end = time.monotonic() + pause(self._failures)
                self._rest = _Rest(end, self._link.health.outages, event)
        return event

    def _forget(self, prepared: Prepared) -> None:
        """The device may have lost the model. If not, it is freed at the next prepare."""
        with self._lock:
            self._held[:] = [other for other in self._held if other is not prepared]
        self._link.abandon([prepared])

    def _check_usable(self) -> None:
        self._link.check_usable()
        if self._closed:
            raise DelegateError("the Session is closed") from None

    def _in_process(self, inputs: Sequence[Array], capture: Sequence[int]) -> Execution:
        outputs, captured = self._program.run(list(map(np.asarray, inputs)), set(capture))
        return Execution(outputs, captured=captured)

    @cached_property
    def _differs(self) -> bool:
        return bool(differences(self._target, self._built.model.operands))

    @cached_property
    def _program(self) -> Program:
        return Program(self._built.model)
