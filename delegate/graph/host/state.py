"""Variables that have a first value. All of a run sees the old value, and the next run the new."""

from dataclasses import field

from delegate.device.protocol import Reason
from delegate.graph.host.base import HostContext, HostOp
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand


class _Access(HostOp):
    reason = Reason("state", "state is kept on the host")

    variable: str
    initial: Array = field(compare=False, repr=False)


class Recall(_Access):
    def infer(self, env: ShapeEnv) -> Shape:
        return tuple(self.initial.shape)

    def run(self, context: HostContext) -> list[Array]:
        return [context.variables.get(("state", self.variable), self.initial)]


class Update(_Access):
    def infer(self, env: ShapeEnv, value: Operand) -> Shape:
        env.same_shape(value.shape, self.initial.shape, "the shapes of the value and the variable")
        return tuple(self.initial.shape)

    def run(self, context: HostContext, value: Array) -> list[Array]:
        context.variables["state", self.variable] = kept = value.copy()
        return [kept]
