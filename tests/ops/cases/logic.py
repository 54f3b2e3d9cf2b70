"""Cases for comparisons, logic and choices."""

from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, Q16, case

COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
CHOICES = (*FLOAT, *BOOL, *INDEX, *Q8, *Q16, "float16", "uint32")


@case(COMPARISONS, (*FLOAT, *INDEX, "float16"))
@case("EQUAL LESS GREATER_EQUAL", ("int16",))  # LiteRT's NOT_EQUAL leaves its output unwritten
def with_ties(draw):
    a, b = draw.broadcastable()
    x = draw.input(a, values=draw.rng.integers(-2, 3, a))
    return draw.emit(x, draw.either(b, values=draw.rng.integers(-2, 3, b)))


@case(COMPARISONS, Q8 + Q16)
def quantized(draw):
    kind, size = draw.type(), draw.pick(20, 200)
    if draw.kind in Q16:  # LiteRT would take finer steps for equal, and ignores a second scale
        kind["scale"] = draw.scale(2**-8, 0.5)
    other = draw.pick(kind, None) if draw.kind in Q8 else kind
    return draw.emit(draw.input([size, 1], kind), draw.either([size], other))


@case("EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR", BOOL)
def of_two_truths(draw):
    a, b = draw.broadcastable()
    return draw.emit(draw.input(a), draw.either(b))


@case("LOGICAL_NOT", BOOL)
def negation(draw):
    return draw.emit(draw.input(draw.shape((0, 4))))


@case("SELECT", CHOICES)
def select(draw):
    kind, shape = draw.type(), draw.shape((1, 4), (2, 5))
    condition = draw.input(draw.pick(shape, shape[:1], []), "bool")
    return draw.emit(condition, draw.input(shape, kind), draw.either(shape, kind))


@case("SELECT_V2", CHOICES)
def select_with_broadcasting(draw):
    kind, (condition, a, b) = draw.type(), draw.broadcastable(3)
    return draw.emit(draw.input(condition, "bool"), draw.either(a, kind), draw.either(b, kind))
