"""Builds TFLite Micro from a checkout for a 32-bit host, with a stub for the Ethos-U's driver.

The stub checks what it is given, as the driver does, and computes nothing. Signal's kernels are
left out, since they need a library of their own.
"""

import subprocess
from pathlib import Path

# An Arm core aligns 64-bit values to 8 bytes, and has no extended floats.
_LIKE_ARM = ("-m32", "-malign-double", "-msse2", "-mfpmath=sse")
_AS_ITS_MAKEFILE = ("-std=c++17", "-fno-rtti", "-fno-exceptions", "-DTF_LITE_STATIC_MEMORY")
_HEADERS_ONLY = "-DFLATBUFFERS_LOCALE_INDEPENDENT=0"
_SOURCES = (
    "lite/micro/*.cc",
    "lite/micro/arena_allocator/*.cc",
    "lite/micro/memory_planner/*.cc",
    "lite/micro/tflite_bridge/*.cc",
    "lite/micro/kernels/*.cc",
    "lite/micro/kernels/ethos_u/*.cc",
    "lite/core/*/*.cc",
    "lite/kernels/**/*.cc",
    "compiler/**/*.cc",
)
_NOT_NEEDED = ("test", "fake", "mock", "runner", "kernels/ethosu.cc", "internal/tensor_utils.cc")
_STUBS = {
    "ruy/profiler/instrumentation.h": """
#pragma once
namespace ruy { namespace profiler {
struct ScopeLabel { template <typename... Any> explicit ScopeLabel(Any...) {} };
} }
""",
    "ethosu_driver.h": """
#pragma once
#include <stddef.h>
#include <stdint.h>
struct ethosu_driver;
inline ethosu_driver* ethosu_reserve_driver() { return nullptr; }
inline void ethosu_release_driver(ethosu_driver*) {}
inline int ethosu_invoke_v3(ethosu_driver*, const void* commands, int, uint64_t* regions,
                            const size_t*, int count, void*) {
  uint64_t low_bits = reinterpret_cast<uintptr_t>(commands);
  for (int i = 0; i < count; ++i) low_bits |= regions[i];
  return low_bits % 16 ? -1 : 0;
}
""",
    "precompiled.h": """
#include "tensorflow/lite/kernels/internal/common.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
""",
}


class MicroBuild:
    """What is in `folder` from an earlier run is used again."""

    def __init__(self, checkout, includes, folder):
        self._checkout, self._folder = Path(checkout), Path(folder)
        self._library = self._folder / "libmicro.a"
        searched = (checkout, folder, *includes)
        self.flags = [*_AS_ITS_MAKEFILE, _HEADERS_ONLY, *(f"-isystem{each}" for each in searched)]
        self._command = ["g++", *_LIKE_ARM, *self.flags]
        if not self._library.exists():
            self._build()

    def link(self, sources, program):
        command = [*self._compiler(), "-Wall", "-Wextra", "-Werror", *sources, self._library]
        subprocess.run([*command, "-o", program], check=True)

    def _compiler(self):
        return [*self._command, "-include", self._folder / "precompiled.h"]

    def _build(self):
        for name, text in _STUBS.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text)
        subprocess.run([*self._command, "-xc++-header", self._folder / "precompiled.h"], check=True)
        root = self._checkout / "tensorflow"
        names = sorted(str(path.relative_to(root)) for each in _SOURCES for path in root.glob(each))
        objects = []
        for name in names:
            if any(word in name for word in _NOT_NEEDED):
                continue
            objects.append(self._folder / (name.replace("/", "-") + ".o"))
            if not objects[-1].exists():
                command = [*self._compiler(), "-w", "-c", root / name, "-o", objects[-1]]
                subprocess.run(command, check=True)
        subprocess.run(["ar", "rcs", self._library, *objects], check=True)
