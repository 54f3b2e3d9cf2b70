"""Scenarios that would end the process if they went wrong, for a test to run in a child."""

import builtins
import contextlib
import ctypes
import gc
import itertools
import os
import sys

import numpy as np

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.litert import LiteRtDelegate, abi, native
from tests.litert.interpreters import Plugged, chain, floats
from tests.support.litert import REFERENCE, XNNPACK

MODEL, X = chain("RELU", "TANH", "NEG"), floats(2, 3)


class Counting(SimulatedDevice):
    held = 0

    def prepare(self, model, **options):
        self.held += 1
        return super().prepare(model, **options)

    def release(self, handle):
        self.held -= 1
        super().release(handle)


def layouts():
    """Shifts the fields of each struct, as another build of LiteRT might."""
    shifts = [
        ("TfLiteContext", 0),
        ("TfLiteContext", 10),
        ("TfLiteTensor", 0),
        ("TfLiteTensor", 2),
        ("TfLiteTensor", 17),
    ]
    for name, position in [*shifts, ("TfLiteNode", 0)]:
        original = getattr(abi, name)
        fields = list(original._fields_)
        fields.insert(position, ("extra", ctypes.c_void_p))
        setattr(abi, name, type(name, (ctypes.Structure,), {"_fields_": fields}))
        plug_in = LiteRtDelegate(MODEL, Delegate(SimulatedDevice()))
        with contextlib.suppress(RuntimeError, ValueError):
            Plugged(MODEL, plug_in)
        print(plug_in.error)
        setattr(abi, name, original)


def one_round(device, order, number):
    npu = Delegate(device, exclude=["TANH"])
    plug_in = LiteRtDelegate(MODEL, npu)
    plugged = Plugged(MODEL, plug_in, resolver=XNNPACK if number % 5 == 0 else REFERENCE)
    plugged.interpreter._delegates.clear()  # this is the application's own list
    plugged.run([X])
    held = {"delegate": npu, "plug-in": plug_in, "interpreter": plugged}
    if number % 7 == 0:
        plug_in.cycle, plugged.cycle = plug_in, plugged
    del npu, plug_in, plugged
    for name in order:
        if name == "view":
            # It outlives the Python interpreter object, and keeps the native one.
            held[name] = "interpreter" in held and held["interpreter"].interpreter.tensor(0)()
            continue
        del held[name]
        if "interpreter" in held and "view" not in held:
            x = floats(1 + number % 3, 3)
            np.testing.assert_allclose(held["interpreter"].run([x])[0], -np.tanh(x.clip(0)), 1e-5)


def rounds():
    device = Counting()
    orders = itertools.cycle(itertools.permutations(["delegate", "plug-in", "interpreter", "view"]))

    def after(count):
        for number in range(count):
            one_round(device, next(orders), number)
        while gc.collect():
            pass
        return np.array([len(gc.get_objects()), len(os.listdir("/dev/fd"))])  # noqa: PTH208

    before, count = after(24), 500
    growth = after(count) - before
    print(count, len(native._kernels), device.held, *growth)


def at_exit(address):
    npu = Delegate(address, exclude=["TANH"])
    # Modules are cleared one after another, `sys` and `builtins` last.
    for home in (sys.modules[__name__], native, np, sys, builtins):
        home.kept = Plugged(MODEL, LiteRtDelegate(MODEL, npu))
        home.kept.run([X])
    home.kept.cycle = home.kept
    print("ran")


if __name__ == "__main__":
    {"layouts": layouts, "rounds": rounds, "exit": at_exit}[sys.argv[1]](*sys.argv[2:])
