"""`hexagon-v73`, `-v75`, `-v79` and `-v81` are the `onnxruntime` device with QNN's HTP back end.

They need the `qnn` extra, which installs `onnxruntime-qnn`. That package holds Qualcomm's libraries
under Qualcomm's own licence, its `Qualcomm_LICENSE.pdf`. We redistribute nothing of it.

On x86-64 Linux, Qualcomm's compiler decides the placement, and its simulator gives the results.
Neither was compared with a chip. Shapes are static. Floats are computed in half precision, and
outside a function's domain there is no NaN. Integers that overflow do not wrap around.

The tolerance was measured for `hexagon-v75`, on single ops against our kernels. It does not cover
16-bit GELU and RSQRT, where our kernels have LiteRT's coarse tables.

The back end takes these forms and then computes some of them wrongly, so they are refused. There
may be others, which `compare` finds.

- a convolution or a matrix product of signed 16-bit activations;
- a strided convolution of floats;
- a TRANSPOSE_CONV whose output goes beyond its last window;
- a PAD of int8, and a signed quantized tensor of rank 5;
- a SOFTMAX from int8 to int16;
- a CAST from uint8 to floats, or from signed integers to bool;
- a FLOOR_MOD of integers.
"""

from collections.abc import Iterator
from dataclasses import replace

from accelerator_server.backends.onnxruntime.device import OnnxRuntimeDevice
from accelerator_server.backends.onnxruntime.worker import QNN_PROVIDER, ProviderSetup
from delegate.device.protocol import DeviceInfo, DeviceTolerance, Reason
from delegate.extras import HEXAGONS
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import DType

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D")
_PRODUCTS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL")


class HexagonDevice(OnnxRuntimeDevice):
    def __init__(self, name: str) -> None:
        import onnxruntime_qnn

        self._name, self._version = name, onnxruntime_qnn.__version__
        options = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "htp_arch": name.removeprefix("hexagon-v"),
            "soc_model": str(HEXAGONS[name].soc_model),
            "offload_graph_io_quantization": "0",  # or the CPU would convert at the edges
        }
        library = onnxruntime_qnn.get_library_path()
        super().__init__(ProviderSetup(QNN_PROVIDER, library, tuple(options.items())))

    def info(self) -> DeviceInfo:
        general, version = super().info(), self._version
        return replace(
            general,
            name=self._name,
            description=f"The NPU of the {HEXAGONS[self._name].chip}, by onnxruntime-qnn {version}",
            version=f"{general.version} {version}",
            compiler=f"onnxruntime-qnn {version}",
            float_precision="float16",
            tolerance=DeviceTolerance(steps=3, wide_steps=32, relative=4e-3),
        )

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        faults = (
            Reason("runtime", f"{self._name} may compute {form} wrongly")
            for form in _miscomputed_forms(step)
        )
        return [*super()._unreported_faults(step), *faults]


def _miscomputed_forms(step: Operation[Value]) -> Iterator[str]:
    activations = [x for x in (*step.reads, *step.outputs) if not x.is_constant]
    kinds, out = [x.type.kind for x in activations], step.outputs[0]
    if step.op in _PRODUCTS and "qint16" in kinds:
        yield f"a {step.op} of signed 16-bit activations"
    if step.op in _CONVOLUTIONS and out.dtype.kind == "f" and _is_strided(step):
        yield "a strided convolution of floats"
    if step.op == "TRANSPOSE_CONV" and _passes_its_last_window(step):
        yield "a TRANSPOSE_CONV whose output goes beyond its last window"
    if step.op in ("PAD", "PADV2") and out.type.kind == "qint8":
        yield "a PAD of int8"
    if any(x.rank == 5 and x.type.kind in ("qint8", "qint16") for x in activations):
        yield "a signed quantized tensor of rank 5"
    if step.op == "SOFTMAX" and kinds == ["qint8", "qint16"]:
        yield "a SOFTMAX from int8 to int16"
    if step.op == "CAST" and _is_a_faulty_cast(step.reads[0].dtype, out.dtype):
        yield f"a CAST from {step.reads[0].dtype} to {out.dtype}"
    if step.op == "FLOOR_MOD" and out.dtype.kind in "iu":
        yield "a FLOOR_MOD of integers"


def _is_a_faulty_cast(source: DType, target: DType) -> bool:
    if target.kind == "b":
        return source.kind == "i"  # negative numbers become false
    return source.name == "uint8" and target.kind == "f"  # all but 0 become 1


def _is_strided(step: Operation[Value]) -> bool:
    return any(stride > 1 for stride in step.definition.attributes()["stride"])


def _passes_its_last_window(step: Operation[Value]) -> bool:
    image, weights = step.reads[:2]
    sizes = (x.shape[1:3] for x in (image, weights, step.outputs[0]))
    strides = step.definition.attributes()["stride"]
    return any(
        isinstance(after, int) and after > (before - 1) * stride + kernel
        for before, kernel, after, stride in zip(*sizes, strides, strict=True)
        if isinstance(before, int) and isinstance(kernel, int)
    )
