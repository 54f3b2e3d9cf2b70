"""The op resolver's header, which adds exactly the ops that the compiled file has.

An op that TFLite Micro lacks gets room in the resolver, and `NAME_add_missing_ops` is declared and
called for it. The firmware does not link until you define that function.
"""

from collections.abc import Sequence

from delegate.firmware.c_text import in_comment

_REGULAR = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_ARGS
    BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS DEPTH_TO_SPACE DEPTHWISE_CONV_2D
    DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF
    L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PRELU
    QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV UNPACK VAR_HANDLE WHILE ZEROS_LIKE
"""
_SIGNAL = """
    Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
    FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window
"""
METHODS = {
    **{op: "Add" + op.title().replace("_", "") for op in _REGULAR.split()},
    **{f"Signal{op}": f"Add{op}" for op in _SIGNAL.split()},
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "CIRCULAR_BUFFER": "AddCircularBuffer",
    "TFLM_DECODE": "AddDecode",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "ethos-u": "AddEthosU",
}
"""For each op that TFLite Micro has, the method of MicroMutableOpResolver that adds it."""

_HEADER = """\
/* Written by `delegate compile`: the ops that {name}_model needs. */
#ifndef {NAME}_RESOLVER_H_
#define {NAME}_RESOLVER_H_

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

/* TFLite Micro's classes are in one of these namespaces, depending on the release. */
namespace tflite {{ namespace micro {{}} }}
namespace {name}_tflm {{
using namespace tflite;
using namespace tflite::micro;
}}

using {name}_op_resolver = {name}_tflm::MicroMutableOpResolver<{count}>;
{hook}
inline TfLiteStatus {name}_add_ops({name}_op_resolver& resolver) {{
{calls}
}}

#endif
"""
_ETHOS_U_ADVICE = (
    "  /* This adds nothing unless TFLite Micro is built with CO_PROCESSOR=ethos_u. */"
)


def missing_ops(ops: Sequence[str]) -> list[str]:
    return [op for op in ops if op not in METHODS]


def resolver_header(name: str, ops: Sequence[str]) -> str:
    calls = [] if ops else ["  (void)resolver;"]
    for op in ops:
        if op == "ethos-u":
            calls.append(_ETHOS_U_ADVICE)
        if op in METHODS:
            calls.append(f"  TF_LITE_ENSURE_STATUS(resolver.{METHODS[op]}());")
    hook = ""
    if missing := missing_ops(ops):
        names = "".join(f" *   {in_comment(op)}\n" for op in missing)
        hook = (
            f"\n/* TFLite Micro has no kernel for these ops:\n{names}"
            " * Define this function to add yours. The resolver has room for them. */\n"
            f"TfLiteStatus {name}_add_missing_ops({name}_op_resolver& resolver);\n"
        )
    calls.append(
        f"  return {name}_add_missing_ops(resolver);" if missing else "  return kTfLiteOk;"
    )
    return _HEADER.format(
        name=name, NAME=name.upper(), count=max(len(ops), 1), hook=hook, calls="\n".join(calls)
    )
