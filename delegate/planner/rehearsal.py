"""Prepares partitions only to learn whether the device can, and frees them."""

from collections.abc import Collection, Hashable
from contextlib import suppress

from delegate.device.protocol import Handle
from delegate.errors import DeviceError
from delegate.graph.graph import Graph
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule
from delegate.planner.reasons import in_source_terms
from delegate.planner.replanning import partition_key
from delegate.planner.target import Target


class Rehearsal:
    """Holds all of a graph's partitions until it is closed, as they must fit together."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._handles: dict[Hashable, Handle] = {}

    def prepare_partition(self, lowered: LoweredPartition) -> None:
        if (key := partition_key(lowered)) in self._handles:
            return
        target = self._target
        try:
            self._handles[key] = target.device.prepare(lowered.model, **target.compile_options)
        except DeviceError as error:
            raise in_source_terms(error, lowered, self._graph) from None

    def make_room(self, schedule: Schedule) -> None:
        self._release(except_for=set(map(partition_key, schedule.partitions)))

    def close(self) -> None:
        self._release(except_for=())

    def _release(self, except_for: Collection[Hashable]) -> None:
        for key in [key for key in self._handles if key not in except_for]:
            with suppress(DeviceError):  # as in a session, a failed release changes nothing
                self._target.device.release(self._handles.pop(key))
