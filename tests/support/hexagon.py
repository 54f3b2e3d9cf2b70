"""Small ONNX models for Qualcomm's back end, and its package as anyone would use it."""

from contextlib import closing, contextmanager
from importlib.util import find_spec

import numpy as np

from accelerator_server import serve
from accelerator_server.devices import open_device
from delegate import Delegate
from tests.support.data import lacking
from tests.support.onnx_graphs import OnnxGraph

PROVIDER = "QNNExecutionProvider"
V75 = ("backend_type=htp", "htp_arch=75", "soc_model=57")


@contextmanager
def served(name):
    """The device itself, and a Delegate that reaches it through gRPC."""
    if name.startswith("hexagon") and not find_spec("onnxruntime_qnn"):
        lacking("onnxruntime-qnn is not installed")
    with (
        closing(open_device(name)) as device,
        serve(device) as server,
        Delegate(server.address, on_error="raise") as npu,
    ):
        yield device, npu


def requantized(graph, x, scale, dtype=np.uint8):
    parameters = np.float32(scale), dtype(128 if dtype is np.uint8 else 0)
    return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *parameters), *parameters)


def qdq_convolutions(batch=1):
    rng, graph = np.random.default_rng(0), OnnxGraph()
    x = requantized(graph, graph.input("x", [batch, 4, 8, 8]), 0.02)
    for _ in range(2):
        weights = rng.integers(-127, 128, (4, 4, 3, 3), np.int8)
        weights = graph.op("DequantizeLinear", weights, np.float32(0.002), np.int8(0))
        x = requantized(graph, graph.op("Conv", x, weights, pads=[1] * 4), 0.03)
    return graph.build(x)


def chain_of(*ops, dtype="float32"):
    graph = OnnxGraph()
    x = graph.input("x", [2, 4], dtype)
    for op in ops:
        x = graph.op(op, x)
    return graph.build(x)


def run_on_htp(model, options, inputs, *, fallback=False):
    return htp_session(model, options, fallback=fallback).run(None, inputs)


def htp_session(model, options, *, fallback=False):
    """`options` are as a manifest has them."""
    import onnxruntime
    import onnxruntime_qnn

    def devices():
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]

    if not devices():
        onnxruntime.register_execution_provider_library(
            PROVIDER, onnxruntime_qnn.get_library_path()
        )
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    settings.add_provider_for_devices(devices(), dict(option.split("=") for option in options))
    return onnxruntime.InferenceSession(model, settings, enable_fallback=False)
