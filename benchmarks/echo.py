"""Bare bytes on a gRPC stream between two processes: what the transport costs by itself.

Usage: python -m benchmarks.echo ADDRESS
"""

import sys
import tempfile
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import grpc

from tests.support.processes import child

_METHOD, _SIZE_BYTES = "/Echo/Answer", 4


@contextmanager
def round_trips():
    """Yields a function that binds one round trip, given the request's and the reply's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        address, requests, replies = f"unix:{folder}/socket", SimpleQueue(), SimpleQueue()
        with child("benchmarks.echo", address) as server:
            server.stdout.readline()
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                call = channel.stream_stream(_METHOD)(iter(requests.get, None))
                reader = threading.Thread(target=lambda: deque(map(replies.put, call), 0))
                reader.start()

                def round_trip(request):
                    requests.put(request)
                    return replies.get()

                try:
                    yield lambda sent, received: partial(
                        round_trip, received.to_bytes(_SIZE_BYTES).ljust(sent)
                    )
                finally:
                    requests.put(None)
                    reader.join()


def _answer(requests, context):
    for request in requests:
        yield bytes(int.from_bytes(request[:_SIZE_BYTES]))


def main(address):
    methods = {"Answer": grpc.stream_stream_rpc_method_handler(_answer)}
    handler = grpc.method_handlers_generic_handler("Echo", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    server.add_insecure_port(address)
    server.start()
    print("listening", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
