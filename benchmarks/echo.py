"""Bare bytes on a gRPC stream between two processes: what the transport costs by itself.

Usage: python -m benchmarks.echo ADDRESS
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import grpc

from accelerator_server import calls
from benchmarks.processes import child
from delegate.client.call import Call

_METHOD, _SIZE_BYTES = "/Echo/Answer", 4


@contextmanager
def round_trips():
    """Yields a function that binds one round trip, given the request's and the reply's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        address, replies = f"unix:{folder}/socket", SimpleQueue()
        with child("benchmarks.echo", address) as server:
            server.stdout.readline()
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                awaited = []
                call = Call(
                    channel,
                    _METHOD,
                    (),
                    spins=True,
                    awaited=awaited,
                    received=lambda reply: (awaited.pop(), replies.put(reply)),
                    ended=lambda *status: None,
                )

                def round_trip(request):
                    awaited.append(request)
                    call.send(request)
                    call.read_for(replies)
                    return replies.get()

                try:
                    yield lambda sent, received: partial(
                        round_trip, received.to_bytes(_SIZE_BYTES).ljust(sent)
                    )
                finally:
                    call.close()


def _answer(call):
    call.accept(lambda: None)
    while request := call.receive():
        call.send(bytes(int.from_bytes(request[:_SIZE_BYTES])))
    call.drain()


def main(address):
    server = grpc.server(ThreadPoolExecutor(1))
    listener = calls.Listener(server, _METHOD, _answer)
    server.add_insecure_port(address)
    server.start()
    listener.start()
    print("listening", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
