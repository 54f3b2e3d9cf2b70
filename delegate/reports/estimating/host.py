"""A rough cost of the nodes that the device leaves to its host core."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from delegate.device.protocol import Timing
from delegate.planner import workload
from delegate.planner.placement import Schedule


def host_cycles(
    schedules: Mapping[int, Schedule], runs: Mapping[int, int], timing: Timing
) -> dict[int, int]:
    """What each node that computes would take on the host in one run, in the device's cycles."""
    cycles = {}
    for index, count in runs.items():
        inference = schedules[index].inference
        for node_id, work in workload.node_work([schedules[index]]).items():
            node, rate = inference.graph.node(node_id), timing.host_element_cycles
            if workload.multiplies(inference, node):
                is_float = inference.tensors[node.operation.reads[0]].dtype.kind == "f"
                rate = timing.host_float_mac_cycles if is_float else timing.host_mac_cycles
            cycles[node_id] = math.ceil(work * rate) * count
    return cycles


def host_sram(schedule: Schedule) -> Iterator[tuple[int | None, int]]:
    """Where the host shares the SRAM: for each node on the CPU, its id and all the tensors that are
    live then, and for each partition, None and those that only wait for it to end."""
    inference, lowered = schedule.inference, iter(schedule.partitions)
    steps: list[tuple[int | None, set[int]]] = []
    for segment in schedule.segments:
        if segment.on_device:
            part = next(lowered)
            steps.append((None, {*part.inputs, *part.outputs}))
        else:
            steps += ((n.id, {*n.operation.reads, *n.operation.outputs}) for n in segment.nodes)
    sizes = {
        i: x.expected_size * x.dtype.itemsize * (x.data is None)
        for i, x in enumerate(inference.tensors)
    }
    first, last = dict.fromkeys(inference.graph.inputs, 0), dict.fromkeys(inference.graph.inputs, 0)
    for now, (_, tensors) in enumerate(steps):
        for index in tensors:
            first.setdefault(index, now)
            last[index] = now
    last |= {index: len(steps) for index in inference.graph.outputs if index in last}
    changes: Counter[int] = Counter()
    for index, start in first.items():
        changes[start] += sizes[index]
        changes[last[index] + 1] -= sizes[index]
    live = 0
    for now, (node_id, tensors) in enumerate(steps):
        live += changes[now]
        yield node_id, live - (sum(sizes[i] for i in tensors) if node_id is None else 0)
