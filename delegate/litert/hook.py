"""The one private part of LiteRT that the plug-in needs, and the versions that are known to fit.

An interpreter's only public way to take a delegate is a shared library, which needs a compiler. It
asks each of its `experimental_delegates` for a C pointer through a private method.
"""

import sys
from typing import Any

from delegate.errors import UnsupportedError
from delegate.extras import needs_extra

with needs_extra("litert", "the LiteRT plug-in"):
    import ai_edge_litert
    import cffi  # noqa: F401

if sys.platform == "win32":  # arrays that LiteRT frees must come from its own C runtime there
    raise UnsupportedError("the LiteRT plug-in does not run on Windows; use a Session")

VERSIONS = ("2.3.0", "2.4.1")
"""The releases that have this hook and the layouts in `abi.py`. Each is tested."""


def check_version() -> None:
    if (version := ai_edge_litert.__version__) not in VERSIONS:
        raise UnsupportedError(
            f"the plug-in works with ai-edge-litert {' and '.join(VERSIONS)}, but {version} is"
            f" installed; install 'ai-edge-litert=={VERSIONS[-1]}', or use a Session"
        )


class NativeDelegate:
    """What an interpreter takes for a delegate: the address of a `TfLiteDelegate`."""

    def __init__(self, address: int) -> None:
        self._address = address

    def _get_native_delegate_pointer(self) -> int:
        return self._address


def undelegated(interpreter: Any) -> list[str]:
    """The operators of the main graph that no delegate has taken. LiteRT has no public way to
    ask."""
    check_version()
    operators = interpreter._get_ops_details()
    # A delegate's kernel has the inputs and outputs of all that it replaces, and comes after them.
    producers = {int(index): op for op in operators for index in op["outputs"]}
    wanted = [int(details["index"]) for details in interpreter.get_output_details()]
    left = []
    seen = set(wanted)
    for index in wanted:
        if op := producers.get(index):
            left += [] if op["op_name"] == "DELEGATE" else [op["op_name"]]
            wanted += (fresh := set(map(int, op["inputs"])) - seen)
            seen |= fresh
    return left
