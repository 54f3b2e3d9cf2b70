"""Chooses the calibration samples to keep, those to hold out, and any that are outliers."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.data.dataset import Example
from delegate.data.feeds import Feed
from delegate.data.fidelity import ReferenceModel, SampleFacts
from delegate.ir.tensors import Array

_MOST_SAMPLES = 320
_MOST_BYTES = 2**29
"""Of the kept samples' inputs and outputs."""
_LEAST_SAMPLES = 10
"""So many are kept whatever their size."""
_HELD_OUT_ONE_IN = 5
_OUTLIER_FACTOR = 10
_OUTLIER_ONE_IN = 100
_LEAST_SAMPLES_FOR_AN_OUTLIER = 20


@dataclass(frozen=True, eq=False)
class CalibrationSample:
    number: int
    """Its position in the data."""
    inputs: Feed
    facts: SampleFacts


@dataclass(frozen=True)
class Samples:
    """Each list is in the data's order."""

    given: int
    """How many the data has, with those that repeat or were not kept."""
    usual: Sequence[CalibrationSample]
    """All that were kept, but for the outliers."""
    held_out: Sequence[CalibrationSample]
    """Those of `usual` that calibration does not see. There are none if it is a single sample."""
    outliers: Sequence[CalibrationSample]

    @property
    def for_calibration(self) -> list[CalibrationSample]:
        held_out = set(self.held_out)
        return [sample for sample in self.usual if sample not in held_out]


def choose_samples(
    examples: Iterable[Example], reference: ReferenceModel, *, is_sequence: bool
) -> Samples:
    """Reads the data once. Of a sequence, which a model with state needs, the start is kept."""
    kept, given = _kept(examples, reference, is_sequence)
    peaks = np.array([reference.peaks(sample.inputs) for sample in kept])
    is_outlier = _are_outliers(peaks)
    usual = [sample for sample, is_out in zip(kept, is_outlier, strict=True) if not is_out]
    outliers = [sample for sample, is_out in zip(kept, is_outlier, strict=True) if is_out]
    # Going by loudness gives both sides their share of loud samples, and calibration the loudest.
    loudest_first = np.argsort(-peaks[~is_outlier].sum(1), kind="stable")
    held_out = [usual[i] for i in sorted(loudest_first[1::_HELD_OUT_ONE_IN])]
    return Samples(given, usual, held_out, outliers)


def _kept(
    examples: Iterable[Example], reference: ReferenceModel, is_sequence: bool
) -> tuple[list[CalibrationSample], int]:
    """Distinct samples, each as likely to be kept as another, and how many the data has."""
    kept: list[tuple[bytes, CalibrationSample]] = []
    digests: set[bytes] = set()
    rng = np.random.default_rng(0)
    given = distinct = kept_bytes = 0
    for given, example in enumerate(examples, 1):
        if (digest := _digest(example.inputs)) in digests:
            continue
        distinct += 1
        has_room = len(kept) < _MOST_SAMPLES and kept_bytes < _MOST_BYTES
        if has_room or len(kept) < _LEAST_SAMPLES:
            kept_bytes += reference.output_bytes + sum(x.nbytes for x in example.inputs.values())
        elif is_sequence or (place := int(rng.integers(distinct))) >= len(kept):
            continue
        else:
            digests.remove(kept.pop(place)[0])
        inputs = {name: x.copy() for name, x in example.inputs.items()}  # a buffer may be reused
        kept.append(
            (digest, CalibrationSample(given - 1, inputs, reference.facts(example.name, inputs)))
        )
        digests.add(digest)
    return [sample for _, sample in kept], given


def _digest(inputs: Feed) -> bytes:
    digest = hashlib.sha256()
    for x in inputs.values():
        digest.update(repr(x.shape).encode())
        digest.update(x.tobytes())
    return digest.digest()


def _are_outliers(peaks: Array) -> Array:
    """From each sample's peak in each input. Loud samples are outliers only if they are rare."""
    count = len(peaks)
    if count < _LEAST_SAMPLES_FOR_AN_OUTLIER:
        return np.zeros(count, bool)
    most = max(1, count // _OUTLIER_ONE_IN)
    usual_peaks = np.sort(peaks, axis=0)[-most - 1]
    return np.asarray(((peaks > _OUTLIER_FACTOR * usual_peaks) & (usual_peaks > 0)).any(1))
