"""The arena that TFLite Micro needs for a file that Vela has compiled, on a 32-bit target.

It is the end of Vela's offline plan, plus the runtime's own share: records for each tensor, node,
input and output, the variables, and what the kernels of the host's nodes keep or borrow. For a tiny
model, the memory that the runtime needs while it plans may be larger than the plan.

The sizes follow the runtime's source as its makefile builds it, with the reference kernels.
CMSIS-NN's may borrow more for nodes on the host, and a custom kernel's needs are not known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accelerator_server.backends.vela.host_kernels import KernelNeeds, aligned, byte_size, needs_of
from delegate.formats.tflite.editing import indices, op_name, operators_of, resource_variables
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import Table, schema

_PLAN = b"OfflineMemoryAllocation"
_PLAN_HEADER_WORDS = 3
_UNPLANNED = -1

# What stays at the arena's end, in bytes.
_ALLOCATORS = 128
_PER_GRAPH = 8
_PER_TENSOR = 12
_PER_NODE = 32
_PER_POINTER = 4
_FULL_TENSOR = 56
"""With its quantization, but for the zero points. Inputs and outputs keep one."""
_VARIABLE_TABLE = 16
_PER_VARIABLE = 20
_SPARE = 128
"""For other releases, whose allocators have a few more fields."""

# What is at its start, until the tensors take that over.
_PER_REQUEST = 12
_SPARE_REQUESTS = 12
_PER_PLANNED_BUFFER = 64


@dataclass(frozen=True)
class _PlannedGraph:
    table: Table
    ends: dict[int, int]
    """By tensor, where it ends in the offline plan."""
    unplanned: list[Table]
    """The tensors that need memory, and that the plan leaves to the runtime."""
    kernels: list[KernelNeeds]


def arena_bytes(compiled: bytes) -> int:
    model = unpack(compiled)
    graphs = _planned_graphs(model)
    start = max(_tensor_bytes(graphs), _start_up_bytes(graphs))
    return aligned(start) + aligned(_kept_bytes(model, graphs)) + _SPARE


def _planned_graphs(model: Table) -> list[_PlannedGraph]:
    plans = [model.buffers[each.buffer].data for each in model.metadata or () if each.name == _PLAN]
    words = np.frombuffer(plans[-1].tobytes(), "<i4").tolist() if plans else []
    offsets = iter(words[_PLAN_HEADER_WORDS:])
    graphs = []
    for table in model.subgraphs:
        ends, unplanned = {}, []
        for index, tensor in enumerate(table.tensors or ()):
            offset = next(offsets, _UNPLANNED)
            data = model.buffers[tensor.buffer].data
            is_constant = data is not None and len(data) and not tensor.isVariable
            if is_constant or tensor.type == schema.TensorType.RESOURCE:
                continue
            if offset == _UNPLANNED:
                unplanned.append(tensor)
            else:
                ends[index] = offset + aligned(byte_size(tensor))
        kernels = [needs_of(op_name(model, each), each, table) for each in table.operators or ()]
        graphs.append(_PlannedGraph(table, ends, unplanned, kernels))
    return graphs


def _tensor_bytes(graphs: Sequence[_PlannedGraph]) -> int:
    """At worst, the runtime puts a node's scratch buffers above all that is live at that node."""
    plan_end = max((end for graph in graphs for end in graph.ends.values()), default=0)
    peak = plan_end
    for graph in graphs:
        for position, kernel in enumerate(graph.kernels):
            if kernel.scratch:
                live_end = _live_end(graph, position) if len(graphs) == 1 else plan_end
                peak = max(peak, live_end + sum(map(aligned, kernel.scratch)))
    unplanned = (x for graph in graphs for x in graph.unplanned if not x.isVariable)
    return peak + sum(aligned(byte_size(x)) for x in unplanned)


def _live_end(graph: _PlannedGraph, position: int) -> int:
    operators = graph.table.operators
    written_later = {i for each in operators[position + 1 :] for i in indices(each.outputs)}
    needed = {i for each in operators[position:] for i in indices(each.inputs)}
    needed.update(indices(operators[position].outputs), indices(graph.table.outputs))
    return max((graph.ends.get(index, 0) for index in needed - written_later), default=0)


def _start_up_bytes(graphs: Sequence[_PlannedGraph]) -> int:
    """The runtime prepares each node, and then plans."""
    requests = sum(len(kernel.scratch) for graph in graphs for kernel in graph.kernels)
    buffers = requests + sum(len(graph.table.tensors or ()) for graph in graphs)
    peak = aligned(_PER_POINTER * len(graphs)) + _PER_PLANNED_BUFFER * buffers
    for graph in graphs:
        for kernel in graph.kernels:
            peak = max(peak, sum(map(_full_tensor, kernel.viewed)))
    return aligned(_PER_REQUEST * (requests + _SPARE_REQUESTS)) + peak


def _kept_bytes(model: Table, graphs: Sequence[_PlannedGraph]) -> int:
    total = _ALLOCATORS + _PER_GRAPH * len(graphs) + _PER_NODE * len(operators_of(model))
    for graph in graphs:
        total += _PER_TENSOR * len(graph.table.tensors or ())
        total += sum(aligned(byte_size(x)) for x in graph.unplanned if x.isVariable)
        total += sum(each.kept + _PER_POINTER * len(each.scratch) for each in graph.kernels)
    main = graphs[0].table
    for edge in (indices(main.inputs), indices(main.outputs)):
        total += aligned(_PER_POINTER * len(edge))
        total += sum(aligned(_full_tensor(main.tensors[index])) for index in edge)
    return total + _resource_bytes(model)


def _resource_bytes(model: Table) -> int:
    if not (variables := resource_variables(model)):
        return 0
    values = sum(aligned(max(map(byte_size, each), default=0)) for each in variables.values())
    return _VARIABLE_TABLE + aligned(_PER_VARIABLE * len(variables)) + values


def _full_tensor(tensor: Table) -> int:
    scales = tensor.quantization.scale if tensor.quantization else None
    return _FULL_TENSOR + (0 if scales is None else 4 * len(scales))
