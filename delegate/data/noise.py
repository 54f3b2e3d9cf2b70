"""Measures how near one model's outputs are to another's: the SQNR of the part that fares worst.

An error that is pooled hides whatever is quiet, so each of these is judged on its own:

- Each output, and each tensor that the graph has concatenated into it.
- Within those, the channels of any axis that have a quarter of the loudest one's range or less, in
  bands of 6 dB, and a channel with 12 dB more error than the others.
- All that again on each group of samples whose inputs are 18 dB or more below the loudest, if the
  group holds a tenth of the samples. A minority that is 48 dB below is silence, and is no group.

Probabilities all have the range 0 to 1, and a pooled or normalized vector of features has one
scale, so neither is split into channels. A channel that seldom fires, or holds no signal at all, is
pooled with the rest. An output of indices or booleans counts each wrong value as an error of full
size, so 20 dB is 1 in 100. The indices of a top k count in any order.

A large mean, or a large background, can give a constant output a high SQNR. So a part is also
*lost* if its error has half the power of its variation about its mean. That is tested for each
part, for each channel of a few values or of a map of probabilities, and for each class that covers
one in 200 of a map of indices.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from delegate.data.channels import COUNT, ERROR, SILENT, hidden_bands, variation
from delegate.data.parts import Meaning, Part, PartSource
from delegate.ir.dims import Shape
from delegate.ir.tensors import Array
from delegate.text import counted, listed

MOST_DECIBELS = 150.0
"""The SQNR that is given where there is no noise. float32 itself holds a little less."""
_GROUP_OCTAVES = 3
_LEAST_GROUP_SHARE = 0.1
_FIRES = 1 / 8
"""A probability that never reaches this has said "no" to every sample."""
_MOST_CHANNELS = 2**17
_WORST_SHARE = 0.05
_SILENCE_OCTAVES = 8
_MOST_SILENCE_SHARE = 1 / 3
_LOST_SHARE = 0.5
_LEAST_VALUES = 8
_FEW_VALUES = 4
"""An output of no more is a few results, each of which must follow the input."""
_MOST_MAP_CLASSES = 256
_LEAST_MAP_VALUES = 16
_LEAST_CLASS_SHARE, _LEAST_CLASS_VALUES = 1 / 200, 32
_LEAST_PROBABILITY_SPREAD = 0.02


@dataclass(frozen=True)
class PartNoise:
    name: str
    """Such as `output "boxes"[:, 4:84], from node 7 "score" (Sigmoid)`."""
    share: float
    """The error's power over the signal's."""
    is_whole: bool = False
    """Whether it is a whole tensor on all the samples."""
    is_indices: bool = False
    is_band: bool = False
    """Whether it is some channels, which were picked by their range or their error."""

    @property
    def sqnr(self) -> float:
        return decibels(self.share)


@dataclass(frozen=True)
class WorstSamples:
    """How single samples fare, each by its worst output or concatenated part."""

    name: str
    """Of the very worst."""
    sqnr: float
    fifth_percentile: float
    """One sample in 20 has this SQNR or less."""

    def __str__(self) -> str:
        return (
            f"the worst 5% have {self.fifth_percentile:.1f} dB or less,"
            f" down to {self.sqnr:.1f} dB for {self.name}"
        )


@dataclass(frozen=True)
class Noise:
    parts: tuple[PartNoise, ...] = ()
    lost: tuple[str, ...] = ()
    """The names of the parts that no longer follow the input."""

    @property
    def worst(self) -> PartNoise:
        nothing = PartNoise("the outputs", 0, is_whole=True)
        return max(self.parts, key=lambda part: part.share, default=nothing)

    @property
    def sqnr(self) -> float:
        """That of the worst part, in decibels."""
        return self.worst.sqnr

    def without_bands(self) -> "Noise":
        """For so few samples that any channel may be quiet by chance."""
        return Noise(tuple(part for part in self.parts if not part.is_band))

    @property
    def share(self) -> float:
        """Error over signal, summed over the parts."""
        return sum(part.share for part in self.parts)


def decibels(share: float) -> float:
    if share == 0:
        return MOST_DECIBELS
    sqnr = float(np.clip(-10 * math.log10(share), -MOST_DECIBELS, MOST_DECIBELS))
    return 0.0 if -0.05 < sqnr <= 0 else sqnr  # so that it is never shown as -0.0


def _share(signal: float, error: float) -> float:
    if error == 0:
        return 0
    return error / signal if signal else math.inf


@dataclass
class _Sums:
    """Of one part, over some samples."""

    signal: float = 0
    error: float = 0
    peak: float = 0
    total: float = 0
    count: int = 0
    channels: dict[str, Array] = field(default_factory=dict)
    """A table of sums for each axis, by what a message calls it."""

    def merge(self, other: "_Sums") -> None:
        self.signal += other.signal
        self.error += other.error
        self.peak = max(self.peak, other.peak)
        self.total += other.total
        self.count += other.count
        for axis, table in other.channels.items():
            self.channels[axis] = self.channels.get(axis, 0) + table


class TensorNoise:
    """Adds up one tensor's error, by part and by the loudness of the samples."""

    def __init__(self, name: str, shape: Shape | Sequence[int | str]) -> None:
        """The channels of an axis are told apart only if `shape` fixes their number."""
        self._name = name
        self._lengths = _channel_counts(shape)
        self._parts: dict[Hashable, Part] = {}
        self._sums: dict[int | None, dict[Hashable, _Sums]] = {}
        self._samples = Counter[int | None]()
        self._is_comparable = True
        self._is_indices = False
        self._classes, self._missed_classes = Counter[int](), Counter[int]()

    def add(
        self, got: Array, wanted: Array, parts: Sequence[Part], octave: int | None = None
    ) -> float:
        """Gives the worst part's error over its signal, in this sample alone.

        `octave` tells how loud the sample's inputs are.
        """
        if got.shape != wanted.shape:
            self._is_comparable = False
            return math.inf
        self._is_indices = wanted.dtype.kind in "biu"
        is_ranking = all(part.source.meaning is Meaning.RANKING for part in parts)
        values, errors = _values_and_errors(got, wanted, is_ranking)
        if self._is_indices and wanted.size >= _LEAST_MAP_VALUES:
            self._count_classes(wanted, errors)
        if not np.isfinite(errors).all():
            self._is_comparable = False
            return math.inf
        self._samples[octave] += 1
        totals = self._sums.setdefault(octave, {})
        own = {}
        for part in parts:
            key = part.source.key
            self._parts.setdefault(key, part)
            own[key] = _measure(values, errors, part, self._channel_axes(part))
            totals.setdefault(key, _Sums()).merge(own[key])
        shares = (_share(sums.signal, sums.error) for _, sums in self._with_signal(own))
        return max(shares, default=0)

    def result(self) -> Noise:
        return Noise(tuple(self.parts()), tuple(self._lost()))

    def parts(self) -> Iterator[PartNoise]:
        if not self._is_comparable:
            why = "which has another shape, or a NaN or an infinity that the reference lacks"
            yield PartNoise(f"{self._name}, {why}", math.inf, is_whole=True)
            return
        yield from self._judged(self._sums, "")
        total = self._samples.total()
        for octaves in _quiet_groups(self._samples):
            count = sum(self._samples[octave] for octave in octaves)
            loudest = max(octave for octave in self._samples if octave is not None)
            is_faint = octaves[-1] <= loudest - _SILENCE_OCTAVES
            if count >= total * (_MOST_SILENCE_SHARE if is_faint else _LEAST_GROUP_SHARE):
                yield from self._judged(octaves, f", on {count:,} quiet samples of {total:,}")

    def _channel_axes(self, part: Part) -> dict[int, int] | None:
        if self._is_indices or part.source.meaning is Meaning.FEATURES:
            return None
        if part.source.is_probability:
            return {axis: n for axis, n in self._lengths.items() if n <= _MOST_MAP_CLASSES}
        return self._lengths

    def _count_classes(self, wanted: Array, errors: Array) -> None:
        if wanted.min() >= 0 and wanted.max() < _MOST_MAP_CLASSES:
            classes = wanted.ravel().astype(np.intp)
            self._classes.update(dict(enumerate(np.bincount(classes).tolist())))
            self._missed_classes.update(dict(enumerate(np.bincount(classes, errors.ravel()))))

    def _lost(self) -> Iterator[str]:
        least = max(_LEAST_CLASS_SHARE * self._classes.total(), _LEAST_CLASS_VALUES)
        for index, count in self._classes.items():
            if count >= least and self._missed_classes[index] > _LOST_SHARE * count:
                yield f"{self._name}, class {index}"
        samples = self._samples.total()
        if self._is_indices or samples < _LEAST_VALUES:
            return
        for key, sums in self._merged(self._sums).items():
            part = self._parts[key]
            name, size = self._name + _where(part), sums.count / samples
            if _is_lost(
                part, sums.signal - sums.total**2 / max(sums.count, 1), sums.error, sums.count
            ):
                yield name
            for axis, table in sums.channels.items():
                is_map = part.source.is_probability and size >= _LEAST_MAP_VALUES * table.shape[1]
                if not (is_map or size <= _FEW_VALUES):
                    continue
                columns = zip(variation(table), table[ERROR], table[COUNT], strict=True)
                for channel, column in enumerate(columns):
                    if _is_lost(part, *column):
                        yield f"{name}, channel {channel} of {axis}"

    def _merged(self, octaves: Iterable[int | None]) -> dict[Hashable, _Sums]:
        merged: dict[Hashable, _Sums] = {}
        for octave in octaves:
            for key, sums in self._sums[octave].items():
                merged.setdefault(key, _Sums()).merge(sums)
        return merged

    def _judged(self, octaves: Iterable[int | None], samples: str) -> Iterator[PartNoise]:
        for part, sums in self._with_signal(self._merged(octaves)):
            if samples and _never_fires(part.source, sums):
                continue
            name = self._name + _where(part)
            is_whole = part.box is None and not samples
            share = _share(sums.signal, sums.error)
            yield PartNoise(name + samples, share, is_whole, self._is_indices)
            if part.source.is_probability:
                continue
            for axis, table in sums.channels.items():
                for band in hidden_bands(table):
                    channels = f", {_channel_list(band.channels)} of {axis}"
                    share = _share(band.signal, band.error)
                    yield PartNoise(name + channels + samples, share, is_band=True)

    def _with_signal(self, sums: dict[Hashable, _Sums]) -> Iterator[tuple[Part, _Sums]]:
        """The parts to judge. The error of one that has nothing to say counts against another's
        signal: a probability's against the highest probability, and else against the loudest."""
        if not sums:
            return
        loudest = max(sums, key=lambda key: sums[key].peak)
        probabilities = [key for key in sums if self._parts[key].source.is_probability]
        likeliest = max(probabilities, key=lambda key: sums[key].peak, default=loudest)
        for key, own in sums.items():
            part, signal = self._parts[key], own.signal
            if _never_fires(part.source, own) and sums[likeliest].peak >= _FIRES:
                signal += sums[likeliest].signal
            elif own.peak <= SILENT**2 * sums[loudest].peak:
                signal += sums[loudest].signal
            yield part, replace(own, signal=signal)


class SampleNoise:
    """Keeps how the worst samples fare, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._tenths = Counter[int]()
        """How many samples have each SQNR, in tenths of a decibel."""
        self._worst = (math.inf, "")

    def add(self, name: str, share: float) -> None:
        sqnr = decibels(share)
        self._tenths[round(10 * sqnr)] += 1
        if sqnr < self._worst[0]:
            self._worst = sqnr, name

    def result(self) -> WorstSamples | None:
        """None if no sample has any error."""
        sqnr, name = self._worst
        if sqnr >= MOST_DECIBELS:
            return None
        tenths = sorted(self._tenths)
        reached = np.cumsum([self._tenths[each] for each in tenths])
        position = int(np.searchsorted(reached, _WORST_SHARE * reached[-1]))
        return WorstSamples(name, sqnr, tenths[position] / 10)


def _values_and_errors(got: Array, wanted: Array, is_ranking: bool) -> tuple[Array, Array]:
    """The reference's values, and the squares of the differences."""
    if wanted.dtype.kind in "biu":
        is_wrong = got != wanted
        if is_ranking and wanted.ndim:
            is_wrong = (got[..., np.newaxis] != wanted[..., np.newaxis, :]).all(-1)
        return np.ones(wanted.shape), is_wrong.astype(np.float64)
    if wanted.dtype.kind == "c":
        return np.abs(wanted).astype(np.float64), np.square(np.abs(got - wanted), dtype=np.float64)
    values = wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.square(got - values)
    if not (is_finite := np.isfinite(values)).all():  # such as masked logits, on both sides
        is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        return np.where(is_finite, values, 0), np.where(is_same, 0, errors)
    return values, errors


def _channel_counts(shape: Shape | Sequence[int | str]) -> dict[int, int]:
    """By axis, for those whose channels can be told apart."""
    lengths = enumerate(shape)
    return {axis: n for axis, n in lengths if isinstance(n, int) and 1 < n <= _MOST_CHANNELS}


def _measure(values: Array, errors: Array, part: Part, lengths: dict[int, int] | None) -> _Sums:
    """With `lengths`, the channels of those axes too."""
    box = part.box or (slice(None),) * values.ndim
    values, errors = values[box], errors[box]
    inside = np.ones(values.shape, bool) if part.mask is None else part.mask
    if part.mask is not None:
        values, errors = values * inside, errors * inside
    squares = np.square(values)
    sums = _Sums(
        signal=float(squares.sum()),
        error=float(errors.sum()),
        peak=math.sqrt(squares.max(initial=0)),
        total=float(values.sum()),
        count=int(np.count_nonzero(inside)),
    )
    if lengths is None:
        return sums
    rows = [inside, values != 0, values, squares, errors]
    for axis, length in lengths.items():
        table = np.zeros((len(rows), length))
        table[:, box[axis]] = _sums_along(rows, axis)
        sums.channels[f"axis {axis}"] = table
    if part.rearrangements and not part.source.is_probability:
        rows = list(map(part.before_reshape, rows))
        for axis in _channel_counts(rows[0].shape):
            sums.channels[f"axis {axis} before it is reshaped"] = _sums_along(rows, axis)
    return sums


def _sums_along(rows: Sequence[Array], axis: int) -> Array:
    others = tuple(each for each in range(rows[0].ndim) if each != axis)
    return np.array([row.sum(others) for row in rows])


def _is_lost(part: Part, varying: float, error: float, count: float) -> bool:
    """`varying` adds up the squares of the reference's values about their mean."""
    least_spread = _LEAST_PROBABILITY_SPREAD if part.source.is_probability else SILENT
    return varying > count * least_spread**2 and error > _LOST_SHARE * varying


def _never_fires(source: PartSource, sums: _Sums) -> bool:
    return source.is_probability and sums.peak < _FIRES


def _quiet_groups(samples: Counter[int | None]) -> Iterator[list[int]]:
    """The octaves of each group, from the quietest up."""
    octaves = sorted(octave for octave in samples if octave is not None)
    quiet = [octave for octave in octaves if octave <= octaves[-1] - _GROUP_OCTAVES]
    while quiet:
        group = [octave for octave in quiet if octave < quiet[0] + _GROUP_OCTAVES]
        yield group
        quiet = quiet[len(group) :]


def _where(part: Part) -> str:
    if part.box is None:
        return ""
    block = ", ".join(f"{each.start}:{each.stop}" for each in part.box)
    return f"[{block}]" + (f" from {part.source.node}" if part.source.node else "")


def _channel_list(channels: Sequence[int]) -> str:
    if len(channels) == 1:
        return f"channel {channels[0]}"
    if channels[-1] - channels[0] == len(channels) - 1 > 1:
        return f"channels {channels[0]} to {channels[-1]}"
    shown = list(map(str, channels[:4]))
    if rest := len(channels[4:]):
        shown.append(counted(rest, "other"))
    return f"channels {listed(shown, 'and')}"
