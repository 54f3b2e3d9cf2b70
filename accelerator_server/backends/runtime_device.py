"""The base of the devices that write each model as a file, for a real runtime to run.

The runtime is in a child process. The object there has the methods `ready`, `load`, `run` and
`drop`, and whichever its device's `_objection` calls.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from accelerator_server.backends.worker_process import WorkerProcess
from accelerator_server.simulator.device import device_error
from delegate.device.protocol import DeviceInfo, Execution, Reason, Verdict
from delegate.errors import ConfigError, DeviceError, OpError, ResultCode
from delegate.graph.graph import Graph
from delegate.graph.value import Value
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Array
from delegate.planner.linker import Origin, graph_of
from delegate.rules.legalize import Legalizer
from delegate.runtime.budget import Abandoned
from delegate.runtime.program import check_inputs
from delegate.text import printable

_MOST_REMEMBERED = 8
_MOST_VARIANTS = 4
"""How many files a prepared model keeps. Each set of captured operands needs its own."""


@dataclass
class _LoadedPartition:
    model: AcceleratorModel
    files: dict[tuple[int, ...], bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class RuntimeObjection:
    """Why a runtime does not take a file."""

    message: str
    by_operation: Mapping[int, str] = field(default_factory=dict)
    """By position in the model, the operations that the runtime itself singled out, and why."""


class RuntimeDevice(ABC):
    _legalizer: Legalizer
    _format: str
    """The code of the reason against an operation that the file cannot hold."""

    def __init__(self, worker: WorkerProcess, label: str) -> None:
        """`label` begins the error if the runtime does not start."""
        self._worker = worker
        self._prepared: dict[int, _LoadedPartition] = {}
        self._taken: deque[bytes] = deque(maxlen=_MOST_REMEMBERED)
        """The hashes of the latest files that the runtime had no objection to."""
        self._handles = itertools.count(1)
        try:
            self._worker.call("ready")
        except DeviceError as error:
            self.close()
            raise ConfigError(f"{printable(label)}: {error.message}") from None

    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @abstractmethod
    def _objection(self, content: bytes, abandoned: Abandoned) -> RuntimeObjection | None:
        """Why the runtime does not take the file, if it does not."""

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        """Why an operation would give a wrong result, even if the runtime took it."""
        return []

    @abstractmethod
    def _written(self, graph: Graph) -> bytes:
        """The file for a graph that has passed the legalizer."""

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        try:
            model.validate()
        except OpError as error:
            raise device_error(error) from None
        graph = _graph(model)
        reasons: list[list[Reason]] = [[] for _ in model.operations]
        for position, step in enumerate(graph.steps):
            operands = model.operations[position].operands(model.operands)
            if problem := step.definition.refusal(*operands):
                reasons[position].append(Reason("no_kernel", problem))
            elif isinstance(legal := self._legalizer.patch(step.origins, step), str):
                reasons[position].append(Reason(self._format, legal))
            else:
                for written in legal.steps:
                    reasons[position] += self._unreported_faults(written)
        # One that is refused anyway could fail the whole graph, which then has to be halved.
        asked = [position for position, against in enumerate(reasons) if not against]
        for position, objection in self._objections(graph, asked, options.get("abandoned")).items():
            reasons[position].append(Reason("runtime", printable(objection)))
        return list(map(Verdict, reasons))

    def _objections(self, graph: Graph, asked: list[int], abandoned: Abandoned) -> dict[int, str]:
        """One question settles most models. Others are asked again without the operations that
        the runtime singled out, or else are halved, down to single operations."""
        objections: dict[int, str] = {}
        waiting = [asked]
        for positions in filter(None, waiting):
            content = self._file(graph.part([graph.steps[i] for i in positions]))
            objection = self._objection_unless_just_taken(content, abandoned)
            if objection is None:
                continue
            if objection.by_operation:
                objections |= objection.by_operation
                waiting.append([i for i in positions if i not in objections])
            elif len(positions) == 1:
                objections[positions[0]] = objection.message
            else:
                waiting += positions[: len(positions) // 2], positions[len(positions) // 2 :]
        return objections

    def _objection_unless_just_taken(
        self, content: bytes, abandoned: Abandoned
    ) -> RuntimeObjection | None:
        """A prepare follows its query, and would otherwise have the runtime compile twice."""
        digest = hashlib.sha256(content).digest()
        if digest in self._taken:
            return None
        objection = self._objection(content, abandoned)
        if objection is None:
            self._taken.append(digest)
        return objection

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
            partition.files[captured] = self._file(_graph(model))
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

    def _file(self, graph: Graph) -> bytes:
        (legal,), problems = self._legalizer.legalized([graph])
        for position, problem in problems.items():
            raise DeviceError(ResultCode.BAD_DATA, problem, operations=[position])
        return self._written(legal)


def _graph(model: AcceleratorModel) -> Graph:
    """Each operation is its own origin."""
    return graph_of(model, (Origin((i,), None) for i in range(len(model.operations))))
