"""Turns a model into one that ONNX can hold. Importing this needs the `onnx` extra."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.support import LEGALIZER, NO_STATE, obstacle
from delegate.formats.onnx.writing.writer import write
from delegate.graph.graph import Graph, Model, SramChoice
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.layers import Convolution
from delegate.ops.pooling import Pool
from delegate.ops.transformer import Norm
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.legalize import Legalizer
from delegate.rules.quantization.schemes import QDQ
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten
from delegate.text import listed, quoted


class OnnxConversion(ModelConversion):
    """What `whole` and `model_of` give is for `delegate.formats.onnx.writing.writer.write`."""

    format_name = "ONNX"
    legalizer = LEGALIZER
    scheme = QDQ

    def __init__(
        self,
        planning: Planning,
        schedules: Mapping[int, Schedule] | None = None,
        *,
        channels_last: bool = False,
        keeps_operators: bool = True,
        is_native: bool = False,
    ) -> None:
        """No file is read into operations that ONNX has, so only a model that `is_native`, as one
        of our own making is, can keep its operators."""
        super().__init__(
            planning,
            schedules,
            channels_last=channels_last,
            keeps_operators=keeps_operators and is_native,
            is_native=is_native,
        )

    def legalized(
        self, graphs: Sequence[Graph], *, folds: bool, checks_types: bool = False
    ) -> list[Graph]:
        """Types are always checked."""
        real = [rewritten(graph, When.WITHOUT_COMPLEX, When.EXPLICIT_PADDING) for graph in graphs]
        legal, problems = replace(self.legalizer, folds=folds).legalized(real)
        for graph in real:
            for variable in graph.input_values[len(graph.arguments) :]:
                problems |= {max(step.origins): NO_STATE for step in graph.readers(variable)}
        self._fail(problems)
        return legal

    def quantizable(self, graph: Graph) -> Graph:
        """The quantizer's rules are written for TFLite's few and plain ops, which ONNX has too."""
        real = rewritten(graph, When.WITHOUT_COMPLEX, When.FOR_QDQ, When.EXPLICIT_PADDING)
        (plain,), problems = Legalizer(_why_not_plain, folds=True).legalized([real])
        self._fail(problems)
        self.legalized([plain], folds=False)  # fails now, and not after calibration
        return plain

    def content(self, converted: Model, choice: SramChoice, *, attaches_op_map: bool) -> bytes:
        """An ONNX file has no place for a compiler's options, and one for the op map."""
        legal = OnnxConversion(Planning(converted, None), is_native=True).whole()
        described = replace(legal, pixel_scaling=self.pixel_scaling, channels_last=self.layout)
        return write(described).content

    def whole(self) -> Model:
        model = self.model
        if any(signature.graph for signature in model.signatures.values()):
            names = listed(map(quoted, model.signatures), "or")
            raise UnsupportedError(
                f"{model.name}: an ONNX file has one entry point; choose the signature {names}"
            )
        (graph,) = self.legalized([self.flat_graph(model.graphs[0])], folds=True)
        return replace(
            self.model_of(graph, {}), pixel_scaling=self.pixel_scaling, channels_last=self.layout
        )


def _why_not_plain(step: Operation[Value], *, native: bool) -> str | None:
    """TFLite's objection, unless the operation has no other form or is better off whole."""
    if _is_better_whole(step) and not obstacle(step):
        return None
    for_tflite = ModelConversion.legalizer
    problem = for_tflite.target(step, native=native)
    has_other_form = problem and not isinstance(for_tflite.patch(frozenset([0]), step), str)
    return problem if has_other_form else None


def _is_better_whole(step: Operation[Value]) -> bool:
    """The parts of a norm, or a PAD before a window, would each be a pass over the tensor."""
    op = step.definition
    if not step.reads or step.reads[0].type.kind != "float32":
        return False
    if isinstance(op, Norm):
        return op.axis % step.reads[0].rank == step.reads[0].rank - 1
    return isinstance(op, Convolution | Pool) and not isinstance(op.padding, str)
