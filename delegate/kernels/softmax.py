"""Softmax and its logarithm: in float, in gemmlowp's fixed point, and by tables for int16."""

from functools import cache

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.kernels import fixed_point as fixed
from delegate.kernels import tables
from delegate.kernels.context import BindContext, Kernel
from delegate.kernels.working import centred_range

_VALUES_FOR_A_TABLE = 1024


def in_float(beta: float, axis: int, *, logarithm: bool = False) -> Kernel:
    def bind(ctx: BindContext) -> None:
        x, out = ctx.input(), ctx.output()
        shape = list(x.shape)
        shape[axis] = 1
        per_row = ctx.scratch(shape, out.dtype)
        extreme = np.minimum if beta < 0 else np.maximum
        ctx.call(extreme.reduce, x, axis, None, per_row, True)
        ctx.call(np.subtract, x, per_row, out)
        if beta != 1:
            ctx.call(np.multiply, out, beta, out)
        if logarithm:
            _log_of_sum(ctx, out, axis, per_row)
        else:
            ctx.call(np.exp, out, out)
            ctx.call(np.add.reduce, out, axis, None, per_row, True)
        ctx.call(np.subtract if logarithm else np.divide, out, per_row, out)

    return bind


def _log_of_sum(ctx: BindContext, x: Array, axis: int, out: Array) -> None:
    """log(sum(exp(x))) of rows whose maximum is 0. That term's 1 is kept out of the sum, where it
    would round away all the others of a confident row."""
    exps, ones, count = (ctx.scratch(like.shape, x.dtype) for like in (x, x, out))
    ctx.call(np.exp, x, exps)
    ctx.call(np.floor, exps, ones)
    ctx.call(np.subtract, exps, ones, exps)
    ctx.call(np.add.reduce, ones, axis, None, count, True, -1)
    ctx.call(np.add.reduce, exps, axis, None, out, True)
    ctx.call(np.add, out, count, out)
    ctx.call(np.log1p, out, out)


def exp_table(beta: float, scale: float) -> Array:
    """exp(-beta * scale * d) in Q0.31, for each distance d from a row's maximum."""
    exponents, is_near = _exponents(beta, scale)
    return np.where(is_near, fixed.exp_of_negative(exponents), 0)


def _exponents(beta: float, scale: float) -> tuple[Array, Array]:
    """-beta * scale * d in Q5.26 for each distance d, and whether that format can hold it."""
    multiplier = fixed.Multiplier.of(min(beta * scale * 2**26, fixed.INT32_MAX))
    radius = (31 << 26) >> max(int(multiplier.exponent), 0)
    distances = np.arange(256)
    return multiplier.apply(-np.minimum(distances, radius)), distances <= radius


def in_fixed_point(beta: float, axis: int, x: Operand, out: Operand) -> Kernel:
    """The result fills the output type's whole range, whatever scale the output declares."""
    exps = exp_table(beta, x.quantization.scale)
    addends = fixed.shift_right(exps, 12)  # in Q12.19
    low, high = centred_range(out.type)
    bits = 8 * out.dtype.itemsize

    exp_list, addend_list = exps.tolist(), addends.tolist()

    def steps(exp: fixed.Ints, reciprocal: fixed.Ints, length: fixed.Ints) -> fixed.Ints:
        shift = length + 11 - bits
        return low + ((fixed.high_product(exp, reciprocal) + (1 << (shift - 1))) >> shift)

    def run_short_row(values: Array, result: Array) -> None:
        """A classifier's few scores cost less as Python ints than as a dozen NumPy calls."""
        row = values.tolist()
        top = max(row)
        distances = [int(top - value) for value in row]
        total = sum([addend_list[distance] for distance in distances])
        length = total.bit_length()
        reciprocal = _reciprocal(total, length)
        result[:] = [min(steps(exp_list[d], reciprocal, length), high) for d in distances]

    def run(values: Array, result: Array) -> None:
        distances = (np.maximum.reduce(values, axis, keepdims=True) - values).astype(np.intp)
        sums = np.add.reduce(addends.take(distances), axis, keepdims=True)
        # One row is the usual case, and Python ints are much faster than arrays of one.
        total: fixed.Ints = sums.item() if sums.size == 1 else sums
        length = total.bit_length() if sums.size == 1 else fixed.bit_length(sums)
        result[...] = np.minimum(
            steps(exps.take(distances), _reciprocal(total, length), length), high
        )

    def bind(ctx: BindContext) -> None:
        values, result = ctx.input(), ctx.output()
        if values.size == values.shape[axis] <= 24:
            ctx.call(run_short_row, values.reshape(-1), result.reshape(-1))
        else:
            ctx.call(run, values, result)

    return bind


def _reciprocal(total: fixed.Ints, length: fixed.Ints) -> fixed.Ints:
    """1 / m in Q0.31, where m in [1, 2) is a number of that many bits with its point moved."""
    return fixed.reciprocal_of_one_plus(((total << 32) >> length) - 2**31)


def log_in_fixed_point(beta: float, axis: int, x: Operand) -> Kernel:
    """The result has a scale of 1/16, and the type's highest value for its zero point."""
    exponents, is_near = _exponents(beta, x.quantization.scale)
    exponents = np.where(is_near, exponents, -(2**31))
    addends = fixed.shift_right(exp_table(beta, x.quantization.scale), 12)

    def run(values: Array, result: Array) -> None:
        distances = (values.max(axis, keepdims=True) - values).astype(np.intp)
        logs = _logarithm(addends[distances].sum(axis, keepdims=True))
        result[...] = np.clip(fixed.shift_right(exponents[distances] - logs, 22), -255, 0)

    return lambda ctx: ctx.call(run, ctx.input(), ctx.output())


def _logarithm(z: Array) -> Array:
    """log(z) in Q5.26 for z >= 1 in Q12.19, by LiteRT's rational approximation."""
    times = fixed.high_product
    log_two, root_half, centre = (round(c * 2**31) for c in (np.log(2), 0.5**0.5, 0.5**0.25))
    root = 2**0.25
    top_cubic, low_square, low_constant, low_linear = (
        round(c * 2**31) for c in (11 / 240 * root, root / 20, 2 / root - root, root / 4)
    )
    excess = np.maximum(fixed.bit_length(z) - 31, 0)  # such a sum would overflow in LiteRT
    z = z >> excess
    # z = r * 2**power, where power is an odd number of quarters and r is near 2**-0.25.
    length, reduced_length = fixed.bit_length(z), fixed.bit_length(times(z, root_half))
    r = np.minimum(times(z << (31 - length), root_half) << 1, z << (31 - reduced_length))
    r = fixed.saturate(r)
    power = (np.maximum(4 * length - 79, 4 * reduced_length - 77) + 4 * excess) << 23  # in Q6.25
    middle, q = (r + centre + 1) >> 1, 2 * (r - centre)
    square = times(q, q)
    numerator = times(q, r) + times(times(q, square), top_cubic)
    less_one = times(middle, low_constant + q + times(low_square, square)) + times(low_linear, q)
    rest = times(fixed.shift_right(numerator, 6), fixed.reciprocal_of_one_plus(less_one))
    return np.asarray((times(power, log_two) + rest) << 1)


@cache
def int16_exp_table() -> Array:
    """exp(x) in Q0.15, where the int16 range stands for x from -10 to 0."""
    return tables.fill_int16(tables.rounded_once(np.exp), 10 / 65535, 32767, 2 / 65535, 0)


@cache
def int16_reciprocal_table() -> Array:
    """1 / (1 + x) in Q0.15, where the int16 range stands for x from 0 to 1."""
    # LiteRT fills this table in float64, and float32 values would move two of its samples.
    return tables.fill_int16(
        lambda x: 1 / (1 + x.astype(np.float64)), 1 / 65535, -32768, 2 / 65535, 0
    )


def int16_input_multiplier(beta: float, scale: float) -> fixed.Multiplier:
    """Takes a difference of two inputs to the scale of the exp table's input."""
    return fixed.Multiplier.of(beta * scale / (10 / 65535))


def by_int16_tables(beta: float, axis: int, x: Operand) -> Kernel:
    """The result has a scale of 2**-15."""
    multiplier = int16_input_multiplier(beta, x.quantization.scale)

    def exps_at(distances: Array) -> Array:
        gaps = multiplier.apply(-distances)
        return tables.look_up_int16(int16_exp_table(), fixed.saturate(gaps + 32767, 16))

    @cache
    def all_exps() -> Array:
        return exps_at(np.arange(2**16)).astype(np.float64)

    def run(values: Array, result: Array) -> None:
        distances = (values.max(axis, keepdims=True) - values).astype(np.intp)
        if distances.size < _VALUES_FOR_A_TABLE:
            exps = exps_at(distances).astype(np.float64)
        else:
            exps = all_exps().take(distances)
        sums = exps.sum(axis, keepdims=True).astype(np.int64)
        length = fixed.bit_length(sums)
        mantissas = (((sums << 18) >> length) + 1) >> 1  # from 2**16 to 2**17
        reciprocals = tables.look_up_int16(
            int16_reciprocal_table(), fixed.saturate(mantissas - 3 * 2**15, 16)
        )
        # A rounding shift of the products, which are not negative and which float64 holds.
        exps *= np.ldexp(reciprocals, 1 - length)
        exps += 0.5
        np.minimum(np.floor(exps, exps), 32767, out=result)

    return lambda ctx: ctx.call(run, ctx.input(), ctx.output())
