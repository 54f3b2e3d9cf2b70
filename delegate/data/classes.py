"""Tells which output holds a score for each class, and what its answers are worth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.errors import ConfigError, InputError
from delegate.ir.tensors import Array, DType, format_shape
from delegate.planner.interface import TensorInfo
from delegate.text import listed, quoted, suggestion

_ABOVE_CHANCE = 0.1
"""A classifier that works gets at least this share of the way from guessing to being right."""


@dataclass(frozen=True)
class ScoredOutput:
    position: int
    classes: int


def class_scores(output: Array) -> Array | None:
    """The output as [examples, classes], if all its other dims are 1."""
    sizes = output.shape[1:] or output.shape
    classes = [dim for dim in sizes if dim != 1]
    if not _holds_scores(output.dtype) or len(classes) != 1 or not output.size:
        return None
    return output.reshape(-1, classes[0])


def score_candidates(outputs: Sequence[TensorInfo]) -> dict[str, ScoredOutput]:
    """By name, the outputs that could hold a score for each class."""
    found = {}
    for position, info in enumerate(outputs):
        has_open_batch = bool(info.shape) and isinstance(info.shape[0], str)
        sizes = [dim for dim in info.shape[has_open_batch:] if dim != 1]
        if len(sizes) == 1 and isinstance(sizes[0], int) and _holds_scores(info.dtype):
            found[info.name] = ScoredOutput(position, sizes[0])
    return found


def scored_output(outputs: Sequence[TensorInfo], name: str | None) -> ScoredOutput | None:
    """The named output, or else the only one that could hold class scores. None if there is no
    such output, or if there are several."""
    candidates = score_candidates(outputs)
    if name is None:
        return next(iter(candidates.values())) if len(candidates) == 1 else None
    shapes = {info.name: f"{info.dtype}{format_shape(info.shape)}" for info in outputs}
    if name not in shapes:
        known = listed(map(quoted, shapes), "and")
        raise ConfigError(
            f"--scored: there is no output {quoted(name)}; the model has {known}"
            + suggestion(name, shapes)
        )
    if name not in candidates:
        raise ConfigError(
            f"--scored: {quoted(name)} is {shapes[name]}, and not one score for each class"
        )
    return candidates[name]


def no_scored_output(outputs: Sequence[TensorInfo]) -> ConfigError | InputError:
    """The error for a top-1 that is wanted where `scored_output` gives None."""
    if candidates := score_candidates(outputs):
        each = (f"{quoted(name)} ({own.classes:,} values)" for name, own in candidates.items())
        return ConfigError(
            f"the class scores could be {listed(each, 'or')}; name the output with --scored"
        )
    return InputError("top-1 needs an output with a score for each class, and the model has none")


def best_classes(scores: Array, count: int) -> list[int]:
    """The five highest of one sample's `count` classes, the highest first. Scores with a NaN among
    them give no answer."""
    if scores.size != count:
        raise InputError(
            f"a sample's scores are {format_shape(scores.shape)}, and top-1 needs a batch of 1"
        )
    scores = scores.ravel().astype(np.float64)
    if np.isnan(scores).any():
        return []
    return [int(i) for i in np.argsort(-scores, kind="stable")[:5]]


def is_near_chance(top1: float, samples: int, classes: int) -> bool:
    """Whether guessing could give about this top-1."""
    chance = 1 / classes
    luck = 2 * math.sqrt(chance * (1 - chance) / samples)
    return top1 < min(chance + max(luck, _ABOVE_CHANCE * (1 - chance)), 1)


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a share."""
    z, share = 1.959964, right / count
    middle, weight = share + z * z / (2 * count), 1 + z * z / count
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return max((middle - half) / weight, 0), min((middle + half) / weight, 1)


def _holds_scores(dtype: DType) -> bool:
    """Wider integers are indices or counts."""
    return dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)
