"""Builds the generated C, and calls it."""

import ctypes
import re
import shutil
import subprocess

import numpy as np

from tests.support.data import lacking

STRICT_C = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")


def tool(program, *arguments, cwd):
    if not shutil.which(program):
        lacking(f"{program} is not installed")
    done = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class BuiltSelfTest:
    def __init__(self, firmware, folder):
        firmware.save(folder)
        self._manifest = firmware.to_dict()
        # Megabytes of weights take long to build, and the self-test does not read them.
        source = re.sub(rb"= \{[^}]*\}", b"= {0}", firmware.files["net.c"], count=1)
        (folder / "test.c").write_bytes(source)
        tool("gcc", *STRICT_C, "-shared", "-fPIC", "test.c", "-o", "test.so", cwd=folder)
        self._library = ctypes.CDLL(str(folder / "test.so"))
        self._library.net_self_test_mismatches.restype = ctypes.c_size_t

    def inputs(self):
        arrays = [np.zeros(each["shape"], each["dtype"]) for each in self._manifest["inputs"]]
        for index, array in enumerate(arrays):
            self._library.net_self_test_load(ctypes.c_size_t(index), array.ctypes)
        return arrays

    def mismatches(self, outputs):
        return [
            self._library.net_self_test_mismatches(ctypes.c_size_t(index), np.array(array).ctypes)
            for index, array in enumerate(outputs)
        ]
