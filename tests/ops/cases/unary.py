"""Cases for functions of one tensor. A quantized one is given every value that it can take."""

import numpy as np

from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, Q16, case

HALF = ("float16",)
SIGNED = ("qint8", "qint16")
PLAIN = (*FLOAT, *HALF, *BOOL, *INDEX, "float64", "int8", "uint8", "int16", "uint16", "uint32")


def _every_value(draw, kind, least=None):
    limits = np.iinfo(kind["dtype"])
    values = np.arange(limits.min if least is None else least, limits.max + 1)
    return draw.input([values.size], kind, values)


@case("ABS NEG SIGN SQUARE SQRT RSQRT LOG EXP SIN COS ZEROS_LIKE", FLOAT)
@case("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU HARD_SWISH LOGISTIC TANH", FLOAT)
@case("NEG SIN COS LOGISTIC TANH", HALF, tolerance=2e-3)
@case("ABS", ("int16", "int32"))
@case("NEG", ("int8", "int16", *INDEX))
@case("SIGN", ("float64", "int32"))
@case("ZEROS_LIKE", INDEX)
def function(draw):
    shape = draw.shape((0, 5))
    return draw.emit(draw.input(shape, values=draw.values(shape, draw.kind) * draw.pick(1, 4)))


@case("FLOOR CEIL ROUND", FLOAT)
@case("FLOOR ROUND", HALF)
def rounding(draw):
    return draw.emit(draw.input([60], values=draw.rng.integers(-40, 40, 60) / 4))


@case("RELU RELU6", Q8 + Q16)
@case("RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", Q8)
@case("ABS", SIGNED)
@case("ELU", ("qint8",))
def rescaling(draw):
    kind = draw.type()
    return draw.emit(_every_value(draw, kind), **draw.pick(kind, draw.type()))


@case("NEG", SIGNED)
def symmetric(draw):
    kind = draw.type() | {"zero_point": 0}
    return draw.emit(_every_value(draw, kind, -np.iinfo(kind["dtype"]).max))


@case("SQRT RSQRT", SIGNED)
def root(draw):
    kind = draw.type()
    return draw.emit(_every_value(draw, kind, kind["zero_point"]), **draw.type(reach=4))


@case("LOG EXP", SIGNED)
def table(draw):
    return draw.emit(_every_value(draw, draw.type(reach=2)), **draw.type())


@case("LOGISTIC TANH", Q8 + Q16)
def squashing(draw):
    out = draw.type(reach=1)
    if draw.kind == "qint16":
        out["scale"] = 2**-15
    elif draw.op == "LOGISTIC":
        out |= {"scale": 2**-8, "zero_point": np.iinfo(out["dtype"]).min}
    return draw.emit(_every_value(draw, draw.type(reach=draw.pick(None, 8, 16))), **out)


@case("LEAKY_RELU", FLOAT + Q8 + Q16)
@case("GELU", FLOAT + Q8)  # in int16 it depends on the C library, and has a test of its own
def with_an_option(draw):
    x = _every_value(draw, draw.type()) if draw.quantized else draw.input([draw.int(1, 4), 50])
    if draw.op == "GELU":
        return draw.emit(x, approximate=draw.flag(), **draw.type())
    return draw.emit(x, alpha=draw.pick(0.0, 0.5, draw.rng.uniform(-2, 2)), **draw.type())


@case("PRELU", FLOAT + Q8 + Q16)
def prelu(draw):
    shape = draw.shape((1, 4), (1, 12))
    slopes = [draw.pick(1, dim) for dim in shape[draw.int(0, len(shape)) :]]
    kind = draw.type("qint8" if draw.kind == "qint16" else None, reach=1)
    return draw.emit(draw.input(shape), draw.either(slopes, kind), **draw.type())


@case("COMPLEX_ABS REAL IMAG", ("complex64", "complex128"))
def complex_part(draw):
    shape = draw.shape((0, 3))
    values = draw.values(shape, "float64") + 1j * draw.values(shape, "float64")
    return draw.emit(draw.input(shape, values=values))


@case("CAST", (*PLAIN, *Q8, "complex64"), tolerance=0)
def cast(draw):
    values = draw.values([40], "float32" if draw.kind == "complex64" else draw.type()["dtype"])
    if values.dtype.kind == "f":
        values = np.append(values * 200, [0, -0.9, 0.9, 255.5, 60000, -60000])
    elif values.itemsize > 2:
        values = draw.rng.integers(-(2**40), 2**40, 40) >> draw.rng.integers(0, 40, 40)
    x = draw.input([values.size], values=values)
    return [draw.emit(x, **draw.type(kind)) for kind in (*PLAIN, *Q8, "complex64")]


@case("CAST", FLOAT)
def cast_out_of_range(draw):
    x = draw.input([7], values=[np.nan, np.inf, -np.inf, 2**31, -(2**31), 2**63, -1e30])
    return [draw.emit(x, dtype=dtype) for dtype in ("int8", "uint8", "uint32", *INDEX, *BOOL)]
