"""Shape inference and constant folding: every tensor's type, for given shapes of the inputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from delegate.errors import OpError, TooLargeError, UnsupportedError
from delegate.graph.allowance import Allowance, OverdrawnError
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decomposition
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Node
from delegate.graph.host.base import HostOp, RankInDoubtError, callees_of
from delegate.graph.memo import memo
from delegate.graph.value import Value, relabelled
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand, TensorType, check_shape
from delegate.ops.base import MOST_TRACED, Op, UnknownOp
from delegate.ops.names import own_ops
from delegate.ops.quantization import Dequantize
from delegate.runtime import evaluate
from delegate.runtime.budget import expected_bytes
from delegate.text import quoted

_MOST_TRIALS = 16
"""How often one pass may try the rest of the graph to settle a rank."""
_UNCOUNTED_BYTES = 2**27
"""Before more than this is folded, a pass of its own counts what the whole graph would fold."""
_COUNTING_BYTES = 2**16
"""That pass computes no larger constant."""


class ShapeInference:
    """What one pass over a graph has found. `of` and `solved` make the pass.

    Without `fold`, nothing is computed but shapes: a cheap check of a run's input shapes.
    With `counting` too, the pass only adds up the sizes of the constants that it would compute.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[int, Shape],
        *,
        fold: bool = True,
        assumed: Mapping[int, int] | None = None,
        counting: bool = False,
    ) -> None:
        self.graph = graph
        self._memo = memo(graph)
        self.tensors = [
            self._memo.arguments.get(i, tensor) for i, tensor in enumerate(graph.tensors)
        ]
        """With inferred shapes, and with data where it is known."""
        self.unsupported: dict[int, str] = {}
        """Why there is no kernel, by node id."""
        self.untyped: dict[int, str] = {}
        """Nodes whose operands make no sense without an unsupported one, and that node."""
        self.folded: set[int] = set()
        self.deferred: dict[int, Node] = {}
        """By output tensor, each DEQUANTIZE of a constant. A device may run those."""
        self.decomposed: dict[int, Fragment | None] = {}
        """By id, the operations of each node that is a Decomposition. Without `fold`, None."""
        self.dequantized: dict[int, list[TensorType]] = {}
        """The types of the constants that each of those dequantizes, by node id."""
        self.unknown_types: dict[int, str] = {}
        """The tensors whose types are not known at all, and the unsupported node at fault."""
        if cause := self._memo.untyped_by:
            self.unknown_types = dict.fromkeys(graph.undeclared.intersection(graph.inputs), cause)
        self._fold = fold
        self._shapes = shapes
        self._assumed = dict(assumed or {})
        """By node id, the candidate that is taken where an output's rank is in doubt."""
        self._trials = 0 if assumed else _MOST_TRIALS
        self._traced: dict[int, Operand] = {}
        """Small integer tensors whose values are known as symbolic dims."""
        self._pure = {i for i, tensor in enumerate(self.tensors) if tensor.data is not None}
        """The tensors that depend on the file's constants alone, and not on any shape."""
        self._allowance = Allowance(expected_bytes(self.tensors[i] for i in self._pure))
        self._counting = self._counted = counting
        self._called: set[Graph] = set()
        self._suspect = dict(self.unknown_types)
        """The tensors that follow an unsupported node, and that node."""
        self._sizes: dict[str, Dim] = {}
        self._dim_sizes: dict[Dim, Dim] = {}
        self._planned: dict[Shape, tuple[int, ...] | None] = {}
        self._set_input_shapes(shapes)
        self._env = ShapeEnv(self._unknown_input_dims())

    def _set_input_shapes(self, shapes: Mapping[int, Shape]) -> None:
        for index, shape in shapes.items():
            tensor = self.tensors[index]
            try:
                check_shape(shape, tensor.dtype)
            except OpError as error:
                raise type(error)(f"input {quoted(tensor.name)}: {error}") from None
            self.tensors[index] = Operand(tensor.type.with_shape(shape), tensor.data, tensor.name)

    def _unknown_input_dims(self) -> list[str]:
        """Their names, in the order in which they first appear."""
        input_dims = (dim for index in self.graph.inputs for dim in self.tensors[index].shape)
        return list(dict.fromkeys(name for dim in input_dims for name in sorted(dims.symbols(dim))))

    @classmethod
    def of(
        cls, graph: Graph, shapes: Mapping[int, Shape], *, fold: bool = True
    ) -> "ShapeInference":
        """Raises OpError, naming the node, where operands do not fit together."""
        return cls(graph, shapes, fold=fold).run()

    def run(self) -> "ShapeInference":
        for node in self.graph.nodes:
            try:
                self._visit(node)
            except OverdrawnError:  # no one node is at fault
                raise
            except OpError as error:
                raise type(error)(f"{node}: {error}") from None
            except MemoryError:
                raise TooLargeError(f"{node}: there is not enough memory") from None
        if self._fold:
            self._memo.folded_bytes = self._allowance.spent
        return self

    @classmethod
    def solved(cls, graph: Graph, shapes: Mapping[int, Shape]) -> "ShapeInference":
        """Repeats the pass until the inputs' shapes say all that the graph forces on them."""
        inference = cls.of(graph, {i: graph.tensors[i].shape for i in graph.inputs} | dict(shapes))
        while solved := inference.forced_dims:
            current = {i: inference.tensors[i].shape for i in graph.inputs}
            inference = cls.of(
                graph, {i: tuple(dims.substitute(d, solved) for d in s) for i, s in current.items()}
            )
        return inference

    @property
    def forced_dims(self) -> Mapping[str, Dim]:
        """What the graph's shape rules demand of the inputs' unknown dims."""
        return self._env.solved

    def input_shapes(self, sizes: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
        """The shape of each input, for these values of the unknowns."""
        return {
            i: dims.static(dims.substitute(dim, sizes) for dim in self.tensors[i].shape)
            for i in self.graph.inputs
        }

    def plan_for(self, sizes: Mapping[str, int]) -> None:
        """Gives each symbolic tensor its planned shape, for these values of the unknowns."""
        self._sizes = dict(sizes)
        self._dim_sizes = {}
        self._planned = {}
        if any(not dims.symbols(d) <= sizes.keys() for t in self.tensors for d in t.shape):
            # A long expression has become a bare name, whose value only the shape rules can tell.
            with suppress(OpError):
                sized = ShapeInference.of(self.graph, self.input_shapes(sizes), fold=False)
                for tensor, other in zip(self.tensors, sized.tensors, strict=True):
                    pairs = zip(tensor.shape, other.shape, strict=False)
                    self._dim_sizes.update((d, e) for d, e in pairs if isinstance(e, int))
        self.tensors = [self.planned(tensor) for tensor in self.tensors]

    def planned(self, operand: Operand) -> Operand:
        shape = operand.shape
        if dims.is_static(shape):
            return operand
        if shape not in self._planned:
            self._planned[shape] = None
            with suppress(OpError, ZeroDivisionError):  # a stored shape need not be a valid one
                sized = tuple(
                    dims.substitute(self._dim_sizes.get(d, d), self._sizes) for d in shape
                )
                check_shape(sized, operand.dtype)
                self._planned[shape] = dims.static(sized) if dims.is_static(sized) else None
        return replace(operand, planned_shape=self._planned[shape])

    def constant(self, index: int) -> Operand:
        """A tensor, with its data if it has any. A deferred DEQUANTIZE is computed now."""
        tensor = self.tensors[index]
        if node := self.deferred.get(index):
            return replace(tensor, data=self._evaluate(node)[0])
        return tensor

    def fragment(self, node: Node) -> Fragment:
        """The node before any lowering: its own op, or the operations that it decomposes into."""
        operation = node.operation
        tensors = self.tensors
        if fragment := self.decomposed.get(node.id):
            return fragment.with_values(self.planned_value)
        inputs = tuple(None if i is None else Value(i, tensors[i]) for i in operation.inputs)
        outputs = tuple(Value(i, tensors[i]) for i in operation.outputs)
        return Fragment(frozenset([node.id]), (Operation(operation.definition, inputs, outputs),))

    def ops(self, node: Node) -> list[Op]:
        """The ops that the node decomposes into, or else its own."""
        fragment = self.decomposed.get(node.id)
        return (
            [step.definition for step in fragment.steps]
            if fragment
            else [node.operation.definition]
        )

    def planned_value(self, x: Value) -> Value:
        if isinstance(x.key, int):
            return Value(x.key, relabelled(self.tensors[x.key], x.type.quantization))
        return Value(x.key, self.planned(x.operand))

    def own_ops(self, node: Node) -> tuple[str, ...]:
        """Our names for the node's op."""
        if fragment := self.decomposed.get(node.id):
            return own_ops(node.op, (step.op for step in fragment.steps))
        op = node.operation.definition
        return () if isinstance(op, HostOp | Decomposition | UnknownOp) else (op.name,)

    def origin(self, shape: Shape) -> Node | None:
        """The first node at which one of these dims came to depend on data."""
        origins = self._env.origins
        ids = [origins[name] for dim in shape for name in dims.symbols(dim) if name in origins]
        return self.graph.node(min(ids)) if ids else None

    def _visit(self, node: Node) -> None:
        operation = node.operation
        op = node.operation.definition
        inputs = [
            None if i is None else self._traced.get(i, self.tensors[i]) for i in operation.inputs
        ]
        declared = [self.graph.tensors[index] for index in operation.outputs]
        self._env.enter(node.id, declared)
        suspect = next((self._suspect[i] for i in operation.reads if i in self._suspect), None)
        results = declared
        try:
            results = self._results(node, inputs, declared)
        except (OpError, UnsupportedError) as error:
            if isinstance(error, UnsupportedError):
                suspect = str(node)
                self.unsupported[node.id] = str(error)
            elif suspect is None or isinstance(error, OverdrawnError):
                raise
            else:  # the shapes after an unsupported node are the file's, and may be placeholders
                self.untyped[node.id] = suspect
                for callee in callees_of(node):
                    memo(callee).untyped_by = suspect
            hidden = self.graph.undeclared.intersection(operation.outputs)
            self.unknown_types.update(dict.fromkeys(hidden, suspect))
        for index, result in zip(operation.outputs, results, strict=True):
            if result.data is not None and result.data.dtype == object:
                self._traced[index] = result
                result = replace(result, data=None)
            self.tensors[index] = result
            if suspect:
                self._suspect[index] = suspect
        if results is not declared and not isinstance(op, HostOp):
            self._try_to_fold(node)
        for callee in set(callees_of(node)) - self._called:
            self._called.add(callee)
            self._allowance.spend(memo(callee).folded_bytes)

    def _spend(self, size: int) -> None:
        self._allowance.spend(size)
        if self._allowance.spent > _UNCOUNTED_BYTES and not self._counted:
            self._counted = True
            try:
                ShapeInference(self.graph, self._shapes, fold=False, counting=True).run()
            except OverdrawnError:
                raise
            except OpError:
                pass  # a real error recurs in this pass, and the rest come from skipped constants

    def _results(
        self, node: Node, inputs: Sequence[Operand | None], declared: Sequence[Operand]
    ) -> list[Operand]:
        op = node.operation.definition
        if not isinstance(op, UnknownOp) and any(
            i in self.unknown_types for i in node.operation.reads
        ):
            raise OpError("the types of its inputs are not known")
        if isinstance(op, Decomposition):
            return self._decompose(node, op, inputs)
        if self._counting and isinstance(op, HostOp):
            raise UnsupportedError("a counting pass computes too few constants to enter its graphs")
        if refusal := op.refusal(inputs, declared):
            raise UnsupportedError(refusal)
        if isinstance(op, HostOp):
            pure = {at for at, index in enumerate(node.operation.inputs) if index in self._pure}
            op.introduce(inputs, pure)
        try:
            return op.results(self._env, inputs, declared)
        except RankInDoubtError as doubt:
            return doubt.candidates[self._only_choice(node, doubt)]

    def _decompose(
        self, node: Node, op: Decomposition, inputs: Sequence[Operand | None]
    ) -> list[Operand]:
        pairs = zip(node.operation.inputs, inputs, strict=True)
        given = tuple(x and Value(i, x, stable=i in self._pure) for i, x in pairs)
        declared = tuple(Value(i, self.graph.tensors[i]) for i in node.operation.outputs)
        may_fold = self._fold or self._pure.issuperset(node.operation.reads)
        most_bytes = _COUNTING_BYTES if self._counting else math.inf

        def is_wanted(x: Operand) -> bool:
            return x.expected_size <= MOST_TRACED or (
                may_fold and expected_bytes([x]) <= most_bytes
            )

        emit: Builder
        with Builder(
            [node.id],
            Operation(op, given, declared),
            self._env,
            scope=node.id,
            computed=self._memo.derived.get(node.id),
            spend=self._spend,
        ) as emit:
            result = op.apply(emit, is_wanted, operations=self._fold)
        self.decomposed[node.id] = result.fragment
        self.dequantized[node.id] = result.dequantized
        if self._fold:
            self._memo.derived[node.id] = result.constants
        return result.outputs

    def _only_choice(self, node: Node, doubt: RankInDoubtError) -> int:
        """The one candidate that the rest of the graph can take. With any other, a run fails."""
        if node.id not in self._assumed and self._trials:
            self._trials -= 1
            fitting = []
            for choice in range(len(doubt.candidates)):
                with suppress(OpError):
                    assumed = self._assumed | {node.id: choice}
                    ShapeInference(self.graph, self._shapes, fold=False, assumed=assumed).run()
                    fitting.append(choice)
            if len(fitting) < len(doubt.candidates):
                self._assumed[node.id] = min(fitting, default=0)
        if node.id not in self._assumed:
            raise doubt
        return self._assumed[node.id]

    def _try_to_fold(self, node: Node) -> None:
        operation = node.operation
        if all(self.tensors[index].data is not None for index in operation.outputs):
            self.folded.add(node.id)
        elif node.id in self.decomposed or not all(
            self.tensors[i].data is not None or i in self.deferred for i in operation.reads
        ):
            return
        elif not self._fold:
            self._spend(expected_bytes(self.tensors[i] for i in operation.outputs))
            return
        elif (
            isinstance(operation.definition, Dequantize)
            and self.tensors[operation.reads[0]].data is not None
        ):
            self.deferred[operation.outputs[0]] = node
        else:
            self._spend(expected_bytes(self.tensors[i] for i in operation.outputs))
            self.folded.add(node.id)
            for index, data in zip(operation.outputs, self._evaluate(node), strict=True):
                tensor = self.tensors[index]
                self.tensors[index] = Operand.constant(data, tensor.type.quantization, tensor.name)
        if self._pure.issuperset(operation.reads):
            self._pure.update(operation.outputs)

    def _evaluate(self, node: Node) -> list[Array]:
        if node.id in self._memo.folded:
            return self._memo.folded[node.id]
        operation = node.operation
        inputs = [None if index is None else self.constant(index) for index in operation.inputs]
        results = evaluate(
            operation.definition, inputs, [self.tensors[i] for i in operation.outputs]
        )
        for data in results:
            data.flags.writeable = False
        if self._pure.issuperset(operation.reads):  # then it is the same at every shape
            self._memo.folded[node.id] = results
        return results
