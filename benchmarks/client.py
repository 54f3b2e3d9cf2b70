"""A client that other benchmarks drive by lines of text.

Usage: python -m benchmarks.client ADDRESS MODEL BATCH

It prints a line once it is connected. For each number of seconds that it then reads, it runs the
model for that long, at least once, and prints its runs a second. The first also loads the model.
"""

import sys
import time
from contextlib import nullcontext
from functools import cache

import numpy as np

from delegate import Delegate, Session
from tests.support.data import random_inputs

TOKENS = 128


def sample_inputs(session, batch=1):
    """Random values, or for a text encoder sentences of 128 random tokens."""
    rng = np.random.default_rng(0)
    if "input_ids" not in [info.name for info in session.inputs]:
        return random_inputs(session, rng, batch)
    ids = rng.integers(30_000, size=(batch, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def ask(clients, seconds):
    """Has the processes run side by side, and returns their runs a second, together."""
    for client in clients:
        print(seconds, file=client.stdin, flush=True)
    return sum(float(client.stdout.readline()) for client in clients)


def main(address, model, batch):
    with nullcontext() if address == "cpu" else Delegate(address, require_full=True) as npu:
        load = cache(lambda: Session(model, npu))
        print("connected", flush=True)
        for seconds in map(float, sys.stdin):
            session = load()
            inputs = sample_inputs(session, int(batch))
            runs, start = 0, time.perf_counter()
            while not runs or time.perf_counter() - start < seconds:
                session.run(inputs)
                runs += 1
            print(runs / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
