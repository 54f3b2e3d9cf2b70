"""Plans a whole model for a signature and shapes, and refuses one that cannot run as asked."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from delegate.errors import ModelError, UnsupportedError
from delegate.graph.graph import Model
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.interface import (
    ShapesByName,
    TensorInfo,
    describe_tensors,
    find_signature,
    shapes_by_tensor,
    with_scales_at_the_edges,
)
from delegate.planner.placement import Schedule, place, require_full
from delegate.planner.plan import Plan
from delegate.planner.rehearsal import Rehearsal
from delegate.planner.replanning import Replanning
from delegate.planner.report import report
from delegate.planner.shaping import Shaping, at_stored_shapes, infer_all
from delegate.planner.target import Target
from delegate.text import counted


class Planning:
    """A model whose graphs are analysed on symbolic dims, and the device it is meant for."""

    def __init__(
        self,
        model: Model,
        target: Target | None,
        signature: str | None = None,
        input_shapes: ShapesByName | None = None,
        max_shapes: ShapesByName | None = None,
    ) -> None:
        self.model = model
        self.target = target.remembering() if target else None
        self.signature = find_signature(model, signature)
        self.per_shape = target is not None and not target.info.dynamic_shapes
        shaping = Shaping(
            shapes_by_tensor("input_shapes", input_shapes, model, self.signature),
            shapes_by_tensor("max_shapes", max_shapes, model, self.signature),
        )
        self.inferences = infer_all(model, self.signature.graph, shaping)
        """By graph, for those that can run."""
        if target:
            target.options.check_against(model, self.inferences.values())

    def interface(self) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
        """The signature's inputs and outputs."""
        signature = self.signature
        tensors = with_scales_at_the_edges(self.inferences[signature.graph])
        inputs = describe_tensors(signature.inputs, tensors)
        return (
            tuple(replace(info, pixel_scaling=self.model.pixel_scaling) for info in inputs),
            describe_tensors(signature.outputs, tensors),
        )

    def check_runnable(self) -> None:
        """A model can be planned without all its weights and kernels, but not run."""
        if self.model.lacking:
            raise ModelError(f"{self.model.name}: {self.model.lacking}")
        require_kernels(self.model.name, self.inferences.values())

    def first_inferences(self) -> dict[int, ShapeInference]:
        """What each graph is placed for: its stored shapes, if the device needs static ones."""
        return {i: at_stored_shapes(a) if self.per_shape else a for i, a in self.inferences.items()}

    def schedules(self) -> dict[int, Schedule]:
        """A schedule for each graph, from queries alone, so a search can afford many.

        Nodes that a failed query blames are on the CPU, unless `on_error` is "raise". Any other
        failure is raised.
        """
        if self.target is None:
            return {index: place(each, None) for index, each in self.first_inferences().items()}
        return self._placed(self._replannings(self.target))

    def rehearsed_schedules(self) -> dict[int, Schedule]:
        """The schedules that a session would end up with: also around what fails to prepare.

        Each partition is prepared and released, unless the device has promised to prepare it.
        """
        target = self.target
        if target is None or self.model.lacking:
            return self.schedules()
        replannings = self._replannings(target)
        schedules = self._placed(replannings)
        if target.has_promised_to_prepare:
            return schedules
        with ExitStack() as stack:
            for index, replanning in replannings.items():
                rehearsal = Rehearsal(replanning.inference.graph, target)
                stack.callback(rehearsal.close)
                schedules[index] = replanning.prepare(schedules[index], rehearsal)
        return schedules

    def _replannings(self, target: Target) -> dict[int, Replanning]:
        return {index: Replanning(each, target) for index, each in self.first_inferences().items()}

    def _placed(self, replannings: Mapping[int, Replanning]) -> dict[int, Schedule]:
        schedules = {index: replanning.place() for index, replanning in replannings.items()}
        self.check_placement(schedules.values())
        return schedules

    def check_placement(self, schedules: Iterable[Schedule]) -> None:
        if self.target and self.target.options.require_full:
            require_full(schedules)

    def report(self, schedules: Mapping[int, Schedule]) -> Plan:
        return report(self.target, self.model, schedules, self.inferences)


def require_kernels(model_name: str, inferences: Iterable[ShapeInference]) -> None:
    """Raises one UnsupportedError that lists every node without a kernel."""
    lines = [
        f"  {inference.graph.node(node_id)}: {problem}"
        for inference in inferences
        for node_id, problem in inference.unsupported.items()
    ]
    if lines:
        raise UnsupportedError(
            "\n".join([f"{model_name} has {counted(len(lines), 'unsupported node')}:", *lines])
        )
