"""Ops that put a border around a tensor."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims
from delegate.ir.tensors import Array, Operand
from delegate.ops.copying import Copies, Copying, need_counts, need_one, part
from delegate.ops.signatures import Signatures

_FILLED_WHOLE = 16384
"""Up to this many elements, filling an output is quicker than a call for each side."""


def margins(env: ShapeEnv, operand: Operand, what: str, axes: int) -> list[tuple[Dim, Dim]] | None:
    """The amounts before and after each of that many axes, if they are known."""
    env.same_shape(operand.shape, (axes, 2), f"the shape of the {what} and the shape needed")
    if (amounts := known_dims(operand)) is None:
        return None
    need_counts(amounts, what)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


class Pad(Copying, name="PAD"):
    """Pads with zeros, which for a quantized tensor is the zero point."""

    per_axis_inputs = (1,)
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = selectors = (1,)

    def keeps_rows(self, *inputs: Any) -> bool:
        return all(x.data is not None for x in inputs[1:] if x) and not inputs[1].data[0].any()

    def infer(
        self, env: ShapeEnv, x: Operand, paddings: Operand, value: Operand | None = None
    ) -> Shape:
        if value:
            need_one(env, value, "the value to pad with")
        return _padded(env, x, margins(env, paddings, "paddings", x.rank))

    def copies(
        self, outputs: Sequence[Array], x: Array, paddings: Array, value: Array | None = None
    ) -> Copies:
        (out,) = outputs
        fill = np.zeros((), out.dtype) if value is None else value.reshape(())
        inside = _inside(x, paddings)
        if out.size <= _FILLED_WHOLE:
            yield out, fill
        else:
            for axis, kept in enumerate(inside):
                yield out[*inside[:axis], : kept.start], fill
                yield out[*inside[:axis], kept.stop :], fill
        yield part(out, inside), x


class PadV2(Pad, name="PADV2"):
    """Pads with the value of input 2."""

    signatures = Signatures("T index T? -> T", T="any")


class MirrorPad(Copying, name="MIRROR_PAD"):
    """Pads with a mirror image, in which SYMMETRIC repeats the edge and REFLECT does not."""

    per_axis_inputs = (1,)
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = selectors = (1,)

    mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT"

    def infer(self, env: ShapeEnv, x: Operand, paddings: Operand) -> Shape:
        pairs = margins(env, paddings, "paddings", x.rank)
        for dim, pair in zip(x.shape, pairs or (), strict=False):
            for amount in pair:
                spare = dim - (self.mode == "REFLECT") - amount
                if amount != 0 and isinstance(spare, int) and spare < 0:
                    raise OpError(f"a dim of {dim} is too short to mirror {amount} values")
        return _padded(env, x, pairs)

    def copies(self, outputs: Sequence[Array], x: Array, paddings: Array) -> Copies:
        (out,) = outputs
        inside = _inside(x, paddings)
        skipped = 1 if self.mode == "REFLECT" else 0
        yield part(out, inside), x
        for axis in reversed(range(x.ndim)):  # later axes are whole by then, which fills corners
            line, kept = part(out, inside[:axis]).swapaxes(0, axis), inside[axis]
            before, after = line[: kept.start], line[kept.stop :]
            yield before[::-1], line[kept][skipped:][: len(before)]
            yield after, line[kept][::-1][skipped:][: len(after)]


def _padded(env: ShapeEnv, x: Operand, pairs: list[tuple[Dim, Dim]] | None) -> Shape:
    if pairs is None:
        return env.unknown_shape(x.rank)
    return tuple(dim + a + b for dim, (a, b) in zip(x.shape, pairs, strict=True))


def _inside(x: Array, paddings: Array) -> list[slice]:
    return [slice(a, a + n) for n, (a, _) in zip(x.shape, paddings.tolist(), strict=True)]
