"""Starts a command quickly: its server and its own imports load side by side."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise

from delegate.device.client.embedded import starting_early
from delegate.device.wire.addresses import is_address
from delegate.session.device_names import is_cpu, is_pattern

_COMMANDS_ON_A_MODEL = ("run", "explain", "check", "compare", "estimate", "fit", "shrink")


def likely_server(arguments: Sequence[str]) -> AbstractContextManager[None]:
    """A guess, since the parser is among the imports. A wrong one costs only time."""
    if len(arguments) < 2 or arguments[0] not in _COMMANDS_ON_A_MODEL or "--help" in arguments:
        return nullcontext()
    device = "reference"
    for before, word in pairwise(arguments):
        if before == "--device" or word.startswith("--device="):
            device = word.removeprefix("--device=")
    if is_cpu(device) or is_address(device):
        return nullcontext()
    return starting_early(None if is_pattern(device) else device)


@contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the process, so the collector need never look through them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
