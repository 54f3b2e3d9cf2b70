"""A client made of raw gRPC stubs, as one in another language would be."""

import threading
from queue import SimpleQueue

from delegate.device.client.constants import digest
from delegate.device.protocol import Execution
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.generated.accelerator_pb2_grpc import AcceleratorStub
from delegate.device.wire.models import encode_model
from delegate.device.wire.tensors import encode_tensor
from tests.server.samples import X, add_then_relu


class Talk:
    def __init__(self, channel, metadata=()):
        self.outbox = SimpleQueue()
        self.replies = AcceleratorStub(channel).Connect(
            iter(self.outbox.get, None), timeout=60, metadata=metadata
        )

    def send(self, **fields):
        self.outbox.put(pb.Request(**fields))

    def call(self, **fields):
        self.send(**fields)
        return next(self.replies)

    def upload(self, data):
        raw = data.tobytes()
        return self.call(upload=pb.Upload(sha256=digest(data), total_size=len(raw), data=raw))

    def prepare(self, model=None, **options):
        reply = self.call(prepare={**describe(model or add_then_relu()), "options": options})
        assert reply.HasField("prepared"), reply
        return reply.prepared.handle

    def sync(self):
        """Returns once the server has read all that was sent."""
        assert self.upload(X).HasField("done")

    def close(self):
        self.replies.cancel()
        self.outbox.put(None)


class Gate:
    """Stands in for a device's `execute`, and holds each call until it is opened or abandoned."""

    def __init__(self):
        self._open, self._entered = threading.Event(), threading.Semaphore(0)
        self.open = self._open.set

    def __call__(self, handle, inputs, *, abandoned):
        self._entered.release()
        while not (self._open.wait(0.005) or abandoned()):
            pass
        return Execution(inputs)

    def entered(self):
        return self._entered.acquire(timeout=60)


def describe(model):
    message = pb.Model()
    encode_model(model, digest, message)
    return {"device": "reference", "model": message}


def about(addend=None):
    return describe(add_then_relu(addend))


def run_of(handle, *inputs):
    call = pb.Execute(handle=handle)
    for array in inputs or [X]:
        encode_tensor(array, call.inputs.add())
    return call
