"""The file that a quantized graph becomes for a device. Every verdict is about one of these."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from delegate.data.feeds import Feed
from delegate.fitting.corrections import Corrections
from delegate.fitting.summary import PlacedModel
from delegate.formats import load_model
from delegate.graph.graph import Graph, Model, Node, SramChoice, Step
from delegate.graph.host.base import HostOp
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.numerics import Numerics
from delegate.planner.interface import arrays_by_tensor
from delegate.planner.planning import Planning
from delegate.planner.workload import OFF_DEVICE
from delegate.planner.writing import acceptance
from delegate.planner.writing.fittable import Fittable
from delegate.reports.comparing.tracing import Trace, in_process
from delegate.session.run import Run
from delegate.session.session import MAX_LOOP_ITERATIONS

_NO_ARITHMETIC = (
    "QUANTIZE",
    "DEQUANTIZE",
    "CAST",
    "CONCATENATION",
    "PACK",
    "SPLIT",
    "SPLIT_V",
    "UNPACK",
)


class WrittenFile:
    def __init__(
        self,
        graph: Graph,
        fittable: Fittable,
        corrections: Corrections,
        *,
        is_trial: bool,
        choice: SramChoice | None = None,
        is_a_start: bool = False,
    ) -> None:
        """A trial is measured as it stands. Any other file is written and read back first.

        The file records `choice`, if that asks anything of the compiler.
        """
        self.graph, self.choice = graph, choice or SramChoice()
        self._fittable, self._corrections = fittable, corrections
        model = fittable.model(graph, is_whole=not is_a_start)
        self.converted, self.rewrites = acceptance.with_lowerings(
            model, corrections.target, type(fittable.conversion)
        )
        """The file's operations in our own terms, and the plan that has its stored lowerings."""
        self._conversion, self._is_trial = fittable.conversion, is_trial
        target = corrections.real
        options = replace(target.options, exclude=frozenset())
        if target.info.compiler:  # it knows nothing of a Delegate's limits
            options = replace(options, max_partitions=None, min_partition_nodes=1)
        self._target = replace(target, options=options)

    def ending_with(self, last: Step) -> "WrittenFile":
        """The start of the graph, with each tensor that a later step reads as an output."""
        steps = self.graph.steps
        count = next(number for number, step in enumerate(steps, 1) if step.id == last.id)
        needed = {x.key for step in steps[count:] for x in step.reads}
        needed.update(y.key for y in (*self.graph.output_values, *last.outputs))
        outputs = [y for step in steps[:count] for y in step.outputs if y.key in needed]
        start = Graph.of(self.graph.input_values, steps[:count], outputs)
        return WrittenFile(
            start, self._fittable, self._corrections, is_trial=False, is_a_start=True
        )

    @cached_property
    def content(self) -> bytes:
        return self._conversion.content(
            self.converted, self.choice, attaches_op_map=self._fittable.attaches_op_map
        )

    @cached_property
    def model(self) -> Model:
        if self._is_trial:
            return replace(self.converted, channels_last=self._conversion.layout)
        return load_model(self.content)

    @cached_property
    def planning(self) -> Planning:
        return Planning(self.model, self._target)

    @cached_property
    def placed(self) -> PlacedModel:
        return PlacedModel(self.planning)

    @property
    def nodes_off_the_device(self) -> int:
        return sum(node.placement in OFF_DEVICE for node in self.placed.plan.nodes)

    @property
    def runs_in_float16(self) -> bool:
        """Whether the device's results can be far from the CPU path's, as when a sum overflows."""
        return self._target.float_precision == "float16"

    def activation_types(self) -> Counter[str]:
        """How many of the nodes that do arithmetic do it in each type."""
        inferences = Planning(self.converted, None).inferences.values()
        found = (_activation_type(each, node) for each in inferences for node in each.graph.nodes)
        return Counter(filter(None, found))


class Float16Runner:
    """Runs a file here, with its partitions in float16 as the device has them."""

    def __init__(self, file: WrittenFile) -> None:
        self._planning = file.planning
        launch = in_process(Numerics(half=True))
        traces = {i: Trace.as_planned(own, launch) for i, own in file.placed.forecast.items()}
        self._traces, self._latest = traces, Run(traces, {}, MAX_LOOP_ITERATIONS)

    def run(self, inputs: Feed) -> Feed:
        signature = self._planning.signature
        inference = self._planning.inferences[signature.graph]
        self._latest = Run(self._traces, self._latest.variables, MAX_LOOP_ITERATIONS)
        arrays = arrays_by_tensor(inputs, signature, inference.tensors)
        values = self._latest.execute(inference.graph, arrays)
        return {name: values[index] for name, index in signature.outputs.items()}


def _activation_type(inference: ShapeInference, node: Node) -> str | None:
    op = node.operation.definition
    if isinstance(op, HostOp) or op.moves_data or node.op in _NO_ARITHMETIC:
        return None
    for tensor in (inference.tensors[index] for index in node.operation.reads):
        if tensor.data is None and (tensor.is_quantized or tensor.dtype.kind == "f"):
            return tensor.dtype.name
    return None
