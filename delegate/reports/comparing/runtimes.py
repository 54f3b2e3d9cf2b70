"""LiteRT and ONNX Runtime as references. Each runs a copy of the file that shows every tensor.

A tensor is *cut* by making it an input of the copy, while its writer fills a new output. So one
run of a copy gives what each node makes of inputs of our choice.
"""

import copy
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import numpy as np

from delegate.errors import ConfigError, UnsupportedError
from delegate.extras import needs_extra
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import IDENTIFIER, schema
from delegate.formats.tflite.subgraph import Code
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.tensors import Operand
from delegate.reports.comparing.differences import REFERENCES, Against
from delegate.session.parsed import ParsedModel
from delegate.session.pipeline import Values
from delegate.text import printable

_Run = Callable[[Values], Values]
_COPIES_KEPT = 4
_LITERT_CUSTOM_OPS = ("TFLite_Detection_PostProcess",)


class Runtime:
    """Knows one graph: the one that a run enters."""

    def __init__(
        self,
        name: Against,
        source: ParsedModel,
        inference: ShapeInference,
        written: Collection[int],
    ) -> None:
        """`written` has the tensors that the graph computes at each run."""
        self._title = REFERENCES[name]
        self._inference = inference
        self._written = written
        self._path = source.path
        self._content = source.file_content()
        is_tflite = self._content[4:8] == IDENTIFIER
        if is_tflite:
            own = "litert"
        elif self._content[:1] == b"\x08":  # the tag of an ONNX file's first field
            own = "onnxruntime"
        else:
            own = "cpu"
        if name != own:
            raise ConfigError(f"{self._title} does not read this model's format; use {own}")
        self._copy = lru_cache(_COPIES_KEPT)(self._litert if is_tflite else self._onnxruntime)
        self.lacked: set[str] = set()
        """The custom ops that are left out of the copies. Their outputs are always cut."""

    def run(self, values: Values, *, cut: bool) -> Values:
        """Reads the graph's inputs and state from `values`, and with `cut` all that is there."""
        try:
            return self._copy(frozenset(values if cut else ()).intersection(self._written))(values)
        except (UnsupportedError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no other base
            problem = printable(" ".join(str(error).split()))
            raise UnsupportedError(f"{self._title} cannot run the model: {problem}") from error

    def _litert(self, cut: frozenset[int]) -> _Run:
        with needs_extra("litert", "comparing with LiteRT"):
            from ai_edge_litert.interpreter import Interpreter, OpResolverType

        model = unpack(self._content)
        graph = self._inference.graph
        table = model.subgraphs[graph.index]
        codes = [Code(c) for c in model.operatorCodes or []]
        fed = list(graph.inputs)
        exposed = {}
        operators = []
        for operator in table.operators or []:
            code = codes[operator.opcodeIndex]
            outputs = list(map(int, operator.outputs))
            if code.is_custom and code.name not in _LITERT_CUSTOM_OPS:
                self.lacked.add(code.name)
                fed += (index for index in outputs if index in self._written)
                continue
            for position, index in enumerate(outputs):
                tensor = table.tensors[index]
                if index in self._written and tensor.type != schema.TensorType.RESOURCE:
                    if index in cut:
                        fed.append(index)
                        outputs[position] = len(table.tensors)
                        table.tensors.append(copy.copy(tensor))
                    exposed[index] = outputs[position]
            operator.outputs = outputs
            operators.append(operator)
        if not exposed:
            return lambda values: {}
        table.operators = operators
        table.inputs = fed
        table.outputs = list(exposed.values())
        signature = schema.SignatureDefT()
        signature.signatureKey = "copy"
        signature.subgraphIndex = graph.index
        signature.inputs = [schema.TensorMapT(str(index), index) for index in fed]
        signature.outputs = [schema.TensorMapT(str(index), own) for index, own in exposed.items()]
        model.signatureDefs = [signature]
        interpreter = Interpreter(
            model_content=self._packed(model),
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            num_threads=1,
        )
        runner = interpreter.get_signature_runner()

        def run(values: Values) -> Values:
            results = runner(**{str(index): values[index] for index in fed})
            return {index: results[str(index)] for index in exposed}

        return run

    def _packed(self, model: Any) -> bytes:
        """The file, without what TFLite Micro and we accept but LiteRT refuses."""
        model.buffers = [
            # One with an offset is stored after the flatbuffer, which is about to move.
            schema.BufferT(
                np.frombuffer(self._content, np.uint8, b.size, b.offset) if b.offset > 1 else b.data
            )
            for b in model.buffers or []
        ]
        for table in model.subgraphs:
            for tensor in table.tensors or []:
                if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
                    tensor.quantization.quantizedDimension = 0
        return pack(model)

    def _onnxruntime(self, cut: frozenset[int]) -> _Run:
        import onnx

        from delegate.formats.onnx.exact_products import with_exact_products

        with needs_extra("onnxruntime", "comparing with ONNX Runtime"):
            import onnxruntime

        def declared(tensor: Operand) -> onnx.ValueInfoProto:
            element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
            return onnx.helper.make_tensor_value_info(tensor.name, element, [None] * tensor.rank)

        model = onnx.ModelProto.FromString(self._content)
        tensors = self._inference.tensors
        graph = model.graph
        fed = [*self._inference.graph.inputs, *cut]
        exposed = {index: tensors[index].name for index in self._written if tensors[index].name}
        if not exposed:
            return lambda values: {}
        suffix = "'" * (1 + max(tensor.name.count("'") for tensor in tensors))
        renamed = {tensors[index].name: tensors[index].name + suffix for index in cut}
        for node in graph.node:
            node.output[:] = [renamed.get(name, name) for name in node.output]
        names = [renamed.get(name, name) for name in exposed.values()]
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [info for info in graph.input if info.name in stored]
        inputs += (declared(tensors[index]) for index in fed)
        del graph.input[:], graph.output[:], graph.value_info[:]
        graph.input.extend(inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        # ONNX's own inference cannot tell the types that ONNX Runtime's ops write.
        graph.value_info.extend(
            declared(tensors[index])
            for index in exposed
            if index not in cut and tensors[index].dtype in (np.int8, np.uint8)
        )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if self._path:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(self._path.parent))
        session = onnxruntime.InferenceSession(
            with_exact_products(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )

        def run(values: Values) -> Values:
            results = session.run(names, {tensors[index].name: values[index] for index in fed})
            return dict(zip(exposed, results, strict=True))

        return run
