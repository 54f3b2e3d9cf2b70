"""What the tests of lowerings share: a device with traits, and a run that is held to LiteRT."""

from dataclasses import replace

import numpy as np

from delegate import Delegate, Session
from tests.planner.devices import Picky
from tests.support.litert import LiteRt


class WithTraits(Picky):
    def __init__(self, refuses=lambda model, operation: False, **traits):
        super().__init__(refuses)
        self.traits = traits

    def info(self):
        return replace(super().info(), **self.traits)


def has_signed(model, operation):
    indices = (*operation.reads, *operation.outputs)
    return any(model.operands[i].type.kind == "qint8" for i in indices)


def lacks_bias(operation):
    is_layer = operation.op in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
    return is_layer and (*operation.inputs, None)[2] is None


def run(model, device, inputs, **options):
    """The plan and the results, with every node on the device."""
    with Session(model, Delegate(device, require_full=True, **options)) as session:
        return session.plan, list(session.run(inputs).values())


def assert_exact(model, device, inputs, lowering):
    """Bit-equal to the CPU path, and so to LiteRT but for the last bits of a float."""
    plan, results = run(model, device, inputs)
    node = plan.nodes[-1]
    assert (node.lowering, node.exact, node.note) == (lowering, True, None)
    on_cpu, wanted = Session(model).run(inputs).values(), LiteRt(model).run(inputs)
    for got, own, other in zip(results, on_cpu, wanted, strict=True):
        np.testing.assert_array_equal(got, own, strict=True)
        slack = 1e-5 * np.abs(other).max(initial=0) if other.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, other, rtol=0, atol=slack)
    return plan


def steps_apart(a, b):
    return int(np.abs(a.astype(np.int64) - b).max(initial=0))


def ops(plan):
    return [op.op for partition in plan.partitions for op in partition.operations]
