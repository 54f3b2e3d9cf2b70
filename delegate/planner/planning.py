"""Plans a whole model for a signature and shapes, and refuses one that cannot run as asked."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from delegate.errors import ModelError, PlacementError, UnsupportedError
from delegate.graph.graph import Model
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.interface import (
    ShapesByName,
    TensorInfo,
    describe_tensors,
    find_signature,
    shapes_by_tensor,
)
from delegate.planner.placement import Schedule, place
from delegate.planner.plan import Plan
from delegate.planner.report import report
from delegate.planner.shaping import Shaping, at_stored_shapes, infer_all
from delegate.planner.target import Target
from delegate.text import counted, printable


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
        self.target = target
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
        tensors = self.inferences[signature.graph].tensors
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
        """A schedule for each graph. A device's failure is raised, whatever `on_error` says.

        The cache is not used: nothing is prepared here, so nothing would notice a stale answer.
        """
        schedules = {index: place(a, self.target) for index, a in self.first_inferences().items()}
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


def require_full(schedules: Iterable[Schedule]) -> None:
    lines = [
        f"  {schedule.inference.graph.node(node_id)}: "
        + "; ".join(printable(reason.message) for reason in reasons)
        for schedule in schedules
        for node_id, (placement, reasons) in schedule.placements.items()
        if placement == "cpu"
    ]
    if lines:
        heading = f"require_full is set, but the CPU would run {counted(len(lines), 'node')}:"
        raise PlacementError("\n".join([heading, *lines]))
