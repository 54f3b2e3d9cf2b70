"""The `litert` device: it writes each model as a TFLite file, and has LiteRT run that.

It answers a support query by asking that runtime. LiteRT runs in a child process, so a crash in
native code is an ordinary device failure. A vendor's library is named on the server's command line
alone, and never by a client.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

from accelerator_server.backends.litert.worker import LiteRtSetup, open_runtime
from accelerator_server.backends.worker_process import WorkerProcess
from accelerator_server.simulator.device import device_error
from delegate.device.protocol import DeviceInfo, Execution, Reason, Verdict
from delegate.errors import ConfigError, DeviceError, OpError, ResultCode
from delegate.extras import needs_extra
from delegate.formats.tflite.support import obstacle
from delegate.formats.tflite.writer import write
from delegate.graph.graph import Graph
from delegate.graph.linking import model_of
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.planner.linker import Origin, graph_of
from delegate.rules.legalize import Legalizer
from delegate.runtime.program import check_inputs
from delegate.text import printable
from delegate.version import VERSION

_MOST_VARIANTS = 4
"""How many files a prepared model keeps. Each set of captured operands needs its own."""


@dataclass
class _LoadedPartition:
    model: AcceleratorModel
    files: dict[tuple[int, ...], bytes] = field(default_factory=dict)


class LiteRtDevice:
    def __init__(self, runtime: LiteRtSetup) -> None:
        with needs_extra("litert", "the litert device"):
            import ai_edge_litert  # noqa: F401
        self._runtime, self._worker = (
            runtime,
            WorkerProcess("LiteRT", partial(open_runtime, runtime)),
        )
        self._prepared: dict[int, _LoadedPartition] = {}
        self._handles = itertools.count(1)
        try:
            self._worker.call("ready")
        except DeviceError as error:
            self.close()
            raise ConfigError(
                f"{printable(runtime.library or 'litert')}: {error.message}"
            ) from None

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

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        try:
            model.validate()
        except OpError as error:
            raise device_error(error) from None
        graph, reasons = _graph(model), dict[int, Reason]()
        for position, step in enumerate(graph.steps):
            if problem := step.definition.refusal(
                *model.operations[position].operands(model.operands)
            ):
                reasons[position] = Reason("no_kernel", problem)
            elif isinstance(legal := Legalizer(obstacle).patch(step.origins, step), str):
                reasons[position] = Reason("tflite", legal)
        # One question settles most models. Otherwise they are halved, down to single operations.
        waiting = [[i for i in range(len(model.operations)) if i not in reasons]]
        for positions in filter(None, waiting):
            content = _file(graph.part([graph.steps[i] for i in positions]))
            with self._worker.lock:
                problem = self._worker.call(
                    "objection", content, abandoned=options.get("abandoned")
                )
            if problem and len(positions) == 1:
                reasons[positions[0]] = Reason("runtime", printable(problem))
            elif problem:
                waiting += positions[: len(positions) // 2], positions[len(positions) // 2 :]
        return [Verdict([reasons[i]] if i in reasons else []) for i in range(len(model.operations))]

    def prepare(self, model: AcceleratorModel, **options: Any) -> int:
        for position, verdict in enumerate(self.supported_operations(model, **options)):
            if not verdict.accepted:
                message = verdict.reasons[0].message
                raise DeviceError(ResultCode.BAD_DATA, message, operations=[position])
        handle, partition = next(self._handles), _LoadedPartition(model)
        with self._worker.lock:
            self._load(handle, partition, (), options)
        self._prepared[handle] = partition
        return handle

    def execute(
        self, handle: int, inputs: Sequence[Array], *, capture: Sequence[int] = (), **options: Any
    ) -> Execution:
        if (partition := self._prepared.get(handle)) is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {handle}")
        model, captured = partition.model, tuple(sorted(set(capture)))
        try:
            check_inputs(model, inputs, captured)
        except OpError as error:
            raise device_error(error) from None
        with self._worker.lock:
            self._load(handle, partition, captured, options)
            results = self._worker.call(
                "run", (handle, captured), list(inputs), abandoned=options.get("abandoned")
            )
        count = len(model.outputs)
        return Execution(
            results[:count], captured=dict(zip(captured, results[count:], strict=True))
        )

    def release(self, handle: int) -> None:
        if (partition := self._prepared.pop(handle, None)) is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {handle}")
        with self._worker.lock:
            for captured in list(partition.files):
                self._drop(handle, partition, captured)

    def close(self) -> None:
        self._worker.close()

    def _load(
        self,
        handle: int,
        partition: _LoadedPartition,
        captured: tuple[int, ...],
        options: dict[str, Any],
    ) -> None:
        """Also after a crash, when the new worker has none of the models."""
        if (handle, captured) in self._worker.loaded:
            return
        if captured not in partition.files:
            for oldest in list(partition.files)[: 1 - _MOST_VARIANTS]:
                self._drop(handle, partition, oldest)
            model = replace(partition.model, outputs=(*partition.model.outputs, *captured))
            partition.files[captured] = _file(_graph(model))
        key = handle, captured
        self._worker.call(
            "load", key, partition.files[captured], abandoned=options.get("abandoned")
        )
        self._worker.loaded.add(key)

    def _drop(self, handle: int, partition: _LoadedPartition, captured: tuple[int, ...]) -> None:
        del partition.files[captured]
        if (handle, captured) in self._worker.loaded:
            self._worker.loaded.remove((handle, captured))
            self._worker.call("drop", (handle, captured))


def _graph(model: AcceleratorModel) -> Graph:
    """Each operation is its own origin."""
    return graph_of(model, (Origin((i,), None) for i in range(len(model.operations))))


def _file(graph: Graph) -> bytes:
    (legal,), problems = Legalizer(obstacle).legalized([graph])
    for position, problem in problems.items():
        raise DeviceError(ResultCode.BAD_DATA, problem, operations=[position])
    return b"".join(write(model_of(legal)))
