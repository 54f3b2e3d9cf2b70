"""SVDF: each filter takes a feature of the input, and weighs the latest values of that feature."""

from dataclasses import dataclass

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array, Operand
from delegate.kernels.clamp import ACTIVATIONS, UNBOUNDED, working_bounds
from delegate.kernels.context import BindContext, Kernel
from delegate.kernels.dynamic import Rule
from delegate.kernels.fixed_point import Multiplier, round_half_away, saturate
from delegate.kernels.integer_lstm import rescaled_product
from delegate.kernels.recurrence import (
    FUNCTIONS,
    CellActivation,
    Function,
    clip,
    product,
    real_values,
)
from delegate.kernels.working import centred_range


@dataclass(frozen=True)
class Filters:
    features: Operand
    time: Operand
    bias: Operand | None
    rank: int
    shift_after: bool

    def in_float(self, activation: CellActivation, rule: Rule) -> Kernel:
        bias = real_values(self.bias) if self.bias else 0
        activate = FUNCTIONS[activation]
        extract = product([self.features], rule)
        return self._kernel(extract, real_values(self.time), lambda sums: activate(sums + bias))

    def in_integers(
        self,
        x: Operand,
        state: Operand,
        out: Operand,
        activation: CellActivation,
        rounding: Rounding,
    ) -> Kernel:
        state_scale, out_scale = state.quantization.scale, out.quantization.scale
        extract = rescaled_product([self.features], x.quantization.scale, [state_scale], rounding)
        sum_scale = state_scale * self.time.quantization.scale
        rule = Multiplier.of(np.float32(state_scale) * self.time.quantization.scale / out_scale)
        bias = self.bias.value if self.bias else 0
        activate = FUNCTIONS[activation]
        state_range = centred_range(state.type)
        bounds = working_bounds(ACTIVATIONS.get(activation, UNBOUNDED), out)

        def finish(sums: Array) -> Array:
            sums = sums + bias
            steps = round_half_away(activate(sums * sum_scale) / out_scale)
            if activation in ACTIVATIONS:  # LiteRT's rule, for the sums that its 32 bits hold
                narrow = saturate(sums.astype(np.int64))
                steps = np.where(narrow == sums, rule.apply(narrow, rounding), steps)
            return clip(steps, *bounds)

        time = self.time.value.astype(np.float64)
        return self._kernel(lambda rows: clip(extract(rows), *state_range), time, finish)

    def _kernel(self, extract: Function, time: Array, finish: Function) -> Kernel:
        filters, memory = time.shape
        by_unit = time.reshape(filters // self.rank, self.rank * memory)
        shift_after = self.shift_after

        def run(x: Array, state: Array, new_state: Array, out: Array) -> None:
            new_state[..., :-1] = state[..., :-1] if shift_after else state[..., 1:]
            new_state[..., -1] = extract(x)
            out[...] = finish(np.vecdot(new_state.reshape(len(x), *by_unit.shape), by_unit))
            if shift_after:
                new_state[..., :-1], new_state[..., -1] = new_state[..., 1:], 0

        def bind(ctx: BindContext) -> None:
            x = ctx.input()
            state, new_state = (
                s.reshape(len(x), filters, memory) for s in (ctx.input(4), ctx.output(1))
            )
            ctx.call(run, x, state, new_state, ctx.output())

        return bind
