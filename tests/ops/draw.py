"""What a case is written with: seeded random choices, and a model that is being built."""

from dataclasses import dataclass, field

import numpy as np

from delegate.testing import ModelBuilder
from tests.support.data import random_array
from tests.support.litert import REFERENCE

FLOAT = ("float32",)
Q8 = ("qint8", "quint8")
Q16 = ("qint16",)
INDEX = ("int32", "int64")
BOOL = ("bool",)

CASES = []


@dataclass(frozen=True)
class Case:
    op: str
    kind: str
    build: object
    tolerance: float = 1e-5
    """For float outputs, as a share of the peak. Integer outputs must be equal."""
    resolver: object = REFERENCE
    hybrid: str = "auto"
    emits: str = ""
    """The ops of the vocabulary that the device must get, if that is not the one named `op`."""
    lowered: bool = False
    """Whether the device lacks `op`."""
    runs: int = 1
    """How many runs in a row are compared, for ops with state."""

    def __str__(self):
        words = [self.op, self.kind, self.build.__name__, self.hybrid]
        return "-".join(word for word in words if word != "auto")


def case(ops, kinds, **options):
    """Registers a function of a Draw, which returns the outputs, for each op and each kind.

    A kind is an element type, with a "q" before it if it is quantized.
    """

    def register(build):
        CASES.extend(Case(op, kind, build, **options) for op in ops.split() for kind in kinds)
        return build

    return register


@dataclass
class Draw:
    op: str
    kind: str
    rng: np.random.Generator
    builder: ModelBuilder = field(default_factory=ModelBuilder)
    inputs: dict = field(default_factory=dict)

    @property
    def quantized(self):
        return self.kind.startswith("q")

    def int(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high, endpoint=True))

    def pair(self, low, high):
        return self.int(low, high), self.int(low, high)

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def flag(self):
        return self.pick(False, True)

    def scale(self, low, high):
        """A float32 that is uniform on a log scale. Some are powers of two, which make ties."""
        exponent = self.rng.uniform(np.log2(low), np.log2(high))
        return float(np.float32(2 ** (round(exponent) if self.int(0, 3) == 0 else exponent)))

    def activation(self):
        return self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def shape(self, ranks=(1, 4), sizes=(1, 6)):
        return [self.int(*sizes) for _ in range(self.int(*ranks))]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def broadcastable(self, count=2, ranks=(0, 4)):
        """Shapes that broadcast to one another."""
        full = self.shape(ranks, (1, 7))
        if self.flag():
            return [full] * count
        return [
            [self.pick(1, dim, dim) for dim in full[self.pick(0, self.int(0, len(full))) :]]
            for _ in range(count)
        ]

    def type(self, kind=None, reach=None):
        """The `dtype`, `scale` and `zero_point` of a tensor whose values span about ±`reach`."""
        kind = kind or self.kind
        dtype = np.dtype(kind.removeprefix("q"))
        if not kind.startswith("q"):
            return {"dtype": dtype}
        limits = np.iinfo(dtype)
        low, high = (0.5, 16) if reach is None else (reach / 2, reach * 2)
        scale = self.scale(low, high) / 2 ** (limits.bits - 1)
        zero_point = 0 if dtype == np.int16 else self.int(limits.min, limits.max)
        return {"dtype": dtype, "scale": scale, "zero_point": zero_point}

    def values(self, shape, dtype):
        dtype = np.dtype(dtype)
        if dtype.kind == "i" and dtype.itemsize > 2:
            return np.asarray(self.rng.integers(-50, 50, shape, dtype))
        return np.asarray(random_array(self.rng, shape, dtype))

    def input(self, shape, kind=None, values=None):
        """An input of the model. `kind` may also be what `type` gave."""
        kind = kind if isinstance(kind, dict) else self.type(kind)
        name = f"x{len(self.inputs)}"
        given = self.values(shape, kind["dtype"]) if values is None else values
        self.inputs[name] = np.array(given, kind["dtype"]).reshape(shape)
        return self.builder.input(name, shape, **kind)

    def constant(self, shape, kind=None, values=None):
        kind = kind if isinstance(kind, dict) else self.type(kind)
        given = self.values(shape, kind["dtype"]) if values is None else values
        return self.builder.constant(np.reshape(given, shape), **kind)

    def state(self, shape, kind=None):
        """A variable tensor."""
        return self.builder.variable(shape, **(kind if isinstance(kind, dict) else self.type(kind)))

    def either(self, *arguments, **keywords):
        """An input or a constant."""
        return self.pick(self.input, self.constant)(*arguments, **keywords)

    def emit(self, *inputs, **options):
        """The op under test, with one output."""
        return self.builder.op(self.op, *inputs, **options)
