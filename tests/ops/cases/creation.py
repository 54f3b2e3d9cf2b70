"""Cases for ops that make a tensor from a few values, or list what a tensor holds."""

from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, Q16, case


@case("FILL", FLOAT + INDEX + Q16 + BOOL + ("qint8", "float16"))
def fill(draw):
    shape = draw.shape()
    return draw.emit(draw.constant([len(shape)], draw.pick(*INDEX), shape), draw.input([]))


@case("RANGE", FLOAT + INDEX)
def count(draw):
    unit = draw.pick(0.1, 0.25, 1.7) if draw.kind in FLOAT else 1
    start, step = draw.int(-9, 9), draw.pick(1, 2, 3, -1, -4)
    limit = start + draw.int(1, 40) * (1 if step > 0 else -1)
    first = draw.input([], values=start * unit)
    return draw.emit(first, *(draw.either([], values=n * unit) for n in (limit, step)))


@case("WHERE", FLOAT + INDEX + Q8 + BOOL)
def where(draw):
    shape = draw.shape()
    values = draw.rng.integers(0, 3, shape)
    values.flat[draw.int(0, values.size - 1)] = 1  # LiteRT cannot return an empty result
    kind = draw.type() | {"zero_point": 0}  # LiteRT looks for a stored 0
    return draw.emit(draw.input(shape, kind, values))


@case("UNIQUE", FLOAT + INDEX + Q8 + Q16)
def unique(draw):
    length, kind, index = draw.int(1, 20), draw.type(), draw.pick(*INDEX)
    x = draw.input([length], kind, draw.rng.integers(0, 9, length))
    outputs = [draw.builder.tensor([None], **kind), draw.builder.tensor([length], index)]
    return draw.builder.node("UNIQUE", [x], outputs, idx_out_type=index)


@case("MATRIX_DIAG", FLOAT + INDEX + Q8)
def diagonal_matrix(draw):
    kind = draw.type() | {"zero_point": 0}  # LiteRT fills with a stored 0
    return draw.emit(draw.input(draw.shape((1, 3)), kind))


@case("MATRIX_SET_DIAG", FLOAT + INDEX + Q8)
def set_the_diagonal(draw):
    shape, kind = draw.shape((2, 4)), draw.type()
    return draw.emit(draw.input(shape, kind), draw.either([*shape[:-2], min(shape[-2:])], kind))
