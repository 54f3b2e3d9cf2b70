"""Times things by turns, so that a busy moment slows them all alike."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

ROUNDS = 25
BURST_SECONDS = 0.03


def once(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def burst(run):
    """The median time of at least three runs in a row."""
    times, start = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - start < BURST_SECONDS:
        times.append(once(run))
    return statistics.median(times)


def interleaved(runs, rounds=ROUNDS, measure=burst):
    """For each named run, its seconds in each round."""
    times = np.array([[measure(run) for run in runs.values()] for _ in range(rounds)])
    return dict(zip(runs, times.T, strict=True))


def spread(values, digits=3):
    """The median, and the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def milliseconds(seconds):
    return f"{np.median(seconds) * 1e3:.2f}"


@dataclass(frozen=True)
class Target:
    work: str
    unit: str
    bound: float
    ratios: np.ndarray
    """One for each round."""
    is_a_least: bool = False

    def row(self):
        median = np.median(self.ratios)
        is_met = median >= self.bound if self.is_a_least else median <= self.bound
        bound = f"{'at least' if self.is_a_least else 'at most'} {self.bound} x {self.unit}"
        return [self.work, bound, spread(self.ratios), "met" if is_met else "MISSED"]
