"""A model as one graph that is ready to quantize."""

from dataclasses import replace

from delegate.device.protocol import FileFormat
from delegate.errors import UnsupportedError
from delegate.graph.graph import Graph, Model
from delegate.graph.linking import EntryPoint
from delegate.planner.interface import find_signature
from delegate.planner.planning import Planning
from delegate.planner.writing.file_formats import conversion_type
from delegate.planner.writing.unrolling import unrolled_for, unrolling_notes
from delegate.rules.quantization.edges import with_float32_edges
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten
from delegate.rules.unrolling.loops import Unrolled
from delegate.rules.unrolling.sharing import with_shared_constants


class Fittable:
    """`graph` has float32 weights and activations, unless the model `is_quantized` already."""

    def __init__(
        self,
        planning: Planning,
        file_format: FileFormat = "tflite",
        *,
        channels_last: bool = False,
        attaches_op_map: bool = False,
    ) -> None:
        self.file_format = file_format
        self.attaches_op_map = attaches_op_map
        """Whether its files have the op map where a compiler leaves it out."""
        model = planning.model
        if any(signature.graph for signature in model.signatures.values()):
            raise UnsupportedError(
                f"{model.name} has several entry points; choose one with --signature"
            )
        is_quantized = any(
            x.is_quantized and x.data is None for x in planning.inferences[0].tensors
        )
        self.conversion = conversion_type(file_format)(
            planning, channels_last=channels_last, keeps_operators=is_quantized
        )
        source = model.graphs[0]
        graph = self.conversion.flat_graph(source)
        # An ONNX file's integers get their scales only once its QDQ groups are fused.
        self.is_quantized = is_quantized or any(
            x.is_quantized and x.data is None for x in graph.tensors
        )
        unrolled = Unrolled(graph)
        if not self.is_quantized:
            plain = rewritten(rewritten(graph, When.BEFORE_QUANTIZING), When.PLAIN_FORMULAS)
            unrolled = unrolled_for(plain, planning.target)
        self.notes = tuple(unrolling_notes(unrolled, self.conversion))
        """What the user should know of the model's loops."""
        self._is_unrolled = bool(unrolled.loops)
        if self.is_quantized:
            (graph,) = self.conversion.legalized([graph], folds=True)
        else:
            graph = self.conversion.quantizable(unrolled.graph)
            graph = with_float32_edges(rewritten(graph, When.BEFORE_QUANTIZING))
        self.graph = graph
        self._key = next(iter(model.signatures), None)
        self._signature = find_signature(model, self._key)

    def model(self, graph: Graph, *, is_whole: bool = True) -> Model:
        """For a rewrite of `graph`, with the source's signature and its nodes as originals.

        One that is not whole has outputs of its own.
        """
        if self._is_unrolled:
            graph = with_shared_constants(graph)
        entry = EntryPoint.like(self._signature, self.conversion.model.graphs[0], graph)
        if not is_whole:
            entry = replace(entry, outputs={f"output_{i}": i for i in range(len(graph.results))})
        return self.conversion.model_of(graph, {self._key or "serving_default": entry})
