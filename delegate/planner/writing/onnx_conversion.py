"""Turns a model into one that ONNX can hold. Importing this needs the `onnx` extra."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.support import LEGALIZER, NO_STATE
from delegate.graph.graph import Graph, Model
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten
from delegate.text import listed, quoted


class OnnxConversion(ModelConversion):
    """What `whole` and `model_of` give is for `delegate.formats.onnx.writing.writer.write`."""

    format_name = "ONNX"
    legalizer = LEGALIZER

    def __init__(
        self,
        planning: Planning,
        schedules: Mapping[int, Schedule] | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__(planning, schedules, channels_last=channels_last, keeps_operators=False)

    def legalized(
        self, graphs: Sequence[Graph], *, folds: bool, checks_types: bool = False
    ) -> list[Graph]:
        """Types are always checked."""
        real = [rewritten(graph, When.WITHOUT_COMPLEX) for graph in graphs]
        legal, problems = replace(self.legalizer, folds=folds).legalized(real)
        for graph in real:
            for variable in graph.input_values[len(graph.arguments) :]:
                problems |= {max(step.origins): NO_STATE for step in graph.readers(variable)}
        self._fail(problems)
        return legal

    def whole(self) -> Model:
        model = self.model
        if any(signature.graph for signature in model.signatures.values()):
            names = listed(map(quoted, model.signatures), "or")
            raise UnsupportedError(
                f"{model.name}: an ONNX file has one entry point; choose the signature {names}"
            )
        (graph,) = self.legalized([self.flat_graph(model.graphs[0])], folds=True)
        return replace(
            self.model_of(graph, {}), pixel_scaling=model.pixel_scaling, channels_last=self.layout
        )
