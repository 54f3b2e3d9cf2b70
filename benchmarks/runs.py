"""Times whole runs beside LiteRT and ONNX Runtime, and splits a run through gRPC into its parts.

Usage: python -m benchmarks.runs [MODEL_NAME]...
"""

import sys
import time
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from threadpoolctl import threadpool_limits

from accelerator_server import SimulatedDevice
from benchmarks.client import sample_inputs
from benchmarks.echo import round_trips
from benchmarks.timing import ROUNDS, interleaved, milliseconds, spread
from delegate import Delegate, Session
from delegate.device.wire import answers
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.tensors import decode_tensor, encode_tensor
from delegate.text import table
from tests.support import litert
from tests.support.data import tflite_path

MOBILENET, MINILM = "mobilenet_v2_224_int8", "minilm"
SMALL = ["mlperf_kws_int8", "mlperf_resnet_int8", "mlperf_vww_int8"]
FLOAT = ["mlperf_resnet_float", "mlperf_vww_float"]
MODELS = [MOBILENET, *SMALL, *FLOAT, MINILM]

_RESOLVERS = {"REF": litert.REFERENCE, "OPT": litert.OPTIMIZED, "XNNPACK": litert.XNNPACK}
_PEERS = [*_RESOLVERS, "ONNX Runtime"]
_STREAMED = 256
_WARM_UP_SECONDS = 2
_PARTS = ["Kernels", "Codec", "Transport"]


class _Recording(SimulatedDevice):
    def execute(self, handle, inputs, **options):
        self.inputs, self.again = inputs, partial(super().execute, handle, inputs)
        return self.again()


def model_path(name):
    if name == MINILM:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return tflite_path(name)


def _peers(name, inputs):
    path = model_path(name)
    if name != MINILM:
        return {k: partial(litert.LiteRt(path, r).run, inputs) for k, r in _RESOLVERS.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return {"ONNX Runtime": partial(onnxruntime.InferenceSession(path, options).run, None, inputs)}


def _codec(inputs, execution):
    """Encodes and decodes a request and its reply. Returns their sizes."""
    request, reply = pb.Request(), pb.Reply()
    for array in inputs:
        encode_tensor(array, request.execute.inputs.add())
    for tensor in pb.Request.FromString(sent := request.SerializeToString()).execute.inputs:
        decode_tensor(tensor)
    answers.encode_execution(execution, reply.executed)
    answers.decode_execution(pb.Reply.FromString(received := reply.SerializeToString()).executed)
    return len(sent), len(received)


def _prepared(path, npu):
    """A session, and the seconds from the file to its first result."""
    start = time.perf_counter()
    session = Session(path, npu)
    session.run(sample_inputs(session))
    return session, time.perf_counter() - start


def _warm_up(run):
    """A process loads the fused loops once its kernels have run for a second."""
    start = time.perf_counter()
    while time.perf_counter() - start < _WARM_UP_SECONDS:
        run()


def _measure(name, npu, round_trip):
    path, device = model_path(name), _Recording()
    (remote, on_device), (local, on_cpu) = _prepared(path, npu), _prepared(path, None)
    inputs = sample_inputs(remote)
    with remote, local, Delegate(device) as in_process, Session(path, in_process) as recorded:
        assert len(recorded.plan.partitions) == 1, "the parts are those of a single partition"
        recorded.run(inputs)
        for session in (remote, local):
            _warm_up(partial(session.run, inputs))
        codec = partial(_codec, device.inputs, device.again())
        ours = {"CPU path": partial(local.run, inputs), "gRPC": partial(remote.run, inputs)}
        if name in SMALL:
            ours["run_many"] = lambda: list(remote.run_many([inputs] * _STREAMED))
        parts = {"Kernels": device.again, "Codec": codec, "Transport": round_trip(*codec())}
        times = interleaved(_peers(name, inputs) | ours | parts)
    if name in SMALL:
        times["run_many"] = times["run_many"] / _STREAMED
    return times | {"Prepare on the CPU": on_cpu, "Prepare through gRPC": on_device}


def report(names):
    """Prints the tables. Returns each model's seconds, by what was timed and by round."""
    with (
        threadpool_limits(1),
        Delegate(require_full=True, on_error="raise") as npu,
        round_trips() as round_trip,
    ):
        measured = {name: _measure(name, npu, round_trip) for name in names}
    columns = [
        *_PEERS,
        "CPU path",
        "gRPC",
        "run_many",
        "Prepare on the CPU",
        "Prepare through gRPC",
    ]
    totals = [["Model", *columns]]
    ratios = [["Model", "Beside", "CPU path", "gRPC"]]
    parts = [["Model", "gRPC", *_PARTS, "Python and the rest"]]
    for name, times in measured.items():
        totals.append([name, *(milliseconds(times[c]) if c in times else "" for c in columns)])
        ratios += [
            [name, peer, *(spread(times[ours] / times[peer]) for ours in ("CPU path", "gRPC"))]
            for peer in _PEERS
            if peer in times
        ]
        split = [times[part] for part in _PARTS]
        rest = times["gRPC"] - np.sum(split, 0)
        parts.append([name, *map(milliseconds, (times["gRPC"], *split, rest))])
    print(f"Milliseconds: medians of {ROUNDS} interleaved rounds.", *table(totals), "", sep="\n")
    print("Ratios, with quartiles.", *table(ratios), "", sep="\n")
    print("A run through gRPC, in milliseconds.", *table(parts), "", sep="\n")
    return measured


if __name__ == "__main__":
    report(sys.argv[1:] or MODELS)
