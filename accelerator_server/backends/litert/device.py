"""The `litert` device: it writes each model as a TFLite file, and has LiteRT run that.

It answers a support query by asking that runtime. LiteRT runs in a child process, so a crash in
native code is an ordinary device failure. A vendor's library is named on the server's command line
alone, and never by a client.
"""

from functools import partial
from importlib import metadata

from accelerator_server.backends.litert.worker import LiteRtSetup, open_runtime
from accelerator_server.backends.runtime_device import RuntimeObjection
from accelerator_server.backends.tflite_runtime import TfliteRuntimeDevice
from accelerator_server.backends.worker_process import WorkerProcess
from delegate.device.protocol import DeviceInfo, Reason
from delegate.extras import needs_extra
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.runtime.budget import Abandoned
from delegate.version import VERSION


class LiteRtDevice(TfliteRuntimeDevice):
    def __init__(self, runtime: LiteRtSetup) -> None:
        with needs_extra("litert", "the litert device"):
            import ai_edge_litert  # noqa: F401
        self._runtime = runtime
        worker = WorkerProcess("LiteRT", partial(open_runtime, runtime))
        super().__init__(worker, runtime.library or "litert")

    def info(self) -> DeviceInfo:
        runtime, version = self._runtime, metadata.version("ai-edge-litert")
        kernels = {"xnnpack": "XNNPACK", "reference": "its reference kernels"}[runtime.kernels]
        kernels = "an external delegate" if runtime.library else kernels
        return DeviceInfo(
            "litert",
            description=f"LiteRT {version} with {kernels}",
            version=f"{VERSION} {version}",
            dynamic_shapes=not runtime.library,
            limits=("ops: those that the runtime takes when it is asked",),
            rounding="reference"
            if (runtime.kernels, runtime.library) == ("reference", None)
            else "single",
        )

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        is_xnnpack = (self._runtime.kernels, self._runtime.library) == ("xnnpack", None)
        if is_xnnpack and step.op == "STRIDED_SLICE" and 0 in step.outputs[0].shape:
            return [Reason("runtime", "XNNPACK takes an empty slice's end of 0 for the axis's end")]
        return []

    def _objection(self, content: bytes, abandoned: Abandoned) -> RuntimeObjection | None:
        with self._worker.lock:
            problem: str | None = self._worker.call("objection", content, abandoned=abandoned)
        return RuntimeObjection(problem) if problem else None
