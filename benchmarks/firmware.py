"""Builds what `compile` writes against the real TFLite Micro, for a 32-bit host, and runs it.

For each model it finds the least arena in which the example allocates, and prints that beside the
stated one. The self-test must pass, unless `compile` warned of it or the stub of an Ethos-U's
driver is called.
With `arm-none-eabi-g++`, each device's first example is also compiled for a Cortex-M55.

Usage: python -m benchmarks.firmware CHECKOUT --include FLATBUFFERS --include GEMMLOWP
    [--build DIR] [--devices D ...] [--models NAME ...]

CHECKOUT is one of tensorflow/tflite-micro. The others are folders of headers, and FlatBuffers must
be the version that the checkout names.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from bisect import bisect_left
from pathlib import Path

import delegate
from benchmarks.micro_build import MicroBuild
from tests.support.data import manifest, tflite_path
from tests.support.host_models import HOST_MODELS

_STEP = 16
_PASSED, _WRONG_OUTPUT = 0, 3
_MAIN = """
#include <stdlib.h>
#include "net.h"
static bool only_allocates;
#define net_self_test_load(...) (only_allocates ? exit(0) : net_self_test_load(__VA_ARGS__))
#define NET_NO_MAIN
#include "net_example.cc"
int main(int count, char** arguments) {
  only_allocates = count > 2;
  const size_t size = atol(arguments[1]);
  void* arena = nullptr;
  if (posix_memalign(&arena, 16, size)) return 4;
  return net_example(static_cast<uint8_t*>(memset(arena, 0, size)), size);
}
"""


def status_in(program, arena_bytes, *flags):
    return subprocess.run([program, str(arena_bytes), *flags], capture_output=True).returncode


def least_arena(program, stated):
    def runs(steps):
        return status_in(program, steps * _STEP, "--only-allocate") in (_PASSED, _WRONG_OUTPUT)

    return _STEP * bisect_left(range(2 * stated // _STEP), True, key=runs)


def builds_for_cortex_m55(build, folder):
    command = ["arm-none-eabi-g++", "-mcpu=cortex-m55", "-Wall", "-Wextra", "-Werror", *build.flags]
    sources = ["-c", folder / "net_example.cc", "-o", folder / "example.o"]
    return subprocess.run([*command, *sources]).returncode == 0


def judge(build, firmware, must_pass, for_arm):
    """A line of the report, and whether all is well."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "firmware")
        firmware.save(folder)
        (folder / "main.cc").write_text(_MAIN)
        subprocess.run(["gcc", "-m32", "-c", "net.c"], cwd=folder, check=True)
        program = folder / "example"
        build.link([folder / "main.cc", folder / "net.o"], program)
        stated = firmware.arena_bytes
        status, least = status_in(program, stated), least_arena(program, stated)
        is_sound = status == _PASSED or (status == _WRONG_OUTPUT and not must_pass)
        line = f"stated {stated:,}, least {least:,} ({stated - least:+,}), status {status}"
        if for_arm and not builds_for_cortex_m55(build, folder):
            return f"{line}, does not build for a Cortex-M55", False
        return line, is_sound


def study(build, device, models):
    """Whether all is well."""
    results = []
    with delegate.Delegate(device) as npu:
        for name, model in models.items():
            try:
                firmware = delegate.compile(model, npu)
            except delegate.DelegateError as error:
                print(f"{device} {name}: refused: {' '.join(str(error).split())[-110:]}")
                continue
            facts = firmware.to_dict()
            if any(op in facts["missing_ops"] or op.startswith("Signal") for op in facts["ops"]):
                print(f"{device} {name}: needs kernels that are not built here")
                continue
            has_npu = "ethos-u" in facts["ops"]
            for_arm = not results and shutil.which("arm-none-eabi-g++")
            line, is_sound = judge(build, firmware, not (has_npu or facts["notes"]), for_arm)
            host_ops = [op for op in facts["ops"] if op != "ethos-u"] if has_npu else []
            print(f"{device} {name}: {line}", *host_ops, "" if is_sound else "FAILED", flush=True)
            results.append(is_sound)
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--include", action="append", default=[])
    parser.add_argument("--build", help="keep the built runtime here, for the next run")
    parser.add_argument("--devices", nargs="+", default=["tflite-micro", "ethos-u55", "ethos-u85"])
    parser.add_argument("--models", nargs="+", default=[*manifest(), *HOST_MODELS])
    arguments = parser.parse_args()
    models = {
        name: HOST_MODELS[name]() if name in HOST_MODELS else tflite_path(name)
        for name in arguments.models
    }
    with tempfile.TemporaryDirectory() as scratch:
        build = MicroBuild(arguments.checkout, arguments.include, arguments.build or scratch)
        results = [study(build, device, models) for device in arguments.devices]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
