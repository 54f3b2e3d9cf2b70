"""The C layouts of LiteRT's `tflite/core/c/common.h`."""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)

OK, ERROR = 0, 1
ALLOW_DYNAMIC_TENSORS = 1
MAPPED, DYNAMIC, FIXED_AT_PREPARE = 1, 4, 5
"""`kTfLiteMmapRo`, `kTfLiteDynamic` and `kTfLitePersistentRo`. The last two are on the heap."""
TYPES = (
    *("none", "float32", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8"),
    *("float16", "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16"),
)
"""The first values of `TfLiteType`, which is not numbered as the file's types are."""


class TfLiteTensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("data", c_void_p),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_void_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int64),
        ("quantization", c_void_p),
        ("sparsity", c_void_p),
        ("dims_signature", c_void_p),
    )


class TfLiteNode(Structure):
    """Only its first fields."""

    _fields_ = (
        *((name, c_void_p) for name in ("inputs", "outputs", "intermediates", "temporaries")),
        ("user_data", c_void_p),
    )


class TfLiteDelegateParams(Structure):
    _fields_ = tuple((name, c_void_p) for name in ("delegate", "nodes", "inputs", "outputs"))


INIT = "uintptr_t(uintptr_t, uintptr_t, size_t)"
FREE = "void(uintptr_t, uintptr_t)"
CALL = "int(uintptr_t, uintptr_t)"
"""A delegate's `Prepare`, and a kernel's `prepare` and `invoke`."""


class TfLiteRegistration(Structure):
    _fields_ = (
        ("init", c_void_p),
        ("free", c_void_p),
        ("prepare", c_void_p),
        ("invoke", c_void_p),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("registration_external", c_void_p),
        ("async_kernel", c_void_p),
        ("inplace_operator", c_uint64),
    )


class TfLiteDelegate(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", c_void_p),
        ("buffer_handle_functions", c_void_p * 3),
        ("flags", c_int64),
        ("opaque_delegate_builder", c_void_p),
    )


_Out = POINTER(c_void_p)


class TfLiteContext(Structure):
    _fields_ = (
        ("tensors_size", c_size_t),
        ("GetExecutionPlan", CFUNCTYPE(c_int, c_void_p, _Out)),
        ("tensors", c_void_p),
        ("impl", c_void_p),
        ("ResizeTensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("ReportError", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("AddTensors", c_void_p),
        ("GetNodeAndRegistration", CFUNCTYPE(c_int, c_void_p, c_int, _Out, _Out)),
        ("ReplaceNodeSubsets", CFUNCTYPE(c_int, c_void_p, TfLiteRegistration, c_void_p, c_void_p)),
        ("recommended_num_threads", c_int),
        ("external_context_functions", c_void_p * 2),
        ("allow_fp32_relax_to_fp16", c_bool),
        ("profiler", c_void_p),
        ("micro_functions", c_void_p * 5),
        ("PreviewPartitioning", CFUNCTYPE(c_int, c_void_p, c_void_p, _Out, POINTER(c_int))),
        ("tensor_functions", c_void_p * 2),
        ("GetModelMetadata", c_void_p),
        ("AcquireSubgraphContext", CFUNCTYPE(c_int, c_void_p, c_int, _Out)),
        ("ReleaseSubgraphContext", CFUNCTYPE(c_int, c_void_p, c_int)),
    )


def looks_like_context(context: TfLiteContext) -> bool:
    """Whether the fields that we call point into one library, and those that hold data do not."""
    fields = [getattr(context, name) for name, *_ in TfLiteContext._fields_]
    called = [value for value in fields if hasattr(value, "argtypes")]
    libraries = {_library(ctypes.cast(function, c_void_p).value) for function in called}
    return len(libraries) == 1 and None not in libraries and _library(context.impl) is None


def _library(address: int | None) -> int | None:
    """The base address of the shared library that holds an address."""
    info = (c_void_p * 4)()
    return info[1] if ctypes.CDLL(None).dladdr(c_void_p(address), info) else None
