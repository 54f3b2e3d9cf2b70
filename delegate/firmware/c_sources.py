"""The C99 header and source: the model as an array, its inputs and outputs, and the self-test.

With `--name net`, the header has:

- `net_model`, aligned to 16 bytes, and `NET_MODEL_BYTES`. Define `NET_MODEL_SECTION` as a string to
  choose its linker section. For a compiler without GCC's attributes, define `NET_MODEL_ATTRIBUTES`.
- `NET_ARENA_BYTES`, which you may define yourself, and `NET_SRAM_CACHE_BYTES` if the NPU's driver
  needs SRAM as a cache.
- For an input called "image": `NET_INPUT_IMAGE_INDEX`, `_TYPE`, `_RANK`, `_SHAPE`, `_ELEMENTS` and
  `_BYTES`. If it is quantized, `_SCALE` and `_ZERO_POINT`, or lists of those if it has several.
  Outputs have the same.
- `NET_PIXEL_MEAN` and `NET_PIXEL_STD`, each of `NET_PIXEL_VALUES`, if it was fitted on images.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from delegate.errors import UnsupportedError
from delegate.firmware.c_text import byte_initializer, in_comment, initializer, literal
from delegate.firmware.edges import EdgeTensor
from delegate.firmware.self_test import SelfTest
from delegate.graph.graph import PixelScaling
from delegate.ir.tensors import Array
from delegate.text import quoted

_C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
}

_HEADER = """\
/* Written by `delegate compile` for {device}. manifest.json has the details. */
#ifndef {NAME}_H_
#define {NAME}_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{body}

#ifdef __cplusplus
}}
#endif

#endif
"""
_MODEL = """\
/* To place it, build {name}.c with {NAME}_MODEL_SECTION defined as a section's name in quotes. */
#define {NAME}_MODEL_BYTES {size}
extern const uint8_t {name}_model[{NAME}_MODEL_BYTES];

/* Align it to 16 bytes. TFLite Micro's optimized kernels may need more than its reference ones. */
#ifndef {NAME}_ARENA_BYTES
#define {NAME}_ARENA_BYTES {arena}
#endif"""
_SELF_TEST_DECLARATIONS = """\
/* Load each input, run the model for the first time, and expect no mismatch in any output. */
void {name}_self_test_load(size_t index, void *input);
size_t {name}_self_test_mismatches(size_t index, const void *output);"""

_SOURCE = """\
/* Written by `delegate compile`. */
#include "{name}.h"

#include <string.h>

#ifndef {NAME}_MODEL_ATTRIBUTES
#ifdef {NAME}_MODEL_SECTION
#define {NAME}_MODEL_ATTRIBUTES __attribute__((aligned(16), section({NAME}_MODEL_SECTION)))
#else
#define {NAME}_MODEL_ATTRIBUTES __attribute__((aligned(16)))
#endif
#endif

{NAME}_MODEL_ATTRIBUTES const uint8_t {name}_model[{NAME}_MODEL_BYTES] = """
_COMPARISON = """
static size_t mismatches_{index}(const uint8_t *output) {{
  size_t count = 0;
  for (size_t at = 0; at != {macro}_BYTES; at += sizeof({macro}_TYPE)) {{
    {macro}_TYPE got, wanted;
    memcpy(&got, output + at, sizeof got);
    memcpy(&wanted, expected_{index} + at, sizeof wanted);
    if ({is_same}) continue;
    if (!({gap} <= {macro}_TOLERANCE)) ++count;
  }}
  return count;
}}
"""
_SELF_TEST_FUNCTIONS = """
void {name}_self_test_load(size_t index, void *input) {{
  switch (index) {{
{loads}    default: (void)input;
  }}
}}

size_t {name}_self_test_mismatches(size_t index, const void *output) {{
  switch (index) {{
{comparisons}    default: (void)output; return SIZE_MAX;
  }}
}}

#endif
"""


@dataclass(frozen=True, kw_only=True)
class CSources:
    name: str
    device: str
    content: bytes
    arena_bytes: int
    cache_bytes: int | None
    inputs: Sequence[EdgeTensor]
    outputs: Sequence[EdgeTensor]
    pixel_scaling: PixelScaling | None
    self_test: SelfTest | None

    def header(self) -> str:
        prefix = self.name.upper()
        parts = [self._filled(_MODEL, size=len(self.content), arena=self.arena_bytes)]
        if self.cache_bytes is not None:
            parts.append(
                "/* The NPU's driver needs this much SRAM as fast memory, beside the arena. */\n"
                f"#define {prefix}_SRAM_CACHE_BYTES {self.cache_bytes}"
            )
        parts.append(
            "/* A real value is (stored value - zero point) * scale. */\n"
            f"#define {prefix}_INPUT_COUNT {len(self.inputs)}\n"
            f"#define {prefix}_OUTPUT_COUNT {len(self.outputs)}"
        )
        parts += [_edge_macros("Input", edge) for edge in self.inputs]
        parts += [_edge_macros("Output", edge) for edge in self.outputs]
        if self.pixel_scaling:
            parts.append(_pixel_macros(prefix, self.pixel_scaling))
        parts.append("\n".join(self._self_test_declarations()))
        return self._filled(_HEADER, device=in_comment(self.device), body="\n\n".join(parts))

    def source(self) -> bytes:
        pieces = [self._filled(_SOURCE).encode(), byte_initializer(self.content), b";\n"]
        if self.self_test:
            pieces += self._self_test_definitions(self.self_test)
        return b"".join(pieces)

    def _self_test_declarations(self) -> Iterator[str]:
        yield self._filled("#ifndef {NAME}_NO_SELF_TEST")
        if self.self_test:
            yield self._filled(_SELF_TEST_DECLARATIONS)
            for edge, tolerance in zip(self.outputs, self.self_test.tolerances, strict=True):
                macro = f"{edge.macro}_TOLERANCE"
                yield f"#ifndef {macro}\n#define {macro} {literal(tolerance)}\n#endif"
        else:
            yield self._filled("#define {NAME}_NO_SELF_TEST /* manifest.json's notes say why */")
        yield "#endif"

    def _self_test_definitions(self, test: SelfTest) -> Iterator[bytes]:
        yield self._filled("\n#ifndef {NAME}_NO_SELF_TEST\n").encode()
        loads = comparisons = ""
        for edge, array in zip(self.inputs, test.inputs, strict=True):
            index = edge.index
            yield _array(f"input_{index}", array)
            loads += f"    case {index}: memcpy(input, input_{index}, {edge.macro}_BYTES); break;\n"
        for edge, array in zip(self.outputs, test.outputs, strict=True):
            index = edge.index
            yield _array(f"expected_{index}", array)
            yield _comparison(edge).encode()
            comparisons += (
                f"    case {index}: return mismatches_{index}((const uint8_t *)output);\n"
            )
        yield self._filled(_SELF_TEST_FUNCTIONS, loads=loads, comparisons=comparisons).encode()

    def _filled(self, template: str, **values: object) -> str:
        return template.format(name=self.name, NAME=self.name.upper(), **values)


def _edge_macros(kind: str, edge: EdgeTensor) -> str:
    if edge.dtype.name not in _C_TYPES:
        raise UnsupportedError(
            f"{kind.lower()} {quoted(edge.name)} is {edge.dtype}, for which C99 has no type"
        )
    values = {
        "INDEX": edge.index,
        "TYPE": _C_TYPES[edge.dtype.name],
        "RANK": len(edge.shape),
        "SHAPE": initializer(edge.shape),
        "ELEMENTS": edge.elements,
        "BYTES": edge.size,
    }
    if (quantization := edge.quantization) and len(quantization.scales) == 1:
        values["SCALE"] = literal(float(quantization.scale))
        values["ZERO_POINT"] = literal(int(quantization.zero_point))
    elif quantization:
        values["SCALES"] = initializer(map(float, quantization.scales))
        values["ZERO_POINTS"] = initializer(map(int, quantization.zero_points))
        values["AXIS"] = quantization.axis
    macros = (f"#define {edge.macro}_{key} {value}" for key, value in values.items())
    return "\n".join([f"/* {kind} {in_comment(edge.name)} */", *macros])


def _pixel_macros(prefix: str, scaling: PixelScaling) -> str:
    count = max(map(len, scaling))
    mean, std = (initializer(map(float, each * (count // len(each)))) for each in scaling)
    return (
        "/* An image's real values are (pixel - mean) / std, for pixels from 0 to 255.\n"
        " * Each list has one value for all channels, or one for each. */\n"
        f"#define {prefix}_PIXEL_VALUES {count}\n"
        f"#define {prefix}_PIXEL_MEAN {mean}\n"
        f"#define {prefix}_PIXEL_STD {std}"
    )


def _array(identifier: str, array: Array) -> bytes:
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return b"\nstatic const uint8_t %s[] = %s;\n" % (identifier.encode(), byte_initializer(data))


def _comparison(edge: EdgeTensor) -> str:
    """The gap between two wide integers may overflow their own type."""
    if edge.dtype.kind == "f":
        is_same = "got == wanted || (got != got && wanted != wanted)"
        gap = "(got > wanted ? got - wanted : wanted - got)"
    else:
        is_same = "got == wanted"
        gap = "(got > wanted ? (uint64_t)got - wanted : (uint64_t)wanted - got)"
    return _COMPARISON.format(index=edge.index, macro=edge.macro, is_same=is_same, gap=gap)
