"""What a device is compared with: the CPU path node by node, or another runtime."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.graph.shape_inference import ShapeInference
from delegate.planner.assembly import Assembler
from delegate.planner.placement import place
from delegate.planner.planning import Planning
from delegate.reports.comparing.differences import Against
from delegate.reports.comparing.runtimes import Runtime
from delegate.reports.comparing.tracing import Capture, Trace, in_process
from delegate.session.parsed import ParsedModel
from delegate.session.pipeline import RunContext, Values, is_on_host
from delegate.session.run import Run
from delegate.session.session import MAX_LOOP_ITERATIONS

CALLS_KEPT = 100
"""Of each graph in one run, so that memory does not grow with a loop's length."""


@dataclass
class _Recorder:
    trace: Trace
    calls: list[Values]

    def run(self, inputs: Values, context: RunContext) -> Values:
        values = self.trace.run(inputs, context)
        if len(self.calls) < CALLS_KEPT:
            self.calls.append(values)
        return values


class Reference:
    """Another runtime shows only the graph that a run enters. The CPU path gives the rest."""

    def __init__(self, planning: Planning, against: Against, source: ParsedModel) -> None:
        self._traces = {index: _node_by_node(a) for index, a in planning.inferences.items()}
        self._entry = planning.model.graphs[planning.signature.graph]
        self._variables: dict[Hashable, Any] = {}
        self.runtime = None
        if against != "cpu":
            assembler = self._traces[self._entry.index].schedule.assembler
            written = {index for node in assembler.nodes for index in node.operation.outputs}
            self.runtime = Runtime(against, source, assembler.inference, written)

    def run(self, inputs: Values) -> dict[int, list[Values]]:
        """By graph, the tensors of each of its first calls."""
        calls: dict[int, list[Values]] = defaultdict(list)
        recorders = {index: _Recorder(trace, calls[index]) for index, trace in self._traces.items()}
        run = Run(recorders, self._variables, MAX_LOOP_ITERATIONS)
        values = run.execute(self._entry, inputs)
        self._variables = run.variables
        if self.runtime:
            calls[self._entry.index] = [_overlaid(values, self.runtime.run(values, cut=False))]
        return calls

    def replay(self, graph: int, given: Values, *, by_cpu: Collection[int] = ()) -> Values:
        """What each node writes when it reads these values. Those that are lacking are computed.

        The tensors in `by_cpu` are the CPU path's, even if there is another runtime.
        """
        trace = self._traces[graph]
        values = dict(given)
        inference = trace.schedule.inference
        own = {i: inference.constant(i).value for i in inference.deferred if i in given}
        for tap in trace.taps:
            if all(index in values for index in tap.lowered.inputs):
                own.update(written := tap(values))
                values.update((i, array) for i, array in written.items() if i not in given)
        if self.runtime and graph == self._entry.index:
            theirs = self.runtime.run(given, cut=True)
            return _overlaid(own, {i: array for i, array in theirs.items() if i not in by_cpu})
        return own


def _overlaid(ours: Values, theirs: Values) -> Values:
    """LiteRT clamps even an op with no activation, and so gives the largest float for infinity."""
    values = ours | theirs
    for index in ours.keys() & theirs.keys():
        own = ours[index]
        other = theirs[index]
        if own.dtype.kind == "f" and own.shape == other.shape and np.isinf(own).any():
            limits = np.finfo(own.dtype)
            values[index] = np.where(own.clip(limits.min, limits.max) == other, own, other)
    return values


def _node_by_node(inference: ShapeInference) -> Trace:
    """Nothing is fused, and no layout is carried from one node to the next."""
    assembler = Assembler(inference, groups=())
    steps = [
        node if is_on_host(node) else Capture(assembler.for_cpu([node]), inference, in_process())
        for node in assembler.nodes
    ]
    return Trace(replace(place(inference, None), assembler=assembler), steps)
