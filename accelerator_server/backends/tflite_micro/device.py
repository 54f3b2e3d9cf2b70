"""The `tflite-micro` device: it writes each model as a TFLite file, and has TFLite Micro run that.

A support query loads the operations and runs them once, in a child process. A failure or a crash is
a refusal, which quotes the runtime. So is a form that a kernel is known to compute wrongly. Its
integer LSTM is not LiteRT's, so `compare` finds some tens of steps in the 16-bit cell state.

`compile` runs a whole file as it is, and gives the least arena that it runs in. That is measured on
a 64-bit host with the reference kernels: a board has smaller pointers, and its optimized kernels
may want more scratch memory. The file reaches native code, so serve this only to clients you trust.
"""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from accelerator_server import profiles
from accelerator_server.backends.runtime_device import RuntimeObjection
from accelerator_server.backends.tflite_micro import compiling
from accelerator_server.backends.tflite_micro.state import with_state_exposed, writes_state_in_place
from accelerator_server.backends.tflite_micro.trials import MicroTrials
from accelerator_server.backends.tflite_micro.worker import open_runtime
from accelerator_server.backends.tflite_runtime import TfliteRuntimeDevice
from accelerator_server.backends.worker_process import WorkerProcess
from accelerator_server.profiles.profile import load_profile
from accelerator_server.profiles.quantities import Use
from delegate.device.protocol import Compilation, DeviceInfo, DeviceTolerance, Reason, Verdict
from delegate.extras import needs_extra
from delegate.formats.tflite.support import obstacle
from delegate.graph.graph import Graph
from delegate.graph.value import Value
from delegate.ir.dims import is_static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import format_shape
from delegate.rules.legalize import Legalizer
from delegate.runtime.budget import Abandoned
from delegate.version import VERSION

_RUNTIME = "TFLite Micro"
_UNCHECKED = Path(profiles.__file__).with_name("hosts") / "tflite-micro-unchecked.toml"


def _obstacle(step: Operation[Value], /, *, native: bool) -> str | None:
    """The runtime's own kernels for these ops are tried, and not their decompositions."""
    is_kept = step.op == "DETECTION_POSTPROCESS" or writes_state_in_place(step)
    return obstacle(step, native=native or is_kept)


class TfliteMicroDevice(TfliteRuntimeDevice):
    _legalizer = Legalizer(_obstacle)

    def __init__(self) -> None:
        with needs_extra("tflite-micro", "the tflite-micro device"):
            import tflite_micro  # noqa: F401
        self._version = metadata.version("tflite-micro")
        self._unchecked_limits = load_profile(_UNCHECKED).rules.values()
        super().__init__(WorkerProcess(_RUNTIME, open_runtime), "tflite-micro")

    def info(self) -> DeviceInfo:
        return DeviceInfo(
            "tflite-micro",
            description=f"{_RUNTIME} {self._version} with its reference kernels",
            version=f"{VERSION} {self._version}",
            dynamic_shapes=False,
            limits=("ops: those that the runtime loads and runs when it is asked",),
            lowerings=(),
            rounding="double",
            tolerance=DeviceTolerance(wide_steps=1),  # seen on 16-bit ADD and SUB
            compiler=f"{_RUNTIME} {self._version}",
            host_runtime=_RUNTIME,
        )

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        """A microcontroller has no other runtime to leave a node to."""
        return self.supported_operations(model, **options)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        trials = MicroTrials(self._worker, options.get("abandoned"))
        operator_count, arena_bytes = compiling.measure(content, trials)
        return Compilation(
            verdicts=[Verdict()] * operator_count,
            content=b"" if options.get("figures_only") else content,
            file_bytes=len(content),
            sram_bytes=arena_bytes,
            flash_bytes=len(content),
            arena_bytes=arena_bytes,
        )

    def _objection(self, content: bytes, abandoned: Abandoned) -> RuntimeObjection | None:
        problem = MicroTrials(self._worker, abandoned).objection(content)
        return RuntimeObjection(compiling.without_node(problem)) if problem else None

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        for x in (*step.reads, *step.outputs):
            if not is_static(x.shape):
                shape = format_shape(x.shape)
                message = f"{_RUNTIME} takes static shapes only, not {shape}"
                return [Reason("dynamic_shape", message, quantity="shape", found=shape)]
        inputs = [x.operand if x else None for x in step.inputs]
        use = Use(step.definition, inputs, [y.operand for y in step.outputs])
        return [reason for rule in self._unchecked_limits for reason in rule.reasons(use, _RUNTIME)]

    def _written(self, graph: Graph) -> bytes:
        return with_state_exposed(super()._written(graph), graph)
