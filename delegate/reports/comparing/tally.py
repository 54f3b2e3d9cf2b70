"""Adds up how tensors differ from a reference's, over any number of runs."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.data.noise import PartNoise, TensorNoise
from delegate.data.parts import Part
from delegate.ir.tensors import Array, Operand, Quantization
from delegate.reports.comparing.differences import Difference

_SUBNORMAL = float(np.finfo(np.float32).smallest_normal)
"""Below this a float has no relative precision, and many runtimes flush it to 0."""
_ROUNDING = 1e-5
"""Of a tensor's peak. A sum in float32 may be this far off, however small it comes out."""


@dataclass(slots=True)
class Tally:
    count: int = 0
    """Of tensors."""
    max_abs: float = 0
    relative: float = 0
    float_relative: float | None = None
    """`relative`, over the floats alone."""
    steps: int | None = None
    peak_steps: int = 0
    """How far from its zero point an 8-bit or 16-bit tensor of the reference has been."""
    signal: float = 0
    noise: float = 0
    narrow: int = 0
    saturated: int = 0
    reference_saturated: int = 0
    nans: int = 0
    infinities: int = 0
    same_shape: bool = True
    by_part: dict[int, TensorNoise] = field(default_factory=dict)
    """For each float tensor that an output is put together from."""

    def add(self, got: Array, wanted: Array, quantization: Quantization | None) -> None:
        self.count += 1
        is_float = got.dtype.kind in "fc"
        if is_float:
            self.float_relative = self.float_relative or 0.0
        else:
            self.steps = self.steps or 0
        if got.shape != wanted.shape:
            self.same_shape = False
            return
        got, wanted = np.atleast_1d(got, wanted)
        with np.errstate(all="ignore"):
            gaps, sizes = (
                self._floats(got, wanted) if is_float else self._integers(got, wanted, quantization)
            )
            self.signal += float(np.square(sizes).sum())
            self.noise += float(np.square(gaps).sum())
        gap = float(gaps.max(initial=0))
        peak = float(sizes.max(initial=0))
        relative = _relative(gap, peak)
        self.max_abs = max(self.max_abs, gap)
        self.relative = max(self.relative, relative)
        if is_float:
            self.float_relative = max(self.float_relative or 0.0, relative)

    def add_parts(
        self, index: int, tensor: Operand, got: Array, wanted: Array, parts: Sequence[Part]
    ) -> None:
        """Beside `add`, for a tensor whose quiet parts are judged on their own."""
        if got.dtype.kind == "f" and not np.array_equal(got, wanted):
            noise = self.by_part.setdefault(index, TensorNoise("its output", tensor.shape))
            noise.add(got, wanted, parts)

    @property
    def quiet_part(self) -> PartNoise | None:
        """The part with the most error beside its own signal, if that is more than `relative`."""
        if self.relative <= _ROUNDING:
            return None
        parts = (part for noise in self.by_part.values() for part in noise.parts())
        worst = max((p for p in parts if not p.is_whole), key=lambda p: p.share, default=None)
        return worst if worst and math.sqrt(worst.share) > self.relative else None

    @property
    def float_error(self) -> float:
        """What a tolerance for floats bounds."""
        part = self.quiet_part
        return math.sqrt(part.share) if part else self.float_relative or 0

    def difference(self) -> Difference | None:
        if not self.count:
            return None
        ratio = self.signal / self.noise if self.noise else 0
        part = self.quiet_part
        relative = math.sqrt(part.share) if part else self.relative
        return Difference(
            max_abs=min(float(self.max_abs), sys.float_info.max),
            relative=min(float(relative), sys.float_info.max),
            part=part.name if part else None,
            steps=self.steps,
            sqnr_db=10 * math.log10(ratio) if 0 < ratio < math.inf else None,
            saturation=self.saturated / self.narrow if self.narrow else None,
            reference_saturation=self.reference_saturated / self.narrow if self.narrow else None,
            nans=self.nans,
            infinities=self.infinities,
            same_shape=self.same_shape,
        )

    def _floats(self, got: Array, wanted: Array) -> tuple[Array, Array]:
        """The sizes of the differences, and of the reference's values, where they are finite."""
        wide = np.result_type(got, wanted, np.float64)
        gaps = np.abs(np.subtract(got, wanted, dtype=wide))
        sizes = np.abs(wanted.astype(wide))
        if np.isfinite(gaps).all():
            return gaps, sizes
        finite = np.isfinite(got) & np.isfinite(wanted)
        ours = np.isnan(got)
        theirs = np.isnan(wanted)
        self.nans += int(np.count_nonzero(ours != theirs))
        self.infinities += int(np.count_nonzero(~(finite | ours | theirs) & (got != wanted)))
        return gaps[finite], sizes[np.isfinite(wanted)]

    def _integers(
        self, got: Array, wanted: Array, quantization: Quantization | None
    ) -> tuple[Array, Array]:
        # As uint64 the subtraction wraps to the true distance, which float64 would round.
        steps = np.maximum(got, wanted).astype(np.uint64) - np.minimum(got, wanted).astype(
            np.uint64
        )
        self.steps = max(self.steps or 0, int(steps.max(initial=0)))
        quantization = quantization or Quantization((1.0,), (0,))
        along = (-1,) + (1,) * (
            0 if quantization.axis is None else got.ndim - quantization.axis - 1
        )
        scales = np.reshape(quantization.scales, along)
        sizes = np.abs(wanted - np.array(quantization.zero_points, np.float64).reshape(along))
        if got.dtype.kind != "b" and got.itemsize <= 2:
            low, high = np.iinfo(got.dtype).min, np.iinfo(got.dtype).max
            self.narrow += got.size
            self.saturated += int(np.count_nonzero((got == low) | (got == high)))
            self.reference_saturated += int(np.count_nonzero((wanted == low) | (wanted == high)))
            self.peak_steps = max(self.peak_steps, int(sizes.max(initial=0)))
        return steps * scales, sizes * scales


def _relative(gap: float, peak: float) -> float:
    """The gap as a share of the reference's peak. Against all zeros, any gap counts as 1."""
    if gap < _SUBNORMAL:
        return 0.0
    return gap / peak if peak else 1.0
