"""Mutates model files and requests under a memory cap, and prints what it finds as JSON.

Usage: python -m tests.mutation.campaign tflite|onnx|nnef|requests COUNT [FIRST_SEED]

A find is any exception but a DelegateError, an OP_FAILED, a hang, or a server that has died.
"""

import json
import math
import os
import random
import resource
import signal
import struct
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from queue import SimpleQueue

import grpc
import numpy as np
import onnx
from google.protobuf.message import DecodeError

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice
from accelerator_server.profiles.profile import built_in_names
from delegate import Delegate, DelegateError, Session
from delegate.device.client.constants import digest
from delegate.device.client.embedded import EmbeddedServer
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import decode_model, encode_model
from delegate.device.wire.tensors import encode_dtype, encode_tensor
from delegate.ir.tensors import DTYPES
from delegate.ops import OPS
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of
from tests.conformance.onnx_nodes import cases
from tests.mutation import mutants
from tests.ops.draw import CASES, Draw
from tests.support.rewrites import edited, with_constants_as_inputs, with_unknown_dims

MEMORY_CAP = 4 * 2**30
PATIENCE_SECONDS = 60
MOST_INPUT_ELEMENTS = 10**6
_ITEM_SIZES = {encode_dtype(dtype): dtype.itemsize for dtype in DTYPES.values()}

NNEF = """version 1.0;
extension KHR_enable_operator_expressions;
graph net(x) -> (y, z) {
    x = external(shape = [1, 2, 6, 6]);
    w = constant(shape = [4, 2, 3, 3], value = [0.5]);
    a = conv(x, w, stride = [1, 1], dilation = [1, 1], padding = [(1, 1), (1, 1)], groups = 1);
    b = max_pool(relu(a), size = [1, 1, 2, 2], stride = [1, 1, 2, 2]);
    c = deconv(b, w, stride = [2, 2]);
    p = pad(c, padding = [(0, 0), (0, 0), (1, 2), (0, 1)]);
    d = slice(p, axes = [2], begin = [1], end = [5]);
    e = transpose(multilinear_upsample(d, factor = [2, 2]), axes = [0, 2, 3, 1]);
    [f, g] = split(e, axis = 3, ratios = [1, 1]);
    h = reshape(tile(concat([g, f], axis = 1), repeats = [1, 1, 1, 2]), shape = [4, -1]);
    y = softmax(matmul(h, h, transposeB = true), axes = [1]);
    z = squeeze(mean_reduce(box(c, size = [1, 1, 3, 3]), axes = [2, 3]), axes = [2]);
}"""


class Recorder(SimulatedDevice):
    """Keeps a model, and the inputs that it was run on."""

    def prepare(self, model, **options):
        self.model = model
        return super().prepare(model, **options)

    def execute(self, handle, inputs, **options):
        self.inputs = inputs
        return super().execute(handle, inputs, **options)


def drawn(rng):
    """A sound TFLite model of some op, and its inputs."""
    case = rng.choice(_cases_by_op()[rng.choice(list(_cases_by_op()))])
    draw = Draw(case.op, case.kind, np.random.default_rng(rng.getrandbits(32)))
    outputs = case.build(draw)
    model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
    match rng.randrange(4):
        case 0:
            return with_unknown_dims(model, draw.rng), draw.inputs
        case 1:
            model, constants = with_constants_as_inputs(model)
            return model, draw.inputs | constants
    return model, draw.inputs


@cache
def _cases_by_op():
    return {op: [c for c in CASES if c.op == op] for op in sorted({c.op for c in CASES})}


def tflite_mutant(rng):
    model, _ = drawn(rng)
    if rng.random() < 0.2:
        return mutants.damaged_bytes(rng, model)

    def damage(unpacked):
        for _ in range(rng.choice((1, 1, 2))):
            mutants.damage_tflite(rng, unpacked)

    try:
        return edited(model, damage)
    except (TypeError, OverflowError, struct.error):  # the field cannot hold that
        return tflite_mutant(rng)


def onnx_mutant(rng):
    case, model = rng.choice(list(cases().values())), onnx.ModelProto()
    model.CopyFrom(case.model)
    for info, value in zip(model.graph.input[1:], case.data_sets[0][0][1:], strict=False):
        if isinstance(value, np.ndarray) and rng.random() < 0.7:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
    if rng.random() < 0.2:
        return mutants.damaged_bytes(rng, model.SerializeToString())
    words = ["", *(name for node in model.graph.node for name in (*node.input, *node.output))]
    words.append(rng.choice(list(cases().values())).model.graph.node[0].op_type)
    mutants.damage_message(rng, rng.choice((model, rng.choice(model.graph.node))), words)
    return model.SerializeToString()


def nnef_mutant(rng):
    return mutants.damaged_text(rng, NNEF).encode()


_device = cache(SimulatedDevice)


def try_file(mutant, rng):
    content = mutant(rng)
    name = rng.choice([None, None, "reference", "reference", *built_in_names()])
    try:
        with ExitStack() as stack:
            npu = name and stack.enter_context(Delegate(_device(name), on_error="raise"))
            session = stack.enter_context(Session(content, npu))
            str(session.plan)
            shapes = [[e for e in info.shape if isinstance(e, int)] for info in session.inputs]
            if sum(map(math.prod, shapes)) > MOST_INPUT_ELEMENTS:
                return "loaded"
            session.run(random_inputs(engine_of(session).planning, 0))
    except DelegateError as error:
        return type(error).__name__
    return "ran"


class Requests:
    """Sends damaged requests to a server."""

    def __init__(self, address, stack):
        channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._connect = stack.enter_context(channel).stream_stream(
            "/npu_delegate.v1.Accelerator/Connect", None, pb.Reply.FromString
        )
        self._open()
        stack.callback(self._close)

    def __call__(self, rng):
        recorder = self._sound_run(rng)
        device = rng.choice(["reference"] * 8 + built_in_names())
        prepare, run = pb.Request(id=1, prepare={"device": device}), pb.Request(id=2)
        constants = encode_model(recorder.model, digest, prepare.prepare.model)
        for sha256, data in constants.items():
            chunk = {"sha256": sha256, "total_size": data.nbytes, "data": data.tobytes()}
            self._call(pb.Request(upload=chunk))
            if rng.random() < 0.3:
                self._call(self._damaged(rng, pb.Request(upload=chunk)))
        for array in recorder.inputs:
            encode_tensor(array, run.execute.inputs.add())
        spare_the_model = rng.random() < 0.25
        if not spare_the_model:
            prepare = self._damaged(rng, prepare, rng.choice(["prepare.model"] * 9 + [""]))
        if isinstance(prepare, pb.Request):
            if rng.random() < 0.7:
                _fit_outputs(prepare.prepare.model, constants)
            self._call(pb.Request(query={"device": device, "model": prepare.prepare.model}))
        reply = self._call(prepare)
        if reply and reply.HasField("prepared"):
            run.execute.handle = handle = reply.prepared.handle
            if rng.random() < 0.3:
                run.execute.capture.extend(range(len(recorder.model.operands)))
            if spare_the_model:
                run = self._damaged(rng, run, "execute")
            elif isinstance(prepare, pb.Request):
                _fit_inputs(run.execute, prepare.prepare.model)
            reply = self._call(run)
            self._call(pb.Request(release={"handle": handle}))
        if reply is None:
            return "status"
        result = reply.WhichOneof("result")
        return pb.ResultCode.Name(reply.error.code) if result == "error" else result

    def _sound_run(self, rng):
        recorder, (model, inputs) = Recorder(), drawn(rng)
        with Delegate(recorder) as npu, Session(model, npu) as session:
            session.run(inputs)
        return recorder if hasattr(recorder, "inputs") else self._sound_run(rng)

    def _damaged(self, rng, request, path=""):
        if rng.random() < 0.1:
            return mutants.damaged_bytes(rng, request.SerializeToString())
        part = request
        for name in path.split(".") if path else ():
            part = getattr(part, name)
        if isinstance(part, pb.Model) and rng.random() < 0.4:
            part = rng.choice(part.operations)
        elif isinstance(part, pb.Model) and rng.random() < 0.6:
            part = rng.choice(part.operands)
        for _ in range(rng.choice((1, 1, 2))):
            mutants.damage_message(rng, part, (*mutants.WORDS, *rng.sample(sorted(OPS), 7)))
        return request

    def reopen(self):
        self._close()
        self._open()

    def _close(self):
        self._replies.cancel()
        self._outbox.put(None)

    def _open(self):
        self._outbox = SimpleQueue()
        self._replies = self._connect(iter(self._outbox.get, None))

    def _call(self, request):
        """The reply, or None if the request was no protobuf and its stream ended with a status."""
        content = request if isinstance(request, bytes) else request.SerializeToString()
        try:
            if pb.Request.FromString(content).HasField("cancel"):  # it would get no reply
                return None
        except DecodeError:
            self._outbox.put(content)
            assert self._replies.code() is not grpc.StatusCode.UNAVAILABLE
            self.reopen()
            return None
        self._outbox.put(content)
        reply = next(self._replies)
        assert reply.error.code != pb.OP_FAILED, reply.error.message
        return reply


def _fit_outputs(message, constants):
    """Resizes constants and redeclares outputs to suit the damage, which would else be plain."""
    for operand in message.operands:
        size = math.prod(e.size for e in operand.shape) * _ITEM_SIZES.get(operand.dtype, 0)
        if operand.HasField("data") and size <= MOST_INPUT_ELEMENTS:
            operand.data = np.resize(np.frombuffer(operand.data, np.uint8), size).tobytes()
    with suppress(Exception):  # it is for the server to meet whatever this raises
        model = decode_model(message, {key: data.tobytes() for key, data in constants.items()})
        fitted = model.at_shapes([model.operands[index].shape for index in model.inputs])
        for declared, operand in zip(message.operands, fitted, strict=True):
            if all(isinstance(dim, int) for dim in operand.shape):
                del declared.shape[:]
                declared.shape.extend(pb.Extent(size=dim) for dim in operand.shape)


def _fit_inputs(run, model):
    """Gives a run's inputs the types that a damaged model declares, so that it reaches a kernel."""
    for tensor, index in zip(run.inputs, model.inputs, strict=False):
        operand = model.operands[index]
        if not any(dim.HasField("symbol") for dim in operand.shape):
            tensor.shape[:] = [dim.size for dim in operand.shape]
        tensor.dtype = operand.dtype
        if (count := math.prod(tensor.shape)) <= MOST_INPUT_ELEMENTS:
            data = np.frombuffer(tensor.data, np.uint8)
            tensor.data = np.resize(data, count * _ITEM_SIZES[operand.dtype]).tobytes()


def _hang(*_):
    raise SystemError(f"no answer in {PATIENCE_SECONDS} s")


def main(kind, count, first=0):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    os.environ["MALLOC_ARENA_MAX"] = "2"  # or each of the server's threads reserves 64 MiB
    signal.signal(signal.SIGALRM, _hang)
    files = {"tflite": tflite_mutant, "onnx": onnx_mutant, "nnef": nnef_mutant}
    outcomes, finds = Counter(), {}
    if kind == "onnx":
        cases()  # they take long to make, which is no hang
    with ExitStack() as stack:
        if kind == "requests":  # the server inherits the cap, and is never started again
            server = stack.enter_context(closing(EmbeddedServer([])))
            attempt = Requests(server.address, stack)
        else:
            attempt = partial(try_file, files[kind])
        for seed in range(int(first), int(first) + int(count)):
            signal.alarm(PATIENCE_SECONDS)
            try:
                outcomes[attempt(random.Random(seed))] += 1
            except Exception as error:
                places = traceback.extract_tb(error.__traceback__)[-3:]
                where = " ".join(f"{p.filename.split('/')[-1]}:{p.lineno}" for p in places)
                finds[seed] = f"{error!r:.200} at {where}"
                print(seed, finds[seed], file=sys.stderr, flush=True)
                if isinstance(attempt, Requests):
                    attempt.reopen()
        signal.alarm(0)
    print(json.dumps({"outcomes": outcomes, "finds": finds}))
    return bool(finds)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
