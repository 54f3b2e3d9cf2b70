"""DOC"""

from dataclasses import replace

import onnxruntime_qnn

from accelerator_server.backends.onnxruntime.device import OnnxRuntimeDevice
from accelerator_server.backends.onnxruntime.worker import QNN_PROVIDER, ProviderSetup
from delegate.device.protocol import DeviceInfo, DeviceTolerance
from delegate.extras import HEXAGONS


class HexagonDevice(OnnxRuntimeDevice):
    def __init__(self, name: str) -> None:
        self._name = name
        options = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "htp_arch": name.removeprefix("hexagon-v"),
            "soc_model": str(HEXAGONS[name].soc_model),
            "offload_graph_io_quantization": "0",  # or the CPU would convert at the edges
        }
        library = onnxruntime_qnn.get_library_path()
        super().__init__(ProviderSetup(QNN_PROVIDER, library, tuple(options.items())))

    def info(self) -> DeviceInfo:
        general, version = super().info(), onnxruntime_qnn.__version__
        return replace(
            general,
            name=self._name,
            description=f"The NPU of the {HEXAGONS[self._name].chip}, by onnxruntime-qnn {version}",
            version=f"{general.version} {version}",
            float_precision="float16",
            tolerance=DeviceTolerance(steps=2, wide_steps=32, relative=1e-2),
        )
