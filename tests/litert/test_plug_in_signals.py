"""Ctrl-C that comes while LiteRT runs, so that Python first sees it on entering a callback."""

import ctypes
import inspect
import operator
import signal
from collections import deque
from functools import partial
from pathlib import Path

import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.litert import LiteRtDelegate, native
from tests.litert.interpreters import Plugged, assert_same, chain, floats
from tests.support.litert import LiteRt

MODEL, X = chain("TANH", "NEG"), floats(2, 3)


@pytest.fixture
def plug_in():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Delegate(SimulatedDevice(), exclude=["TANH"]) as npu:
        yield LiteRtDelegate(MODEL, npu)
    signal.signal(signal.SIGINT, previous)


def interrupted(function, *arguments):
    """Raises SIGINT and calls a C function, with no bytecode in between to handle the signal."""
    interrupt = partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT))
    deque(map(operator.call, [interrupt, partial(function, *arguments)]))


@pytest.mark.parametrize("step", ["ModifyGraphWithDelegate", "AllocateTensors", "Invoke"])
def test_the_call_fails_and_the_next_one_works(step, plug_in):
    plugged = Plugged(MODEL, plug_in)
    interpreter, argument = plugged.interpreter, 0
    if step == "ModifyGraphWithDelegate":
        interpreter, argument = Plugged(MODEL).interpreter, plug_in._get_native_delegate_pointer()
    elif step == "AllocateTensors":
        interpreter.resize_tensor_input(0, [5, 3])
    else:
        plugged.run([-X])
    with pytest.raises((RuntimeError, ValueError), match="KeyboardInterrupt"):
        interrupted(getattr(interpreter._interpreter, step), argument)
    assert isinstance(plug_in.error, KeyboardInterrupt)
    assert_same(plugged, LiteRt(MODEL), X)


def test_a_second_one_while_the_first_is_reported_still_fails_the_call(plug_in, mocker):
    plugged = Plugged(MODEL, plug_in)
    plugged.run([X])
    mocker.patch.object(native, "_report", side_effect=KeyboardInterrupt)
    with pytest.raises(RuntimeError, match="failed to invoke"):
        interrupted(plugged.interpreter._interpreter.Invoke, 0)


def test_one_while_litert_replaces_the_nodes_fails_the_constructor(plug_in, mocker):
    mocker.patch.object(native, "_ints", side_effect=KeyboardInterrupt)  # `init` is its first user
    with pytest.raises((RuntimeError, ValueError), match="KeyboardInterrupt"):
        Plugged(MODEL, plug_in)
    assert isinstance(plug_in.error, KeyboardInterrupt)


def test_one_while_an_interpreter_is_freed_is_reported_and_leaks_no_kernel(plug_in, mocker):
    plugged = Plugged(MODEL, plug_in)
    plugged.run([X])
    held, key = [plugged.interpreter._interpreter], max(native._kernels)
    hook = mocker.patch("sys.unraisablehook")
    del plugged
    interrupted(held.clear)
    assert key not in native._kernels
    assert hook.call_args.args[0].exc_type is KeyboardInterrupt


def test_the_callbacks_are_as_python_compiled_them():
    source = Path(native.__file__).read_text()
    compiled = {c.co_name: c for c in compile(source, "", "exec").co_consts if inspect.iscode(c)}
    for function in (native._init, native._free):
        assert function.__code__.co_code == compiled[function.__name__].co_code
