"""Runs the nodes behind one of LiteRT's DELEGATE nodes, at whatever shapes LiteRT gives them."""

import copy
import threading
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from delegate.errors import DelegateError, OpError
from delegate.graph.graph import Graph, Node
from delegate.graph.memo import memo
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import Symbolic, is_static, static
from delegate.ir.tensors import Array, DType, Operand
from delegate.litert.native import Dims, Subgraph, Subset
from delegate.planner.planning import require_kernels
from delegate.planner.shaping import at_shapes
from delegate.runtime.sizing import check_dims
from delegate.session.deployment import Deployment
from delegate.session.fallbacks import FallbackLog
from delegate.session.link import Link
from delegate.session.run import Run
from delegate.session.runners import SHAPES_PREPARED

_Key = tuple[tuple[Dims, bytes | None], ...]
"""For each input, its shape, and its data if LiteRT has that already."""


@dataclass(frozen=True, eq=False)
class _Excerpt(Graph):
    """Some of a graph's nodes, with all its tensors."""

    whole: Graph = field(kw_only=True)

    def node(self, node_id: int) -> Node:
        return self.whole.node(node_id)


class Setting(NamedTuple):
    """How a group runs on inputs of one set of shapes."""

    deployment: Deployment
    reads: Sequence[tuple[int, DType]]
    writes: Sequence[tuple[int, int]]
    """Each result of a run, and LiteRT's tensor for it."""
    shapes: Mapping[int, Dims | None]
    """Of the outputs that are not fixed. None for one that depends on data."""
    fixed: Mapping[int, Array]
    """The outputs that follow from the shapes alone."""


class NodeSubset:
    """Shared by all the interpreters of one plug-in, on any threads.

    Shapes that fit the plan's, symbolic or not, share one deployment. For any others the group is
    planned again by itself. LiteRT cannot take a node back, so one that is then refused runs on our
    CPU path.
    """

    def __init__(
        self,
        whole: ShapeInference,
        subset: Subset,
        wanted: Container[int],
        constants: Mapping[int, Node],
        link: Link,
        log: FallbackLog,
    ) -> None:
        """`constants` has the node behind each tensor that is computed from constants alone."""
        self._whole = whole
        self._link = link
        self._log = log
        graph = whole.graph
        nodes = [graph.nodes[at] for at in subset.nodes]
        self.own = frozenset(node.id for node in nodes)
        nodes = _with_feeders(nodes, constants)
        written = {index for node in nodes for index in node.operation.outputs}
        read = {i for n in nodes for i in n.operation.reads if graph.tensors[i].data is None}
        state = zip(
            graph.outputs[len(graph.results) :], graph.inputs[len(graph.arguments) :], strict=True
        )
        self._state = {new: variable for new, variable in state if new in written}
        """The variable tensor that each of these outputs is the new value of."""
        outputs = [i for i in subset.outputs if i in written and i not in constants]
        self._outputs = outputs
        self._graph = _Excerpt(
            graph.index,
            graph.tensors,
            tuple(nodes),
            tuple(sorted(read - written)),
            (*(index for index in outputs if index in wanted), *self._state),
            whole=graph,
        )
        self._folded = memo(graph).folded
        self.latest: Deployment | None = None
        self._planned: Deployment | None = None
        self._settings: dict[_Key, Setting] = {}
        self._deployments: weakref.WeakSet[Deployment] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.closed = False

    def setting(self, subgraph: Subgraph) -> Setting:
        """A setting that is dropped here frees its models once no interpreter holds it."""
        key = tuple((subgraph.shape(i), subgraph.fixed_bytes(i)) for i in self._graph.inputs)
        with self._lock:
            self.check_open()
            setting = self._settings.pop(key, None) or self._new_setting(key)
            self._settings[key] = setting
            self.latest = setting.deployment
            if len(self._settings) > SHAPES_PREPARED:
                del self._settings[next(iter(self._settings))]
            return setting

    def check_open(self) -> None:
        if self.closed:
            raise DelegateError("the LiteRtDelegate is closed")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for deployment in list(self._deployments):
                deployment.close()

    def _infer(self, key: _Key) -> ShapeInference:
        """Shape inference on the shapes and the fixed data that LiteRT gives."""
        tensors = list(self._graph.tensors)
        shapes = {}
        for index, (shape, data) in zip(self._graph.inputs, key, strict=True):
            tensor = tensors[index]
            if data is None:
                shapes[index] = shape
            else:
                value = np.ndarray(shape, tensor.dtype, data)
                tensors[index] = Operand.constant(value, tensor.type.quantization, tensor.name)
        graph = replace(self._graph, tensors=tuple(tensors), inputs=tuple(shapes))
        # What is folded from LiteRT's values must not pass for the file's own constants.
        memo(graph).folded = self._folded.copy()
        actual = at_shapes(graph, shapes)
        require_kernels("at these shapes, the model", [actual])
        return actual

    def _new_setting(self, key: _Key) -> Setting:
        actual = self._infer(key)
        graph = actual.graph
        # Of a tensor that only folded nodes read, the shape is enough, if they can still be folded.
        unknown = [
            i for i in self._outputs if i not in graph.outputs and _is_open(actual.tensors[i])
        ]
        if unknown:
            actual.graph = graph = replace(graph, outputs=(*graph.outputs, *unknown))
        as_planned = not unknown and self._fits_the_plan(actual)
        deployment = self._as_planned() if as_planned else self._deploy(actual)
        planned = deployment.schedule.inference
        needed = {i for node in deployment.schedule.assembler.nodes for i in node.operation.reads}
        reads = [
            (i, graph.tensors[i].dtype)
            for i in self._graph.inputs
            if i in needed and planned.tensors[i].data is None
        ]
        results = {}
        fixed = {}
        for index in self._outputs:
            tensor = actual.constant(index)
            # Only a shape may be taken from the CPU when the device computes it too.
            is_computed = index in graph.outputs and planned.tensors[index].data is None
            if tensor.data is not None and (_may_be_a_shape(tensor) or not is_computed):
                fixed[index] = tensor.data
            else:
                results[index] = static(tensor.shape) if is_static(tensor.shape) else None
        writes = [(i, self._state.get(i, i)) for i in graph.outputs if i not in fixed]
        return Setting(deployment, reads, writes, results, fixed)

    def _fits_the_plan(self, actual: ShapeInference) -> bool:
        sizes: dict[Symbolic, int] = {}
        inner = (index for node in self._graph.nodes for index in node.operation.outputs)
        try:
            for index in (*self._graph.inputs, *inner):
                if is_static(shape := actual.tensors[index].shape):
                    check_dims(self._whole.tensors[index], static(shape), sizes)
        except OpError:
            return False
        for index in self._graph.inputs:
            if self._whole.tensors[index].data is not None or index in self._whole.deferred:
                given = actual.tensors[index].data
                if given is None or given.tobytes() != self._whole.constant(index).value.tobytes():
                    return False
        return True

    def _as_planned(self) -> Deployment:
        if self._planned is None:
            inference = copy.copy(self._whole)  # it knows how the dims of the inputs are related
            inference.graph = self._graph
            self._planned = self._deploy(inference)
        return self._planned

    def _deploy(self, inference: ShapeInference) -> Deployment:
        deployment = Deployment(inference, self._link, self._log)
        deployment.prepare()
        self._deployments.add(deployment)
        return deployment


def _with_feeders(nodes: Sequence[Node], constants: Mapping[int, Node]) -> list[Node]:
    """The nodes, and all those that compute the constants that they read, in order."""
    found = set(nodes)
    pending = list(nodes)
    while pending:
        reads = pending.pop().operation.reads
        feeders = {constants[index] for index in reads if index in constants} - found
        found |= feeders
        pending += feeders
    return sorted(found, key=lambda node: node.id)


def _may_be_a_shape(tensor: Operand) -> bool:
    return tensor.dtype.kind == "i" and not tensor.is_quantized and tensor.rank <= 1


def _is_open(tensor: Operand) -> bool:
    """Whether only a run can tell the shapes that follow from this tensor."""
    return tensor.data is None and (_may_be_a_shape(tensor) or not is_static(tensor.shape))


class SubgraphRun:
    """One run for all the groups of a subgraph in one interpreter, so that they share a deadline.

    LiteRT does not say when it starts a subgraph. It runs each group once, in a fixed order.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._current: tuple[NodeSubset, Run] | None = None

    def run_for(self, group: NodeSubset) -> Run:
        if self._current is None or self._current[0] is group:
            self._current = group, Run({}, {}, 0, self._timeout)
        return self._current[1]


class GroupKernel:
    """One group in one interpreter. It keeps no state: variable tensors stay in LiteRT's memory."""

    def __init__(
        self,
        group: NodeSubset,
        used: Callable[[], None],
        failed: Callable[[BaseException], None],
        invocation: SubgraphRun,
    ) -> None:
        self._group = group
        self._used = used
        self._failed = failed
        self._invocation = invocation
        self._setting: Setting | None = None

    def failed(self, error: BaseException) -> None:
        self._failed(error)

    def prepare(self, subgraph: Subgraph) -> None:
        self._setting = None
        self._used()
        setting = self._group.setting(subgraph)
        for index, value in setting.fixed.items():
            subgraph.fix(index, value)
        for index, shape in setting.shapes.items():
            if shape is None:
                subgraph.defer(index)
            else:
                subgraph.resize(index, shape)
        self._setting = setting

    def invoke(self, subgraph: Subgraph) -> None:
        group = self._group
        setting = self._setting
        group.check_open()
        if setting is None:
            raise DelegateError("allocate_tensors() has not succeeded")
        self._used()
        group.latest = setting.deployment
        inputs = {index: subgraph.read(index, dtype) for index, dtype in setting.reads}
        (values,) = setting.deployment.run([inputs], [self._invocation.run_for(group)])
        for index, tensor in setting.writes:
            subgraph.write(tensor, values[index])
