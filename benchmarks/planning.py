"""Times the planning of a long chain, in which the device refuses one node in 20.

Usage: python -m benchmarks.planning
"""

import tempfile
from functools import partial
from pathlib import Path

from accelerator_server import SimulatedDevice
from benchmarks.timing import interleaved, milliseconds, once, spread
from delegate import Delegate
from delegate.formats import load_model
from delegate.text import table
from tests.litert.interpreters import chain

SIZES = FEW, MANY = 2_000, 20_000
ROUNDS = 3
_PATTERN = [*["NEG", "ABS"] * 9, "NEG", "SIN"]


def _plan(npu, model, size):
    refused = sum(node.placement == "cpu" for node in npu.plan(model).nodes)
    assert refused == size // len(_PATTERN)


def report():
    """Prints the table. Returns the ratio of the two sizes' times through gRPC, by round."""
    models = {size: chain(*_PATTERN * (size // len(_PATTERN))) for size in SIZES}
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "no-sine.toml")
        profile.write_text('extends = "reference"\nwithout = ["SIN"]\n')
        with Delegate(profile) as remote, Delegate(SimulatedDevice(profile)) as local:
            ways = {
                "Reading the file alone": lambda model, size: load_model(model),
                "With the device in process": partial(_plan, local),
                "Through gRPC": partial(_plan, remote),
            }
            _plan(remote, models[FEW], FEW)  # so that no round pays for a first call
            runs = {(w, n): partial(ways[w], models[n], n) for w in ways for n in SIZES}
            times = interleaved(runs, ROUNDS, once)
    rows = [["", *(f"{size:,} nodes" for size in SIZES), "Ratio"]]
    for way in ways:
        few, many = times[way, FEW], times[way, MANY]
        rows.append([way, milliseconds(few), milliseconds(many), spread(many / few, 1)])
    print(f"Planning, in milliseconds: medians of {ROUNDS} rounds.", *table(rows), "", sep="\n")
    return times["Through gRPC", MANY] / times["Through gRPC", FEW]


if __name__ == "__main__":
    report()
