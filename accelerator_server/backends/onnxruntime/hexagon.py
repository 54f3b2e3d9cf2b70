"""`hexagon-v73`, `-v75`, `-v79` and `-v81` are the `onnxruntime` device with QNN's HTP back end.

They need the `qnn` extra, which installs `onnxruntime-qnn`. That package holds Qualcomm's libraries
under Qualcomm's own licence, its `Qualcomm_LICENSE.pdf`. We redistribute nothing of it.

On x86-64 Linux, Qualcomm's compiler decides the placement, and its simulator gives the results.
Neither was compared with a chip. Shapes are static. Floats are computed in half precision, and
outside a function's domain there is no NaN. Integers that overflow do not wrap around.

The tolerance was measured for `hexagon-v75`, on single ops against our kernels. It does not cover
these, which are less precise but not wrong:

- signed 16-bit GELU and RSQRT, where our kernels have LiteRT's coarse tables;
- a layer whose uint8 weights have a zero point other than 128, which adds about as much error as
  rounding the weights did;
- a 16-bit layer with int4 weights and only a few products in each sum;
- a 16-bit DEPTHWISE_CONV_2D of 5x5, whose sums lose their lowest 9 bits or so, and which with a
  stride of 2 pads some pixels with 0 and not with the zero point;
- an 8-bit SOFTMAX whose step is far below 1/256.

A BATCH_MATMUL of two unsigned 16-bit tensors is only as precise as if the second had 8 bits. With a
signed second one, as `fit` writes, it has all 16.
"""

from dataclasses import replace

from accelerator_server.backends.onnxruntime.device import OnnxRuntimeDevice
from accelerator_server.backends.onnxruntime.hexagon_faults import miscomputed_forms
from accelerator_server.backends.onnxruntime.worker import QNN_PROVIDER, ProviderSetup
from delegate.device.protocol import DeviceInfo, DeviceTolerance, Reason
from delegate.extras import HEXAGONS
from delegate.graph.value import Value
from delegate.ir.model import Operation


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
            tolerance=DeviceTolerance(steps=3, wide_steps=512, relative=4e-3),
        )

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        faults = (
            Reason("runtime", f"{self._name} may compute {form} wrongly")
            for form in miscomputed_forms(step)
        )
        return [*super()._unreported_faults(step), *faults]
