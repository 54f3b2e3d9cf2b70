"""How much error of its own a node may have, by the numerics contract and by the plan.

Each node's `tolerance` has its `steps`, `relative` and `reason`. A NaN, an infinity or a shape that
differs from the reference's always diverges.

- An exact node may be off by 2e-4 of the peak in floats, and not at all in integers.
- One that is computed in float16 gets 1e-2 of the peak, and in 8 or 16 bits at least 1 step.
- A fused ONNX group gets 1 step. So does a node from floats to 8 or 16 bits, against another
  runtime.
- A lowering that the plan marks inexact gets 1 step if it costs any.
- A device that declares other rounding gets the steps that it costs: 1, or more in an LSTM.
- A hybrid gets what it costs, up to 0.1 of the peak, on top of those.
- On a device that states a `tolerance`, a node gets that on top, for each of its operations that
  computes. An own error starts from equal inputs, so what a node inherits does not count.

In the tensors that an output is put together from, each part is allowed the same share of its own
size, so that a detector's boxes do not hide an error in its scores.

*What it costs* is measured: the emitted operations are computed in this process, by the declared
rounding and on the same inputs. So a hybrid node that is 1% from the CPU's by design is still
blamed for 3%. A node whose lowering changes its results is marked `inexact`, and the summary names
the worst even when all are within tolerance. `--tolerance 0` finds the first node that differs at
all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.device.protocol import DeviceTolerance
from delegate.device.tolerance import allowed_steps
from delegate.graph.fragment import Fragment
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.numerics import Numerics
from delegate.ir.tensors import Operand
from delegate.ops.base import Movement
from delegate.reports.comparing.differences import Tolerance
from delegate.reports.comparing.tally import Tally

FLOAT32 = 2e-4
FLOAT16 = 1e-2
MOST_HYBRID = 0.1
"""Shares of the reference's peak."""


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What can make a sound node differ from the reference."""

    numerics: Numerics
    """The arithmetic that runs it."""
    note: str | None
    """How its lowering is inexact, if it is."""
    is_hybrid: bool
    """Whether it has a float input and quantized weights, which leaves its arithmetic open."""
    is_fused: bool
    reads_floats: bool
    has_float16: bool
    """Whether the model itself gives it a float16 operand."""
    is_outside: bool
    """Whether the reference is another runtime."""
    stated_steps: int = 0
    stated_relative: float = 0
    """What the device's stated tolerance comes to for this node."""

    @property
    def planned(self) -> str | None:
        """Why the plan foresees a difference whose size only running it can tell."""
        if self.note or self.numerics.rounding == "reference":
            return self.note
        return f"the device uses {self.numerics.rounding} rounding"


def with_stated(
    case: Circumstances, stated: DeviceTolerance, fragment: Fragment, outputs: Sequence[Operand]
) -> Circumstances:
    """The circumstances of a node that runs as `fragment` on a device with that tolerance."""
    count = max(sum(map(_computes, fragment.steps)), 1)
    steps = max((allowed_steps(stated, output.dtype) for output in outputs), default=0)
    has_floats = any(output.dtype.kind in "fc" for output in outputs)
    relative = float(stated.relative) if has_floats else 0
    return replace(case, stated_steps=count * steps, stated_relative=count * relative)


def _computes(step: Operation[Value]) -> bool:
    op = step.definition
    return not (isinstance(op, Movement) or op.moves_data or op.storage == "view")


def tolerance(own: Tally, planned: Tally, given: float | None, case: Circumstances) -> Tolerance:
    """`planned` is the error of the node's emitted operations, computed here as planned."""
    reasons = []
    if given is not None:
        steps = int(given if given >= 1 else given * own.peak_steps)
        relative = given
        reasons.append("as given")
    else:
        steps = 0
        relative = FLOAT32
        has_floats = case.reads_floats or own.float_relative is not None
        if case.has_float16 or (case.numerics.half and has_floats):
            steps = max(int(FLOAT16 * own.peak_steps), 1 if own.narrow else 0)
            relative = FLOAT16
            reasons.append("it computes in float16")
        elif own.narrow and case.is_fused:
            steps = 1
            reasons.append("a fused operation rounds once")
        elif own.narrow and case.reads_floats and case.is_outside:
            steps = 1
            reasons.append("a tie may round the other way")
        if case.planned and (planned.steps or planned.float_relative):
            # However much a rewrite costs, that earns it no more than a step.
            cost = planned.steps or 0
            steps = max(steps, min(cost, 1) if case.note else cost)
            if case.is_hybrid:
                relative += min(planned.float_error, MOST_HYBRID)
            reasons.append(case.planned)
        if case.stated_steps or case.stated_relative:
            steps += case.stated_steps
            relative += case.stated_relative
            reasons.append("the device states its tolerance")
    plain = "integer arithmetic is exact" if own.float_relative is None else "float32 rounding"
    return Tolerance(
        steps=None if own.steps is None else int(steps),
        relative=None if own.float_relative is None else relative,
        reason="; ".join(reasons) or plain,
    )


def exceeds(own: Tally, allowed: Tolerance) -> bool:
    return (
        bool(own.nans or own.infinities or not own.same_shape)
        or (own.steps or 0) > (allowed.steps or 0)
        or own.float_error > (allowed.relative or 0)
    )
