"""Runs a graph as a session would, and keeps every tensor that its nodes write."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from delegate.device.protocol import Execution
from delegate.errors import DeviceError, InputError, OpError
from delegate.graph.graph import Node
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.layout import arranged_values, flipped
from delegate.ir.model import AcceleratorModel
from delegate.ir.numerics import REFERENCE, Numerics
from delegate.ir.tensors import Array, Operand
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule
from delegate.planner.reasons import in_source_terms, name_nodes
from delegate.runtime import Program
from delegate.session.pipeline import RunContext, Values, host_step, is_on_host

Execute = Callable[[Sequence[Array], Sequence[int]], Execution]
Launch = Callable[[AcceleratorModel], Execute]
"""Prepares a model."""

_MOST_CAPTURED_BYTES = 2**27
"""In one call. A device keeps no state, so a larger partition is run again for the rest."""


def in_process(numerics: Numerics = REFERENCE) -> Launch:
    def launch(model: AcceleratorModel) -> Execute:
        program = Program(model, rounding=numerics.rounding, half=numerics.half)

        def execute(inputs: Sequence[Array], capture: Sequence[int]) -> Execution:
            outputs, captured = program.run(inputs, set(capture))
            return Execution(outputs, captured=captured)

        return execute

    return launch


@dataclass(eq=False)
class Capture:
    """A model of some of a graph's nodes. It is prepared when it is first run."""

    lowered: LoweredPartition
    inference: ShapeInference
    launch: Launch

    def __call__(self, values: Values) -> Values:
        """All the tensors that it writes. `values` has those that it reads."""
        lowered = self.lowered
        graph = self.inference.graph
        inputs = []
        for tensor, layout, index in zip(
            lowered.inputs, lowered.layouts, lowered.model.inputs, strict=True
        ):
            x = np.asarray(arranged_values(values[tensor], layout), order="C")
            inputs.append(x if x.dtype == lowered.model.operands[index].dtype else flipped(x))
        operands: dict[int, Array] = {}
        try:
            for capture in self._captures:
                execution = self._execute(inputs, capture)
                operands.update((index, execution.captured[index]) for index in capture)
                operands.update(zip(lowered.model.outputs, execution.outputs, strict=True))
        except DeviceError as error:
            raise in_source_terms(error, lowered, graph) from None
        except OpError as error:
            nodes = (
                lowered.nodes if error.operation is None else lowered.nodes_of([error.operation])
            )
            raise InputError(f"{name_nodes(graph, nodes)}: {error}") from None
        return {
            tensor: form.restore(operands[form.operand]) for tensor, form in lowered.forms.items()
        }

    def severed(self, launch: Launch | None = None) -> "Capture":
        """The same operations in the same places, but each node reads inputs of the model.

        So one call feeds every node values of the caller's choice.
        """
        lowered = self.lowered
        model = self.lowered.model
        tensors = {
            form.operand: tensor
            for tensor, form in lowered.forms.items()
            if tensor not in self.inference.deferred
            and not _may_be_a_shape(model.operands[form.operand])
        }
        writers: dict[int, tuple[int, ...]] = {}
        fresh: dict[int, int] = {}
        operations = []
        for operation, origin in zip(model.operations, lowered.op_map, strict=True):
            inputs = tuple(
                fresh.setdefault(index, len(model.operands) + len(fresh))
                if index in tensors and writers[index] != origin.nodes
                else index
                for index in operation.inputs
            )
            operations.append(replace(operation, inputs=inputs))
            writers.update(dict.fromkeys(operation.outputs, origin.nodes))
        model = AcceleratorModel(
            (*model.operands, *(model.operands[index] for index in fresh)),
            tuple(operations),
            (*model.inputs, *fresh.values()),
            tuple(dict.fromkeys((*model.outputs, *fresh))),
        )
        added = [tensors[index] for index in fresh]
        layouts = (*lowered.layouts, *(lowered.forms[tensor].layout for tensor in added))
        lowered = replace(lowered, model=model, inputs=(*lowered.inputs, *added), layouts=layouts)
        return Capture(lowered, self.inference, launch or self.launch)

    @cached_property
    def _execute(self) -> Execute:
        return self.launch(self.lowered.model)

    @cached_property
    def _captures(self) -> list[list[int]]:
        model = self.lowered.model
        size = 0
        batches: list[list[int]] = [[]]
        for index in sorted(
            {h.operand for h in self.lowered.forms.values()}.difference(model.outputs)
        ):
            own = model.operands[index].expected_size * model.operands[index].dtype.itemsize
            if batches[-1] and size + own > _MOST_CAPTURED_BYTES:
                batches.append([])
                size = 0
            batches[-1].append(index)
            size += own
        return batches


def _may_be_a_shape(operand: Operand) -> bool:
    """A device may have accepted its readers only because it could follow its value."""
    return operand.rank <= 1 and operand.dtype.kind == "i" and operand.dtype.itemsize >= 4


class Trace:
    """A graph's steps in order: models, and the nodes that the host runs."""

    def __init__(self, schedule: Schedule, steps: Sequence[Capture | Node]) -> None:
        self.schedule = schedule
        self.taps = [step for step in steps if isinstance(step, Capture)]
        self._steps = [s if isinstance(s, Capture) else host_step(schedule, s) for s in steps]
        inference = schedule.inference
        read = (i for step in steps if isinstance(step, Node) for i in step.operation.reads)
        known = {i: inference.constant(i).data for i in (*read, *inference.graph.outputs)}
        self._constants = {index: data for index, data in known.items() if data is not None}

    @classmethod
    def as_planned(cls, schedule: Schedule, launch: Launch) -> "Trace":
        """The very models that a session prepares. `launch` is for the partitions."""

        def steps() -> Iterator[Capture | Node]:
            partitions = iter(schedule.partitions)
            for segment in schedule.segments:
                if segment.on_device:
                    yield Capture(next(partitions), schedule.inference, launch)
                    continue
                for on_host, nodes in groupby(segment.nodes, is_on_host):
                    if on_host:
                        yield from nodes
                    else:
                        lowered = schedule.assembler.for_cpu(list(nodes))
                        yield Capture(lowered, schedule.inference, in_process())

        return cls(schedule, list(steps()))

    def run(self, inputs: Values, context: RunContext) -> Values:
        values = inputs | self._constants
        for step in self._steps:
            if isinstance(step, Capture):
                values.update(step(values))
            else:
                (results,) = step.run([context], [[values[index] for index in step.inputs]])
                values.update(zip(step.outputs, results, strict=True))
        return values
