"""One input, and what the device gives for it on the first run after start-up.

`NAME_self_test_load(index, input)` fills an input, and `NAME_self_test_mismatches(index, output)`
counts the elements of an output that are further from the expected ones than its `_TOLERANCE`.
You may define that macro yourself, and `NAME_NO_SELF_TEST` leaves the test and its data out.

Integers must be equal, and floats within 0.1% of the output's peak. A node may round otherwise on
the board if it computes in floats, or anywhere but on the device. In a model with such a node, an
8-bit output may be off by 4 steps and a 16-bit one by 256. A float output may then be off by 3% of
its peak, if the model has quantized tensors. Wider integers are indices, and stay exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.data.images import ImageReader
from delegate.data.run_inputs import inputs_for_run
from delegate.firmware.edges import EdgeTensor
from delegate.graph.graph import Model, Node
from delegate.graph.host.base import HostOp
from delegate.graph.host.custom import Custom
from delegate.ir.tensors import Array
from delegate.ops.base import Movement
from delegate.planner.interface import arrays_by_tensor
from delegate.planner.toolchain.compiling import CompiledModel
from delegate.session.delegate import Delegate
from delegate.session.session import Session, engine_of

_STEPS = {1: 4, 2: 256}
"""By an integer's size."""
_FLOAT_SHARE = 1e-3
_QUANTIZED_SHARE = 0.03


@dataclass(frozen=True, kw_only=True)
class SelfTest:
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    tolerances: Sequence[float]
    """For each output. That of an integer is an int."""
    seed: int | None
    """None if the user gave the input."""

    def to_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "tolerances": list(self.tolerances)}


def record_self_test(
    compiled: CompiledModel,
    device: Delegate,
    edges: Sequence[EdgeTensor],
    given: Any,
    images: ImageReader,
    seed: int,
) -> SelfTest:
    """`edges` are the file's inputs, and `given` is what `run` takes for them."""
    model = compiled.file.model
    shapes = {edge.name: edge.shape for edge in edges}
    with Session(model, device, input_shapes=shapes) as session:
        planning = engine_of(session).planning
        tensors = planning.inferences[planning.signature.graph].tensors
        inputs = inputs_for_run(planning, given, images, seed)
        by_tensor = arrays_by_tensor(inputs, planning.signature, tensors)
        arrays = [by_tensor[index] for index in planning.signature.inputs.values()]
        outputs = list(session.run(arrays).values())
        on_cpu = {node.id for node in session.plan.nodes if node.placement == "cpu"}
    is_exact = not _may_round_otherwise(model, on_cpu | compiled.left_to_host.keys())
    tolerances = [_tolerance(each, is_exact, has_quantized_activations(model)) for each in outputs]
    return SelfTest(
        inputs=arrays, outputs=outputs, tolerances=tolerances, seed=seed if given is None else None
    )


def has_quantized_activations(model: Model) -> bool:
    return any(x.is_quantized and x.data is None for graph in model.graphs for x in graph.tensors)


def computes(node: Node) -> bool:
    """Whether it does more than move data or call other graphs."""
    op = node.operation.definition
    if isinstance(op, HostOp):
        return isinstance(op, Custom)
    return not (isinstance(op, Movement) or op.moves_data or op.storage == "view")


def _may_round_otherwise(model: Model, off_device: set[int]) -> bool:
    """A DEQUANTIZE is one multiplication, which the tolerance for floats covers."""
    for graph in model.graphs:
        for node in graph.nodes:
            if not computes(node) or node.op == "DEQUANTIZE":
                continue
            has_floats = any(graph.tensors[i].dtype.kind == "f" for i in node.operation.reads)
            if has_floats or node.id in off_device:
                return True
    return False


def _tolerance(expected: Array, is_exact: bool, is_quantized: bool) -> float:
    if expected.dtype.kind == "f":
        peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        share = _QUANTIZED_SHARE if is_quantized and not is_exact else _FLOAT_SHARE
        return float(f"{share * peak:.2g}")
    if is_exact or expected.dtype.kind == "b":
        return 0
    return _STEPS.get(expected.itemsize, 0)
