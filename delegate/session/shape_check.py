"""Checks that a graph can take a run's input shapes."""

from contextlib import suppress
from functools import cached_property

from delegate.errors import OpError
from delegate.planner.placement import Schedule
from delegate.planner.shaping import at_shapes
from delegate.runtime.budget import DEFAULT_BUDGET
from delegate.runtime.sizing import Shapes, Sizer
from delegate.session.pipeline import is_on_host


class ShapeCheck:
    """Shape inference reads each node again, which takes a decoder longer than a token does. So
    after the first shapes, it is used only where the planned operations' shape rules object."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._is_first = schedule, True

    def check(self, shapes: Shapes) -> None:
        """Raises InputError."""
        graph = self._schedule.inference.graph
        by_input = dict(zip(graph.inputs, shapes, strict=True))
        is_first, self._is_first = self._is_first, False
        if not is_first and self._operations:
            sizer, inputs = self._operations
            with suppress(OpError):
                operands = sizer.at(tuple(by_input[index] for index in inputs))
                # A size of 0 can mean something else to a source's node, as to ONNX's Reshape.
                if not any(0 in x.type.shape for x in operands if x.data is None):
                    return
        at_shapes(graph, by_input, fold=False)

    @cached_property
    def _operations(self) -> tuple[Sizer, list[int]] | None:
        """Those of the whole graph, and the tensors that they take. None if some are the host's."""
        nodes = [node for segment in self._schedule.segments for node in segment.nodes]
        if not nodes or any(map(is_on_host, nodes)):
            return None
        whole = self._schedule.assembler.for_cpu(nodes)
        if not set(whole.inputs) <= set(self._schedule.inference.graph.inputs):
            return None
        return Sizer(whole.model, DEFAULT_BUDGET, allows_unknown=True), list(whole.inputs)
