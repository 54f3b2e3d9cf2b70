"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

from delegate import Session
from delegate.formats.onnx.exact_products import with_exact_products
from tests.support.litert import assert_all_close


def parse(text, opset=18, **constants):
    """A model in ONNX's own text format. Keyword arguments become initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}'
    )
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def model_bytes(text, opset=18, **constants):
    return parse(text, opset, **constants).SerializeToString()


def runtime(model):
    """ONNX Runtime with its optimizations off and its integer sums exact, on a path or on bytes."""
    parsed = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    content = with_exact_products(parsed).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def agrees(model, delegate, *feeds, **options):
    """Runs each feed in one session, beside ONNX Runtime. Returns the session, closed."""
    oracle = runtime(model)
    with Session(model, delegate, **options) as session:
        for feed in feeds:
            assert_all_close(session.run(feed), oracle.run(None, feed))
    return session


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


def placements(session):
    """The set of placements of each op's nodes."""
    found = {}
    for node in session.plan.nodes:
        found.setdefault(node.op, set()).add(node.placement)
    return found
