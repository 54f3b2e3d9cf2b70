"""Calibrates a network, and keeps each refinement that measures better on held-out samples.

One sample in five is held out, and at most 48. The refinements are ranges that are chosen by the
error that they cause, cross-layer equalization and bias correction.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delegate.builder.network import Network
from delegate.data.feeds import adapted, real_values
from delegate.data.parallel import mapped
from delegate.data.scoring import Noise
from delegate.ir.tensors import Array
from delegate.quantize.calibration import Calibration, Summary, summarized
from delegate.quantize.equalization import equalized
from delegate.quantize.quantizer import Recipe, is_real, quantize
from delegate.quantize.ranges import choose_ranges
from delegate.quantize.source import trial_file
from delegate.session.session import Session

Feed = dict[str, Array]
_HELD_OUT_ONE_IN = 5
_MOST_HELD_OUT = 48
_MOST_HELD_OUT_BYTES = 2**27
_CAUTION = 2.0
"""Clipping errors all have one sign, so they add up where rounding errors cancel."""
_STRENGTH = 0.8


class CpuRunner:
    """Runs a network or a file on the CPU path, on samples in the source's form. Gives real
    values."""

    def __init__(self, model: Network | bytes) -> None:
        self.session = Session(model if isinstance(model, bytes) else trial_file(model))

    def __call__(self, sample: Feed) -> list[Array]:
        results = self.raw(sample)
        return [real_values(*pair) for pair in zip(results, self.session.outputs, strict=True)]

    def raw(self, sample: Feed) -> list[Array]:
        inputs = adapted(sample, self.session.inputs, may_move_channels=True)
        return list(self.session.run(inputs).values())


class HeldOut:
    """Samples that calibration has not seen, with the float network's outputs for them."""

    def __init__(self, network: Network, samples: Sequence[Feed]) -> None:
        self.samples, self._wanted = samples, list(map(CpuRunner(network), samples))

    def noise(self, model: Network | bytes, most: int | None = None) -> Noise:
        run, noise = CpuRunner(model), Noise()
        for sample, wanted in zip(self.samples[:most], self._wanted, strict=False):
            noise.add(run(sample), wanted)
        return noise


@dataclass(frozen=True)
class Calibrated:
    statistics: Summary
    held_out: HeldOut
    count: int
    outliers: int


def _peak(sample: Feed) -> float:
    return max(
        (float(np.abs(x).max(initial=0)) for x in sample.values() if x.dtype.kind == "f"), default=0
    )


@contextmanager
def _summarizer(
    content: bytes, softened: frozenset[int]
) -> Iterator[Callable[[Iterable[tuple[int, Feed]]], Iterable[tuple[float, Summary]]]]:
    """Runs in a worker, so tensors go by their positions among the outputs."""
    run = CpuRunner(content)

    def summarize(numbered: tuple[int, Feed]) -> tuple[float, Summary]:
        seed, sample = numbered
        return _peak(sample), summarized(dict(enumerate(run.raw(sample))), softened, seed)

    with run.session:
        yield partial(map, summarize)


def calibrate(
    network: Network, samples: Iterable[Feed], executor: Executor | None = None
) -> Calibrated:
    """In one pass. One sample in five is held out, up to a limit, unless there are fewer than
    five."""
    tensors = [
        x for x in (*network.inputs, *(y for _, s in network for y in s.outputs)) if is_real(x)
    ]
    read = {step.reads[0].key for _, step in network if step.op == "SOFTMAX"}
    state = network.outputs[len(network.outputs) - network.variables :]
    softened = frozenset(i for i, x in enumerate(tensors) if x.key in read)
    exposed = trial_file(replace(network, outputs=(*tensors, *state)))
    held, first, rng = list[Feed](), deque[Feed](maxlen=_HELD_OUT_ONE_IN), np.random.default_rng(0)

    def others() -> Iterator[tuple[int, Feed]]:
        for number, given in enumerate(samples):
            sample = {name: x.copy() for name, x in given.items()}  # its buffer may be reused
            first.append(sample)
            if number % _HELD_OUT_ONE_IN == _HELD_OUT_ONE_IN - 1:
                size = sum(x.nbytes for x in sample.values()) * len(held)
                if len(held) < _MOST_HELD_OUT and size < _MOST_HELD_OUT_BYTES:
                    held.append(sample)
                    continue
                if (place := int(rng.integers(number // _HELD_OUT_ONE_IN + 1))) < len(held):
                    held[place], sample = sample, held[place]
            yield number, sample

    calibration = Calibration()
    is_stateful = bool(network.variables) or any(s.op == "ASSIGN_VARIABLE" for _, s in network)
    for peak, summary in mapped(
        partial(_summarizer, exposed, softened),
        others(),
        None if is_stateful else executor,
        lambda numbered: sum(x.nbytes for x in numbered[1].values()),
    ):
        calibration.add(peak, summary)
    ceiling = calibration.ceiling(list(map(_peak, held)))
    by_position, outliers = calibration.statistics(ceiling)
    usual = [s for s in held if _peak(s) <= ceiling]
    statistics = {x.key: by_position[i] for i, x in enumerate(tensors)}
    checked = HeldOut(network, usual or [s for s in first if _peak(s) <= ceiling] or list(first))
    return Calibrated(
        statistics, checked, calibration.count + len(held), outliers + len(held) - len(usual)
    )


@dataclass(frozen=True)
class Tuned:
    network: Network
    """In float, and equalized if that helped."""
    recipe: Recipe
    steps: tuple[str, ...]
    """The refinements that were kept."""
    noise: Noise


def tune(network: Network, recipe: Recipe, calibrated: Calibrated) -> Tuned:
    statistics = calibrated.statistics
    wide, wide_statistics = equalized(
        network, statistics, _STRENGTH, per_channel=recipe.per_channel
    )
    changed = any(
        a is not b for a, b in zip(statistics.values(), wide_statistics.values(), strict=True)
    )

    def tried(steps: tuple[str, ...]) -> Tuned:
        own, seen = (wide, wide_statistics) if "equalization" in steps else (network, statistics)
        ranges = choose_ranges(own, seen, _CAUTION if "clipping" in steps else None)
        means: dict[Hashable, Array] = {}
        if "bias correction" in steps:
            # A pool's padding is the lowest float, of which a float32 sum overflows.
            means = {key: each.values.mean(0, np.float64) for key, each in seen.items()}
        trial = replace(recipe, ranges=ranges, means=means)
        return Tuned(own, trial, steps, calibrated.held_out.noise(quantize(own, trial)))

    best = tried(())
    for step in (
        *["equalization"] * changed,
        "bias correction",
        *["clipping"] * (recipe.precision != "int16"),
    ):
        best = min(best, tried((*best.steps, step)), key=lambda each: each.noise.share)
    return best
