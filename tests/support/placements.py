"""Reads plans, and checks that a device's results keep what its plan promises."""

from collections import Counter

from delegate import Session, reports
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of
from tests.support.data import tflite_path
from tests.support.litert import assert_all_close
from tests.support.models import tolerance


def left_on_the_cpu(plan):
    """The main graph's ops that the device does not get, under the schema's names for them."""
    return Counter(
        node.op.removeprefix("CUSTOM:")
        for node in plan.nodes
        if node.subgraph == 0 and node.placement not in ("device", "folded")
    )


def differences(real, imitation, paths):
    """The number of nodes that compute, and those of them that the two place differently."""
    count, wrong = 0, Counter()
    for path in paths:
        for a, b in zip(
            *(reports.explain(path, npu).plan.nodes for npu in (real, imitation)), strict=True
        ):
            count += a.placement != "folded"
            if a.placement != b.placement:
                wrong[a.op, (*a.reasons, *b.reasons)[0].message[:100]] += 1
    return count, wrong


def is_exact(plan):
    """Whether the plan promises the CPU path's results."""
    arithmetic = (plan.float_precision, plan.rounding) == ("float32", "reference")
    return not plan.partitions or (arithmetic and all(node.exact for node in plan.nodes))


def on_the_cpu(name):
    with Session(tflite_path(name)) as session:
        inputs = random_inputs(engine_of(session).planning, 0)
        return inputs, list(session.run(inputs).values())


def check(name, npu, inputs, wanted):
    """Gives the plan, and raises AssertionError if the results break its promise."""
    with Session(tflite_path(name), npu) as session:
        got = session.run(inputs)
        assert not session.fallbacks
        assert [x.dtype for x in got.values()] == [x.dtype for x in wanted]
        if is_exact(session.plan):
            assert_all_close(got, wanted, tolerance(name))
        return session.plan
