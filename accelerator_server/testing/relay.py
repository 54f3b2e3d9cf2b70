"""Passes bytes between two Unix sockets, and can be cut the way that a killed process's are.

gRPC says goodbye to its clients however it is stopped. A process that dies says nothing.
"""

import selectors
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

_CHUNK_BYTES = 2**18


class Relay:
    """Listens at `front`, and joins each client to `back`."""

    def __init__(self, front: Path, back: Path) -> None:
        self._back = back
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._carriers: list[threading.Thread] = []
        front.unlink(missing_ok=True)
        with ExitStack() as stack:
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(front))
            self._listener.listen()
            self._alarm, self._bell = map(stack.enter_context, socket.socketpair())
            self._acceptor = threading.Thread(
                target=self._accept, name="accelerator-relay", daemon=True
            )
            self._acceptor.start()
            self._stack = stack.pop_all()

    def cut(self) -> None:
        """Ends every connection at once, and refuses new ones. The socket's file stays."""
        self._bell.send(b"!")
        self._acceptor.join()
        self._stack.close()
        with self._lock:
            _shut(*self._open)
        for carrier in self._carriers:
            carrier.join()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._alarm, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                ends = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                for end in ends:
                    end.settimeout(None)  # whatever default the application has set
                ends[1].connect_ex(str(self._back))  # if it fails, so does the first read
                with self._lock:
                    self._open.update(ends)
                carrier = threading.Thread(
                    target=self._carry, args=ends, name="accelerator-relay", daemon=True
                )
                self._carriers = [*filter(threading.Thread.is_alive, self._carriers), carrier]
                carrier.start()

    def _carry(self, client: socket.socket, server: socket.socket) -> None:
        replies = threading.Thread(
            target=_pump, args=(server, client), name="accelerator-relay", daemon=True
        )
        with client, server:
            replies.start()
            _pump(client, server)
            replies.join()
            with self._lock:
                self._open -= {client, server}


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_CHUNK_BYTES):
            sink.sendall(data)
    _shut(source, sink)


def _shut(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
