"""What shape rules may ask for and assert: equal dims, and dims that depend on data."""

from collections.abc import Sequence

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.tensors import Operand, format_shape


class ShapeEnv:
    """Collects the equalities that a graph forces on the unknown dims of its inputs.

    Only the unknowns named in `solvable` are solved for, the later in terms of the earlier. An
    dim that depends on data proves nothing about the inputs, and is checked when the op runs.
    """

    def __init__(self, solvable: Sequence[str] = ()) -> None:
        self._order = {name: position for position, name in enumerate(solvable)}
        self.solved: dict[str, Dim] = {}
        self.origins: dict[str, int] = {}
        """For each dim that depends on data, the position of the op where it first appears."""
        self._position = 0
        self._declared: Sequence[Operand] = ()
        self._count = 0

    def enter(self, position: int, declared: Sequence[Operand]) -> None:
        """Moves on to the op at `position`, whose outputs the model declares as given."""
        self._position = position
        self._declared = declared
        self._count = 0

    def declare(self, declared: Sequence[Operand]) -> None:
        """Moves on to another op at the same position, as those of one composite are."""
        self._declared = declared

    @property
    def output_count(self) -> int:
        return len(self._declared)

    def same(self, a: Dim, b: Dim, what: str) -> Dim:
        """Records that the op needs `a` and `b` to be equal, and returns their common value."""
        if a == b:
            return a
        a, b = dims.substitute(a, self.solved), dims.substitute(b, self.solved)
        gap = a - b
        if isinstance(gap, int):
            if gap:
                raise OpError(f"{what} must be equal, but are {a} and {b}")
        elif dims.symbols(gap) <= self._order.keys():
            self._solve(gap)
            a = dims.substitute(a, self.solved)
        return b if isinstance(b, int) else a

    def same_shape(self, a: Shape, b: Shape, what: str) -> Shape:
        if len(a) != len(b) or any(
            isinstance(x - y, int) and x != y for x, y in zip(a, b, strict=True)
        ):
            raise OpError(f"{what} must be equal, but are {format_shape(a)} and {format_shape(b)}")
        return tuple(self.same(x, y, what) for x, y in zip(a, b, strict=True))

    def unknown(self) -> Dim:
        """A new dim that depends on data."""
        name = f"u{self._position}_{self._count}"
        self._count += 1
        self.origins[name] = self._position
        return dims.symbol(name)

    def unknown_shape(self, rank: Dim | None = None, output: int = 0) -> Shape:
        """A shape that depends on data. A rank that is not known is taken from the model."""
        if not isinstance(rank, int):
            rank = self._declared[output].rank
        return tuple(self.unknown() for _ in range(min(rank, 64)))

    def _solve(self, zero: Dim) -> None:
        latest_first = sorted(dims.symbols(zero), key=self._order.__getitem__, reverse=True)
        options = [(n, value) for n in latest_first if (value := dims.solve(zero, n)) is not None]
        if options:
            # Of a = b + 3 and b = a - 3, the first holds for every value of what remains.
            name, value = max(options, key=lambda option: dims.never_negative(option[1]))
            if isinstance(value, int) and value < 0:
                raise OpError(f"the dim {name} would have to be {value}")
            self.solved = {n: dims.substitute(d, {name: value}) for n, d in self.solved.items()}
            self.solved[name] = value


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, aligned on the right."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        column = [shape[axis] for shape in shapes if len(shape) >= -axis]
        if len({dim for dim in column if isinstance(dim, int)} - {1}) > 1:
            raise OpError(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
        result.append(dims.broadcast(*column))
    return tuple(result)


def need_rank(operand: Operand, what: str, least: int, most: int | None = None) -> None:
    """Requires a rank of `least`, or one in the range from `least` to `most`."""
    if not least <= operand.rank <= (most or least):
        wanted = least if most is None else f"{least} to {most}"
        raise OpError(f"{what} must have rank {wanted}, but is {operand.type}")


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OpError(f"axis {axis} does not exist at rank {rank}")
    return axis % rank


def known_ints(operand: Operand) -> list[int] | None:
    """The operand's values if all of them are known, and none is symbolic."""
    if operand.data is None or operand.data.dtype == object:
        return None
    return [int(value) for value in operand.data.ravel().tolist()]


def known_dims(operand: Operand) -> list[Dim] | None:
    """The operand's values, which may be symbolic, if they follow from constants and shapes."""
    return None if operand.data is None else list(operand.data.ravel().tolist())
