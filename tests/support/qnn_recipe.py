"""ONNX Runtime's own recipe for quantizing a model for QNN."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from delegate import Session
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantized_for_qnn(model, feeds, weights="int8", activations=QuantType.QUInt16, **options):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "qdq.onnx")
        source.write_bytes(model)
        config = get_qnn_qdq_config(
            source,
            Samples(feeds),
            activation_type=activations,
            weight_type=QuantType.QInt8 if weights == "int8" else QuantType.QUInt8,
            per_channel=weights == "int8",
            **options,
        )
        quantization.quantize(source, target, config)
        return target.read_bytes()


def _modernized(model):
    """Scales per channel need opset 13, and weights that are also inputs are not constant."""
    if max(opset.version for opset in model.opset_import) < 13:
        model = onnx.version_converter.convert_version(model, 13)
    model.ir_version = max(model.ir_version, 7)
    constants = {tensor.name for tensor in model.graph.initializer}
    for constant in [x for x in model.graph.input if x.name in constants]:
        model.graph.input.remove(constant)
    return model


def recipe_models(paths):
    """A label and a model for each float file in each pair of types, calibrated on one input."""
    for path in paths:
        model = _modernized(onnx.load(path))
        with Session(path) as session:
            feeds = random_inputs(engine_of(session).planning, 0)
        for activations in (QuantType.QUInt8, QuantType.QUInt16):
            for weights in ("uint8", "int8"):
                content = quantized_for_qnn(model.SerializeToString(), feeds, weights, activations)
                yield f"{path.name} {activations.name} {weights}", content
