"""Resource variables: state that nodes read and assign through a handle."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from delegate.device.protocol import Reason
from delegate.errors import OpError
from delegate.graph.graph import Node
from delegate.graph.host.base import HostContext, HostOp, as_declared, has_effects
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand


@dataclass(eq=False)
class Variable:
    """What a file tells of one variable. It is complete once every graph has been imported."""

    number: int
    rank: int = 0
    """The highest that is declared for a value assigned to it."""


class _StateAccess(HostOp):
    reason = Reason("state", "state is kept on the host")


class VarHandle(_StateAccess):
    """A handle is an int32 scalar: the variable's number in its model."""

    number: int
    label: str = ""
    """What a file that we write calls the variable."""

    @property
    def has_effects(self) -> bool:
        return False

    def infer(self, env: ShapeEnv) -> Shape:
        return ()

    def run(self, context: HostContext) -> list[Array]:
        return [np.array(self.number, np.int32)]


class ReadVariable(_StateAccess):
    declared: Shape
    candidates: Collection[Variable]
    """The handle's variable, or all of the model's if it comes from another graph."""

    def infer(self, env: ShapeEnv, handle: Operand) -> Shape:
        # As in LiteRT, no shape means the variable's own.
        if not self.declared and len(ranks := {v.rank for v in self.candidates}) == 1:
            return env.unknown_shape(ranks.pop())
        return as_declared(env, self.declared)

    def run(self, context: HostContext, handle: Array) -> list[Array]:
        if (value := context.variables.get(_key(handle))) is None:
            raise OpError("the variable is read before anything is assigned to it")
        return [value]


class AssignVariable(_StateAccess):
    def infer(self, env: ShapeEnv, handle: Operand, value: Operand) -> list[Shape]:
        return []

    def run(self, context: HostContext, handle: Array, value: Array) -> list[Array]:
        context.variables[_key(handle)] = value.copy()  # it may be the caller's own array
        return []


def effect_order(nodes: Iterable[Node]) -> dict[int, list[int]]:
    """For each node with effects, the ids of earlier ones that it must not overtake.

    Accesses to different variables are independent. Any other effect may touch them all.
    """
    variable_of: dict[int, int] = {}
    latest: dict[int, int] = {}
    barrier: list[int] = []
    order = {}
    for node in nodes:
        operation = node.operation
        op = node.operation.definition
        if isinstance(op, VarHandle):
            variable_of.update(dict.fromkeys(operation.outputs, op.number))
        elif isinstance(op, _StateAccess) and operation.reads[0] in variable_of:
            variable = variable_of[operation.reads[0]]
            order[node.id] = [latest[variable]] if variable in latest else barrier
            latest[variable] = node.id
        elif has_effects(node):
            order[node.id] = [*barrier, *latest.values()]
            barrier = [node.id]
            latest = {}
    return order


def _key(handle: Array) -> tuple[str, bytes]:
    return "resource", handle.tobytes()
