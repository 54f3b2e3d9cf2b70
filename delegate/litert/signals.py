"""Lets a function that C calls catch what a signal handler raises, such as KeyboardInterrupt."""

import dis
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_AFTER_YIELD_FROM = 2
"""An argument of the RESUME instruction, with which it runs no signal handler."""


def entered_without_signals(function: _Function) -> _Function:
    """Leaves a pending signal until the function's first call or loop, which a `try` can cover.

    A signal that comes while C code runs is handled at the next function's opening RESUME. No `try`
    covers that instruction, and Python has no syntax to say otherwise, so its argument is changed.
    Wrapping the handlers instead would miss any that the application installs later.
    """
    code = function.__code__
    resume = next(step for step in dis.get_instructions(code) if step.opname == "RESUME")
    patched = bytearray(code.co_code)
    patched[resume.offset + 1] = _AFTER_YIELD_FROM
    function.__code__ = code.replace(co_code=bytes(patched))
    return function
