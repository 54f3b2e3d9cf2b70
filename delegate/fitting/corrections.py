"""Makes a device's verdicts follow what its compiler has done, so that a search avoids the same."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from delegate.device.protocol import (
    BAR,
    Compilation,
    CompilingDevice,
    Device,
    DeviceInfo,
    DeviceTolerance,
    Reason,
    Verdict,
)
from delegate.graph.graph import Step
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand
from delegate.planner.linker import alone
from delegate.planner.target import Target
from delegate.planner.toolchain.compiling import CompiledModel, CompilerFailedError

_UNWRITABLE = "lookup_table"
"""The lowering that no file can hold."""


def is_exact(info: DeviceInfo) -> bool:
    """Whether our kernels give the device's results to the bit."""
    return info.tolerance == DeviceTolerance()


class Corrections:
    """`target` stands for the device. It also refuses each form of op that the compiler has
    refused, or that the device has computed wrongly."""

    def __init__(self, real: Target) -> None:
        self.real = real
        self._left_to_host: dict[Hashable, Reason] = {}
        self._fatal: dict[Hashable, Reason] = {}
        """What the compiler fails on cannot even be left to the host."""
        self._kinds_failed_on: set[Hashable] = set()
        self.target = real
        if real.info.compiler or not is_exact(real.info):
            info = replace(real.info, host_runtime=real.info.host_runtime or "the CPU")
            self.target = replace(real, device=cast(Device, self), info=info)

    @property
    def count(self) -> int:
        return len(self._left_to_host) + len(self._fatal)

    def learn(self, compiled: CompiledModel) -> bool:
        """Whether compiling the file has shown anything new."""
        before = self.count
        try:
            refused = compiled.disagreements
        except CompilerFailedError as error:
            for node_id in error.operations:
                for forms in _forms_of_node(compiled, node_id):
                    self._learn_failure(forms, error.message)
        else:
            for node_id, reason in refused.items():
                if reason:
                    for exact, _ in _forms_of_node(compiled, node_id):
                        self._left_to_host[exact] = reason
        return self.count > before

    def refuse(self, step: Step, why: Reason) -> None:
        """A second of a kind is taken to stand for all."""
        model = alone(step)
        exact, kind = _forms(model.operations[0], model.operands)
        self._left_to_host[kind if kind in self._kinds_failed_on else exact] = why
        self._kinds_failed_on.add(kind)

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        verdicts = self.real.device.supported_operations(model, **options)
        return self._corrected(model, verdicts, self._left_to_host | self._fatal)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        return cast(CompilingDevice, self.real.device).compile(content, **options)

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        verdicts: Sequence[Verdict] = [Verdict()] * len(model.operations)
        if self.real.info.host_runtime:
            verdicts = cast(CompilingDevice, self.real.device).host_operations(model, **options)
        return self._corrected(model, verdicts, self._fatal)

    def _learn_failure(self, forms: tuple[Hashable, Hashable], message: str) -> None:
        """A failure shows one op at a time. A second of a kind is taken to stand for all."""
        exact, kind = forms
        self._fatal[kind if kind in self._kinds_failed_on else exact] = Reason("compiler", message)
        self._kinds_failed_on.add(kind)

    def _corrected(
        self, model: AcceleratorModel, verdicts: Sequence[Verdict], known: dict[Hashable, Reason]
    ) -> Sequence[Verdict]:
        if not known or len(verdicts) != len(model.operations):
            return verdicts
        corrected = []
        for operation, verdict in zip(model.operations, verdicts, strict=True):
            forms = _forms(operation, model.operands)
            if reason := next((known[form] for form in forms if form in known), None):
                # The lowerings that the compiler would apply by itself are of no use either.
                useless = (*(self.real.info.lowerings or ()), _UNWRITABLE)
                bars = (Reason(BAR + name, reason.message) for name in dict.fromkeys(useless))
                verdict = Verdict([reason, *verdict.reasons, *bars])
            corrected.append(verdict)
        return corrected


def _forms_of_node(compiled: CompiledModel, node_id: int) -> Iterator[tuple[Hashable, Hashable]]:
    """A TFLite node is one operation. An ONNX node has those that the device was asked about."""
    if compiled.file.model.tflite:
        yield _forms(*_operation(compiled, node_id))
        return
    for partition in (each for own in compiled.forecast.values() for each in own.partitions):
        for operation, origin in zip(partition.model.operations, partition.op_map, strict=True):
            if node_id in origin.nodes and not origin.inserted:
                yield _forms(operation, partition.model.operands)


def _operation(compiled: CompiledModel, node_id: int) -> tuple[Operation[int], Sequence[Operand]]:
    node = compiled.nodes[node_id]
    inferences = compiled.file.first_inferences().values()
    tensors = (each.tensors for each in inferences if node in each.graph.nodes)
    stored = (graph.tensors for graph in compiled.file.model.graphs if node in graph.nodes)
    return node.operation, next(tensors, None) or next(stored)


def _forms(operation: Operation[int], operands: Sequence[Operand]) -> tuple[Hashable, Hashable]:
    """The op with its attributes and shapes, and the op with only its types.

    Scales and signedness are left out, or a search would meet the same refusal with each.
    """
    own = [operands[index] for index in (*operation.reads, *operation.outputs)]
    kind = operation.op, tuple((x.dtype.kind.replace("u", "i"), x.dtype.itemsize) for x in own)
    return (kind, operation.definition, tuple(x.shape for x in own)), kind
