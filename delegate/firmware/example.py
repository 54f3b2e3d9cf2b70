"""The C++ example, which sets TFLite Micro up and runs the self-test as its one inference.

`NAME_example(arena, size)` returns 0 if all is well, 1 if the model cannot be set up, 2 if it fails
to run, and 3 if an output is wrong. `NAME_ARENA_SECTION` places the arena, and `NAME_NO_MAIN`
leaves out the arena and `main`.
"""

_EXAMPLE = """\
// Written by `delegate compile`: runs {name}_model once. Copy it before you change it.
#include <string.h>

#include "{name}.h"
#include "{name}_resolver.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_log.h"
#include "tensorflow/lite/micro/system_setup.h"

using namespace {name}_tflm;

// Returns 0 if all is well, 1 if set-up fails, 2 if the run fails, and 3 if an output is wrong.
int {name}_example(uint8_t* arena, size_t arena_bytes) {{
  {name}_op_resolver resolver;
  if ({name}_add_ops(resolver) != kTfLiteOk) return 1;
{interpreter}
  if (interpreter.AllocateTensors() != kTfLiteOk) return 1;

  for (size_t i = 0; i < interpreter.inputs_size(); ++i) {{
#ifdef {NAME}_NO_SELF_TEST
    memset(interpreter.input(i)->data.data, 0, interpreter.input(i)->bytes);  // your data goes here
#else
    {name}_self_test_load(i, interpreter.input(i)->data.data);
#endif
  }}

  if (interpreter.Invoke() != kTfLiteOk) return 2;

#ifndef {NAME}_NO_SELF_TEST
  for (size_t i = 0; i < interpreter.outputs_size(); ++i) {{
    const size_t wrong = {name}_self_test_mismatches(i, interpreter.output(i)->data.data);
    if (wrong != 0) {{
      MicroPrintf("{name}: output %d has %d wrong values", int(i), int(wrong));
      return 3;
    }}
  }}
  MicroPrintf("{name}: the self-test passed");
#endif
  return 0;
}}

#ifndef {NAME}_NO_MAIN
#ifdef {NAME}_ARENA_SECTION
__attribute__((section({NAME}_ARENA_SECTION)))
#endif
__attribute__((aligned(16))) static uint8_t {name}_arena[{NAME}_ARENA_BYTES];

int main() {{
  InitializeTarget();{driver}
  return {name}_example({name}_arena, sizeof {name}_arena);
}}
#endif
"""
_PLAIN = "  MicroInterpreter interpreter(GetModel({name}_model), resolver, arena, arena_bytes);"
_WITH_VARIABLES = """\
  MicroAllocator* allocator = MicroAllocator::Create(arena, arena_bytes);
  MicroResourceVariables* variables = MicroResourceVariables::Create(allocator, {count});
  MicroInterpreter interpreter(GetModel({name}_model), resolver, allocator, variables);"""
_DRIVER = "\n  // By now, your board's code must have called ethosu_init and enabled its interrupt."


def example_source(name: str, variable_count: int, has_ethos_u: bool) -> str:
    interpreter = _WITH_VARIABLES if variable_count else _PLAIN
    return _EXAMPLE.format(
        name=name,
        NAME=name.upper(),
        interpreter=interpreter.format(name=name, count=variable_count),
        driver=_DRIVER if has_ethos_u else "",
    )
