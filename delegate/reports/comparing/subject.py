"""One way of running a model, and the tally of each of its nodes against a reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from delegate.data.bridge import Bridge
from delegate.data.fidelity import FidelityMeter, ReferenceModel
from delegate.data.parts import Part
from delegate.device.client.failures import FatalError
from delegate.device.protocol import DeviceTolerance
from delegate.errors import DeviceError, InputError, ResultCode
from delegate.graph.graph import Node
from delegate.graph.host.base import callees_of, has_effects
from delegate.ir.numerics import REFERENCE, Numerics
from delegate.ir.tensors import Array
from delegate.planner.placement import Schedule, place
from delegate.planner.planning import Planning
from delegate.planner.shaping import at_shapes
from delegate.planner.target import Target
from delegate.reports.comparing.reference import Reference
from delegate.reports.comparing.tally import Tally
from delegate.reports.comparing.tolerances import Circumstances, with_stated
from delegate.reports.comparing.tracing import Capture, Launch, Trace, in_process
from delegate.rules.lowerings.hybrid import hybrid_lowerings
from delegate.runtime.half import to_half
from delegate.session.pipeline import RunContext, Values, is_on_host
from delegate.session.run import Run
from delegate.session.runners import SHAPES_PREPARED
from delegate.session.session import MAX_LOOP_ITERATIONS

_REFUSALS = (
    ResultCode.BAD_DATA,
    ResultCode.OUT_OF_MEMORY,
    ResultCode.RESOURCE_EXHAUSTED_PERSISTENT,
)


@dataclass
class RunRecord:
    """One node's tallies."""

    case: Circumstances
    so_far: Tally = field(default_factory=Tally)
    """Against the reference's own run, so with the errors of all earlier nodes."""
    in_run: Tally = field(default_factory=Tally)
    """Against the reference on the inputs that the node had in this run."""
    fed: Tally = field(default_factory=Tally)
    """When it is fed the reference's inputs."""
    planned: Tally = field(default_factory=Tally)
    """The error that its lowering and the device's declared rounding account for."""

    @property
    def is_inexact(self) -> bool:
        """Whether its lowering, computed as planned, changes its results."""
        return bool(self.case.note and (self.planned.steps or self.planned.float_relative))


class _PreparedSegment:
    """A graph at one set of shapes."""

    def __init__(
        self, schedule: Schedule, launcher: Callable[[ExitStack], Launch], numerics: Numerics
    ) -> None:
        self.stack = ExitStack()
        self.trace = Trace.as_planned(schedule, launcher(self.stack))
        self._numerics = numerics

    @cached_property
    def severed(self) -> list[Capture]:
        return [tap.severed() for tap in self.trace.taps]

    @cached_property
    def as_declared(self) -> list[Capture]:
        """The severed partitions, computed here by the rounding rule that the device declares."""
        launch = in_process(Numerics(self._numerics.rounding))
        partitions = set(map(id, self.trace.schedule.partitions))
        return [tap.severed(launch) for tap in self.trace.taps if id(tap.lowered) in partitions]


@dataclass(frozen=True)
class _Runner:
    run: Callable[[Values, RunContext], Values]


class Subject:
    """`launcher` prepares partitions, which compute by `numerics`, until a stack is closed.

    Only with `feeds` are the nodes run a second time, on the reference's inputs. `stated` is the
    tolerance of the device that runs the partitions, if one does.
    """

    def __init__(
        self,
        planning: Planning,
        target: Target | None,
        schedules: Mapping[int, Schedule],
        reference: Reference,
        model: ReferenceModel,
        launcher: Callable[[ExitStack], Launch],
        numerics: Numerics,
        *,
        feeds: bool,
        stated: DeviceTolerance | None = None,
    ) -> None:
        self._planning = planning
        self._target = target
        self._reference = reference
        self._launcher = launcher
        self._numerics = numerics
        self._feeds = feeds
        self._stated = stated
        self._prepared: dict[int, dict[Hashable, _PreparedSegment]] = defaultdict(dict)
        self._variables: dict[Hashable, Any] = {}
        self._calls: Counter[int] = Counter()
        self.schedules = dict(schedules)
        """Those of the latest run."""
        self.records: dict[int, RunRecord] = {}
        self.outputs = {name: Tally() for name in planning.signature.outputs}
        self._model = model
        self._bridge = Bridge(model.interface, model.interface)
        self.meter = FidelityMeter(model)
        self._parts: Mapping[int, Sequence[Part]] = {}
        """Of the entry graph's tensors, in the current run."""
        self.has_unpaired_calls = False
        self.unfed: str | None = None
        """Why some nodes could not be fed the reference's inputs."""

    def run(self, name: str, inputs: Values, wanted: Mapping[int, Sequence[Values]]) -> None:
        """`wanted` is the reference's run on the same inputs."""
        self._calls.clear()
        signature = self._planning.signature
        facts = self._model.facts(name, {key: inputs[i] for key, i in signature.inputs.items()})
        self._parts = self._model.parts.at(facts.shapes)
        runners = {i: _Runner(partial(self._call, i, wanted[i])) for i in self.schedules}
        run = Run(runners, self._variables, MAX_LOOP_ITERATIONS)
        values = run.execute(self._planning.model.graphs[signature.graph], inputs)
        self._variables = run.variables
        theirs = wanted[signature.graph][-1]
        tensors = self._planning.inferences[signature.graph].tensors
        for key, index in signature.outputs.items():
            self.outputs[key].add(values[index], theirs[index], tensors[index].type.quantization)
        self.meter.add(facts, self._real_outputs(values), self._real_outputs(theirs))

    def _real_outputs(self, values: Values) -> list[Array]:
        outputs = self._planning.signature.outputs
        return self._bridge.outputs({name: values[index] for name, index in outputs.items()})

    def close(self) -> None:
        for by_shape in self._prepared.values():
            while by_shape:
                by_shape.popitem()[1].stack.close()

    def _call(
        self, graph: int, calls: Sequence[Values], inputs: Values, context: RunContext
    ) -> Values:
        prepared = self._prepare(graph, inputs)
        values = prepared.trace.run(inputs, context)
        number = self._calls[graph]
        self._calls[graph] += 1
        self.has_unpaired_calls |= number >= len(calls)
        self._measure(prepared, values, calls[number] if number < len(calls) else None)
        return values

    def _prepare(self, index: int, inputs: Values) -> _PreparedSegment:
        by_shape = self._prepared[index]
        schedule = self.schedules[index]
        graph = schedule.inference.graph
        shapes = {i: inputs[i].shape for i in graph.inputs} if self._planning.per_shape else {}
        key = tuple(shapes.values())
        prepared = by_shape.pop(key, None)
        if prepared is None:
            if any(schedule.inference.tensors[i].shape != shape for i, shape in shapes.items()):
                schedule = place(at_shapes(graph, shapes), self._target)
                self._planning.check_placement([schedule])
            prepared = _PreparedSegment(schedule, self._launcher, self._numerics)
        by_shape[key] = prepared
        self.schedules[index] = prepared.trace.schedule
        if len(by_shape) > SHAPES_PREPARED:
            by_shape.pop(next(iter(by_shape))).stack.close()
        return prepared

    def _measure(self, prepared: _PreparedSegment, values: Values, theirs: Values | None) -> None:
        """Tallies one call of a graph. `theirs` is the reference's matching call, if it has one."""
        schedule = prepared.trace.schedule
        nodes = [*schedule.assembler.nodes, *schedule.assembler.deferred]
        for node in nodes:
            if node.id not in self.records:
                self.records[node.id] = RunRecord(self._circumstances(schedule, node))
        judged = [node for node in nodes if self._is_judged(node)]

        replayed = self._replay(schedule.inference.graph.index, nodes, values, theirs)
        self._tally("in_run", schedule, judged, values, replayed)
        self._tally_planned(prepared, judged, given=values, got=values, wanted=replayed)
        if theirs is None:
            return
        self._tally("so_far", schedule, nodes, values, replayed | theirs)
        if not self._feeds:
            return

        # A node whose inputs were the reference's anyway is not run again: the real run counts.
        diverged = {node for node in judged if _differ(node.operation.reads, values, theirs)}
        undisturbed = [node for node in judged if node not in diverged]
        self._tally("fed", schedule, undisturbed, values, replayed)
        to_feed = [
            node for node in judged if node in diverged and self._can_feed(node, values, theirs)
        ]
        if to_feed:
            given = {index: theirs.get(index, array) for index, array in values.items()}
            self._feed(prepared, to_feed, given)

    def _replay(
        self, graph: int, nodes: Sequence[Node], values: Values, theirs: Values | None
    ) -> Values:
        """What the reference gives for each node, on the inputs that the node had in this run."""
        if theirs and values.keys() <= theirs.keys() and not _differ(values, values, theirs):
            return theirs
        spoiled = _spoiled(nodes, values, theirs) if theirs and self._reference.runtime else ()
        return self._reference.replay(graph, values, by_cpu=spoiled)

    def _feed(self, prepared: _PreparedSegment, nodes: Sequence[Node], given: Values) -> None:
        """Runs the nodes again, on the reference's inputs."""
        schedule = prepared.trace.schedule
        ids = {node.id for node in nodes}
        taps = [tap for tap in prepared.severed if not ids.isdisjoint(tap.lowered.nodes)]
        try:
            got = dict(_written(taps, given))
            wanted = self._reference.replay(schedule.inference.graph.index, given)
        except (DeviceError, InputError) as error:
            is_failure = isinstance(error, DeviceError) and error.code not in _REFUSALS
            if is_failure or isinstance(error, FatalError):
                raise
            self.unfed = str(error)
            return
        self._tally("fed", schedule, nodes, got, wanted)
        self._tally_planned(prepared, nodes, given=given, got=got, wanted=wanted)

    def _tally(
        self,
        which: Literal["so_far", "in_run", "fed", "planned"],
        schedule: Schedule,
        nodes: Sequence[Node],
        got: Values,
        wanted: Values,
    ) -> None:
        """Adds the errors in the nodes' outputs to one tally of each node's record."""
        tensors = schedule.inference.tensors
        is_entry = schedule.inference.graph.index == self._planning.signature.graph
        parts = self._parts if is_entry else {}
        for node in nodes:
            tally: Tally = getattr(self.records[node.id], which)
            for i in node.operation.outputs:
                if i in got and i in wanted:
                    tally.add(got[i], wanted[i], tensors[i].type.quantization)
                    if i in parts:
                        tally.add_parts(i, tensors[i], got[i], wanted[i], parts[i])

    def _tally_planned(
        self,
        prepared: _PreparedSegment,
        nodes: Sequence[Node],
        *,
        given: Values,
        got: Values,
        wanted: Values,
    ) -> None:
        """For the nodes that differ where the plan foresees it, tallies what the plan explains."""
        foreseen = [
            node
            for node in nodes
            if self.records[node.id].case.planned and _differ(node.operation.outputs, got, wanted)
        ]
        if foreseen:
            with suppress(InputError):
                planned = dict(_written(prepared.as_declared, given))
                self._tally("planned", prepared.trace.schedule, foreseen, planned, wanted)

    def _can_feed(self, node: Node, values: Values, theirs: Values) -> bool:
        """False if the reference's inputs would overflow on entering a node that is in float16.

        The node that wrote them answers for that. This one is judged by the real run alone.
        """
        if not self.records[node.id].case.numerics.half:
            return True
        fed = (theirs[i] for i in node.operation.reads if _differ([i], values, theirs))
        return not any(map(_overflows_float16, fed))

    def _is_judged(self, node: Node) -> bool:
        """Another runtime does not show the nodes that control flow runs, only their sum."""
        if not is_on_host(node):
            return True
        is_control = bool(callees_of(node)) and not has_effects(node)
        return is_control and self._reference.runtime is not None and self._is_exact

    @cached_property
    def _is_exact(self) -> bool:
        schedules = self.schedules.values()
        return self._numerics == REFERENCE and not any(
            schedule.assembler.groups or any(f.notes for f in schedule.fragments.values())
            for schedule in schedules
        )

    def _circumstances(self, schedule: Schedule, node: Node) -> Circumstances:
        tensors = schedule.inference.tensors
        fragment = schedule.fragments.get(node.id)
        operands = (*node.operation.reads, *node.operation.outputs)
        case = Circumstances(
            numerics=self._numerics if fragment else REFERENCE,
            note="; ".join(fragment.notes) if fragment and fragment.notes else None,
            is_hybrid=bool(fragment and set(fragment.lowerings) & set(hybrid_lowerings())),
            is_fused=node.id in schedule.assembler.groups,
            reads_floats=any(tensors[i].dtype.kind == "f" for i in node.operation.reads),
            has_float16=any(
                tensors[i].dtype == np.float16 and tensors[i].data is None for i in operands
            ),
            is_outside=self._reference.runtime is not None,
        )
        if fragment is None or self._stated is None:
            return case
        outputs = [tensors[index] for index in node.operation.outputs]
        return with_stated(case, self._stated, fragment, outputs)


def _written(taps: Sequence[Capture], given: Values) -> Iterator[tuple[int, Array]]:
    for tap in taps:
        yield from tap(given).items()


def _spoiled(nodes: Iterable[Node], ours: Values, theirs: Values) -> set[int]:
    """The outputs of nodes that read a NaN or an infinity that the reference's run lacks.

    Runtimes disagree on what those give, which is no fault of the node that is handed one.
    """
    sources = {
        i
        for i in ours.keys() & theirs.keys()
        if ours[i].dtype.kind == "f"
        and np.count_nonzero(~np.isfinite(ours[i])) > np.count_nonzero(~np.isfinite(theirs[i]))
    }
    readers = (node for node in nodes if not sources.isdisjoint(node.operation.reads))
    return {i for node in readers for i in node.operation.outputs}


def _overflows_float16(array: Array) -> bool:
    if array.dtype != np.float32:
        return False
    with np.errstate(over="ignore"):
        return bool((np.isinf(to_half(array)) & np.isfinite(array)).any())


def _differ(tensors: Iterable[int], ours: Values, theirs: Values) -> bool:
    return any(
        i in ours and i in theirs and not np.array_equal(ours[i], theirs[i]) for i in tensors
    )
