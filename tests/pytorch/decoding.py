"""Greedy decoding with a 4-bit SmolLM2-135M through gRPC, beside ONNX Runtime.

Usage: python -m tests.pytorch.decoding MODEL.onnx
`python -m tests.pytorch.decoder MODEL.onnx` writes the model.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from delegate import Delegate, Session
from delegate.device.client.stream import Stream
from tests.support.processes import resident_mib, server

PROMPT = [[6403, 1980, 253, 655, 28, 665, 436, 253]]
TOKENS = 32


def greedy(step):
    """The tokens, and how many came a second once the prompt was read."""
    tokens = [int(step(np.array(PROMPT)).argmax())]
    start = time.perf_counter()
    while len(tokens) < TOKENS:
        tokens.append(int(step(np.array([tokens[-1:]])).argmax()))
    return tokens, (TOKENS - 1) / (time.perf_counter() - start)


def in_onnx_runtime(path):
    from tests.support.onnx_models import runtime

    session = runtime(path)
    past = {
        x.name: np.zeros([d if isinstance(d, int) else 0 for d in x.shape], "f")
        for x in session.get_inputs()[1:]
    }

    def step(ids):
        logits, *present = session.run(None, {"ids": ids, **past})
        past.update(zip(past, present, strict=True))
        return logits

    return greedy(step)


def measure(path):
    size, sizes, call = Path(path).stat().st_size / 2**20, [], Stream.call

    def counting(stream, request, *limits):
        reply = call(stream, request, *limits)
        sizes.append(
            (
                request.WhichOneof("call"),
                reply.WhichOneof("result"),
                request.ByteSize() + reply.ByteSize(),
            )
        )
        return reply

    carry = {f"present.{i}": f"past.{i}" for i in range(60)}
    with (
        server() as (address, pid),
        Delegate(address, require_full=True) as npu,
        mock.patch.object(Stream, "call", counting),
    ):
        session = Session(path, npu, carry=carry)
        tokens, rate = greedy(lambda ids: session.run(ids)["logits"])
        memory = [round(resident_mib(each, peak=True) / size, 2) for each in (os.getpid(), pid)]
    wanted, their_rate = in_onnx_runtime(path)
    runs = [count for name, _, count in sizes if name == "execute"]
    return {
        "same tokens": tokens == wanted,
        "prepares": sum(result == "prepared" for _, result, _ in sizes),
        "peak memory over the file, client and server": memory,
        "bytes for the second and the last token": [runs[1], runs[-1]],
        "tokens a second, ours and ONNX Runtime's": [round(rate, 1), round(their_rate, 1)],
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]), indent=2))
