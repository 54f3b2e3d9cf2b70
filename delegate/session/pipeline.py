"""One schedule, prepared: its partitions on the device and the rest on the CPU, run in order."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np

from delegate.errors import DelegateError, InputError, ModelError, OpError
from delegate.graph.graph import Node
from delegate.graph.host.base import HostContext, HostOp
from delegate.ir.tensors import Array
from delegate.planner.edges import Conversion, conversions
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule
from delegate.planner.reasons import name_nodes
from delegate.runtime import Program
from delegate.runtime.sizing import check_dims
from delegate.session.progress import Progress
from delegate.session.recovery import Partition
from delegate.session.watching import LegInfo

Values = dict[int, Array]
"""By the index of a graph's tensor."""


class RunContext(HostContext, Protocol):
    progress: Progress


_Runs = Sequence[Sequence[Array]]
_Run = Callable[[Sequence[RunContext], _Runs], _Runs]
"""Makes some runs, each with its context and inputs."""


@dataclass(frozen=True)
class _Leg:
    inputs: Sequence[int]
    outputs: Sequence[int]
    run: _Run
    info: LegInfo
    spent: list[int] = field(default_factory=list)
    """The tensors that nothing reads after this step."""


@dataclass(frozen=True)
class _Carrying:
    """Where the carried tensors are between runs."""

    kept_outputs: dict[object, Sequence[int]]
    """By partition, the positions of the outputs that stay on the server."""
    local_inputs: set[int]
    """The other carried inputs, whose values this process needs."""


class Pipeline:
    def __init__(self, schedule: Schedule, partitions: Sequence[Partition]) -> None:
        """`partitions` has one for each of the schedule's."""
        self._steps = list(_steps(schedule, partitions))
        inference = schedule.inference
        self._schedule, self._partitions = schedule, partitions
        self._carrying: _Carrying | None = None
        last_readers = {index: step for step in self._steps for index in step.inputs}
        outputs = set(inference.graph.outputs)
        wanted = {index: inference.constant(index).data for index in {*outputs, *last_readers}}
        self._constants = {index: data for index, data in wanted.items() if data is not None}
        for index, step in last_readers.items():
            if index not in outputs:
                step.spent.append(index)

    def run(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        """Each run's outputs, and maybe more. They may be read-only, or be the inputs."""
        runs = [inputs | self._constants for inputs in batch]
        progress = contexts[0].progress
        if carry := progress.carry:
            self._carrying = self._carrying or self._plan_carrying(carry)
            progress.kept_outputs = self._carrying.kept_outputs
            for index in self._carrying.local_inputs:
                runs[0][index] = np.asarray(runs[0][index])
        for step in self._steps:
            progress.check_wanted()
            given = [[values[i] for i in step.inputs] for values in runs]
            if progress.watcher:
                with progress.watcher.leg(step.info):
                    results = step.run(contexts, given)
            else:
                results = step.run(contexts, given)
            del given  # or the spent tensors would outlive their last reader
            for values, outputs in zip(runs, results, strict=True):
                values.update(zip(step.outputs, outputs, strict=True))
                for index in step.spent:
                    del values[index]
        return runs

    def _plan_carrying(self, carry: Mapping[int, int]) -> _Carrying:
        """An output stays on the server if its own partition, in the next run, is its only use."""
        inference = self._schedule.inference
        reads = Counter(index for step in self._steps for index in step.inputs)
        kept_outputs: dict[object, Sequence[int]] = {}
        local_inputs = set(carry.values())
        for lowered, partition in zip(self._schedule.partitions, self._partitions, strict=True):
            converted = {(c.edge, c.position) for c in conversions(lowered, inference)}
            own_inputs = {
                index
                for position, index in enumerate(lowered.inputs)
                if reads[index] == 1 and ("input", position) not in converted
            }
            own_inputs -= set(inference.graph.outputs)
            kept = [
                position
                for position, index in enumerate(lowered.outputs)
                if carry.get(index) in own_inputs
                and not reads[index]
                and ("output", position) not in converted
            ]
            kept_outputs[partition] = kept
            local_inputs -= {carry[lowered.outputs[position]] for position in kept}
        return _Carrying(kept_outputs, local_inputs)


def _steps(schedule: Schedule, partitions: Sequence[Partition]) -> Iterator[_Leg]:
    on_device = zip(schedule.partitions, partitions, strict=True)
    for segment in schedule.segments:
        if segment.on_device:
            lowered, partition = next(on_device)
            info = LegInfo("partition", segment.nodes)
            yield _step(schedule, lowered, partial(_on_device, partition), info)
            continue
        for on_host, group in groupby(segment.nodes, is_on_host):
            nodes = list(group)
            if on_host:
                yield from (host_step(schedule, node) for node in nodes)
            else:
                yield _cpu_step(schedule, nodes)


def _cpu_step(schedule: Schedule, nodes: Sequence[Node]) -> _Leg:
    lowered, graph = schedule.assembler.for_cpu(nodes), schedule.inference.graph
    origins = [list(map(graph.node, origin.nodes)) for origin in lowered.op_map]
    try:
        execute = partial(_on_cpu, Program(lowered.model))
        return _step(schedule, lowered, execute, LegInfo("cpu", nodes, origins))
    except OpError as error:
        raise _blamed(schedule, lowered, error, ModelError) from None


def _step(schedule: Schedule, lowered: LoweredPartition, execute: _Run, info: LegInfo) -> _Leg:
    if at_the_edge := conversions(lowered, schedule.inference):
        execute = partial(_converting, execute, at_the_edge)

    def run(contexts: Sequence[RunContext], runs: _Runs) -> _Runs:
        try:
            return execute(contexts, runs)
        except OpError as error:
            raise _blamed(schedule, lowered, error, InputError) from None

    return _Leg(lowered.inputs, lowered.outputs, run, info)


def is_on_host(node: Node) -> bool:
    return isinstance(node.operation.definition, HostOp)


def _on_device(partition: Partition, contexts: Sequence[RunContext], runs: _Runs) -> _Runs:
    if len(runs) == 1:
        return [partition.execute(runs[0], (), contexts[0].progress).outputs]
    return partition.execute_many(runs, [context.progress for context in contexts])


def _on_cpu(program: Program, contexts: Sequence[RunContext], runs: _Runs) -> _Runs:
    if len(runs) > 1:
        return program.run_many(runs)
    progress = contexts[0].progress
    on_operation = progress.watcher.on_cpu if progress.watcher else None
    return [program.run(runs[0], (), progress.cancellation, on_operation)[0]]


def _converting(
    execute: _Run, on_host: Sequence[Conversion], contexts: Sequence[RunContext], runs: _Runs
) -> _Runs:
    def convert(edge: str, arrays: Sequence[Array]) -> list[Array]:
        results = list(arrays)
        for conversion in on_host:
            if conversion.edge == edge:
                results[conversion.position] = conversion(arrays[conversion.position])
        return results

    results = execute(contexts, [convert("input", inputs) for inputs in runs])
    return [convert("output", outputs) for outputs in results]


def host_step(schedule: Schedule, node: Node) -> _Leg:
    operation, op = node.operation, node.operation.definition
    assert isinstance(op, HostOp)
    declared = [schedule.inference.tensors[index] for index in operation.outputs]

    def run(context: HostContext, inputs: Sequence[Array]) -> Sequence[Array]:
        given = iter(inputs)
        try:
            results = op.run(context, *[i if i is None else next(given) for i in operation.inputs])
            for tensor, array in zip(declared, results, strict=True):
                if array.dtype != tensor.dtype:
                    raise OpError(f"a tensor declared as {tensor.type} holds {array.dtype}")
                if array.shape != tensor.shape:
                    check_dims(tensor, array.shape, {})
        except OpError as error:
            raise InputError(f"{node}: {error}") from error.__cause__
        return results

    def run_each(contexts: Sequence[RunContext], runs: _Runs) -> _Runs:
        return list(map(run, contexts, runs))

    return _Leg(operation.reads, operation.outputs, run_each, LegInfo("host", [node]))


def _blamed(
    schedule: Schedule, lowered: LoweredPartition, error: OpError, kind: type[DelegateError]
) -> DelegateError:
    graph = schedule.inference.graph
    nodes = lowered.nodes if error.operation is None else lowered.nodes_of([error.operation])
    return kind(f"{name_nodes(graph, nodes)}: {error}")
