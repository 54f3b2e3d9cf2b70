from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResultCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_ERROR: _ClassVar[ResultCode]
    OUT_OF_MEMORY: _ClassVar[ResultCode]
    INCOMPLETE: _ClassVar[ResultCode]
    UNEXPECTED_NULL: _ClassVar[ResultCode]
    BAD_DATA: _ClassVar[ResultCode]
    OP_FAILED: _ClassVar[ResultCode]
    BAD_STATE: _ClassVar[ResultCode]
    UNMAPPABLE: _ClassVar[ResultCode]
    OUTPUT_INSUFFICIENT_SIZE: _ClassVar[ResultCode]
    UNAVAILABLE_DEVICE: _ClassVar[ResultCode]
    MISSED_DEADLINE_TRANSIENT: _ClassVar[ResultCode]
    MISSED_DEADLINE_PERSISTENT: _ClassVar[ResultCode]
    RESOURCE_EXHAUSTED_TRANSIENT: _ClassVar[ResultCode]
    RESOURCE_EXHAUSTED_PERSISTENT: _ClassVar[ResultCode]
    DEAD_OBJECT: _ClassVar[ResultCode]

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    BOOL: _ClassVar[DataType]
    INT8: _ClassVar[DataType]
    UINT8: _ClassVar[DataType]
    INT16: _ClassVar[DataType]
    UINT16: _ClassVar[DataType]
    INT32: _ClassVar[DataType]
    UINT32: _ClassVar[DataType]
    INT64: _ClassVar[DataType]
    UINT64: _ClassVar[DataType]
    FLOAT16: _ClassVar[DataType]
    FLOAT32: _ClassVar[DataType]
    FLOAT64: _ClassVar[DataType]
    COMPLEX64: _ClassVar[DataType]
    COMPLEX128: _ClassVar[DataType]
    BFLOAT16: _ClassVar[DataType]
    FLOAT8_E4M3FN: _ClassVar[DataType]
    FLOAT8_E4M3FNUZ: _ClassVar[DataType]
    FLOAT8_E5M2: _ClassVar[DataType]
    FLOAT8_E5M2FNUZ: _ClassVar[DataType]
    FLOAT8_E8M0FNU: _ClassVar[DataType]
    FLOAT4_E2M1FN: _ClassVar[DataType]
    INT4: _ClassVar[DataType]
    UINT4: _ClassVar[DataType]
    INT2: _ClassVar[DataType]
    UINT2: _ClassVar[DataType]
NO_ERROR: ResultCode
OUT_OF_MEMORY: ResultCode
INCOMPLETE: ResultCode
UNEXPECTED_NULL: ResultCode
BAD_DATA: ResultCode
OP_FAILED: ResultCode
BAD_STATE: ResultCode
UNMAPPABLE: ResultCode
OUTPUT_INSUFFICIENT_SIZE: ResultCode
UNAVAILABLE_DEVICE: ResultCode
MISSED_DEADLINE_TRANSIENT: ResultCode
MISSED_DEADLINE_PERSISTENT: ResultCode
RESOURCE_EXHAUSTED_TRANSIENT: ResultCode
RESOURCE_EXHAUSTED_PERSISTENT: ResultCode
DEAD_OBJECT: ResultCode
DATA_TYPE_UNSPECIFIED: DataType
BOOL: DataType
INT8: DataType
UINT8: DataType
INT16: DataType
UINT16: DataType
INT32: DataType
UINT32: DataType
INT64: DataType
UINT64: DataType
FLOAT16: DataType
FLOAT32: DataType
FLOAT64: DataType
COMPLEX64: DataType
COMPLEX128: DataType
BFLOAT16: DataType
FLOAT8_E4M3FN: DataType
FLOAT8_E4M3FNUZ: DataType
FLOAT8_E5M2: DataType
FLOAT8_E5M2FNUZ: DataType
FLOAT8_E8M0FNU: DataType
FLOAT4_E2M1FN: DataType
INT4: DataType
UINT4: DataType
INT2: DataType
UINT2: DataType

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesReply(_message.Message):
    __slots__ = ("devices", "takes_pieces")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    TAKES_PIECES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    takes_pieces: bool
    def __init__(self, devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., takes_pieces: bool = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ("name", "description", "dynamic_shapes", "limits", "signedness", "max_partitions", "prefix_only", "lowerings", "float_precision", "rounding", "timing", "version", "runs_many", "tolerance", "compiler", "host_runtime", "variable_dtypes", "signedness16", "file_format")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SIGNEDNESS_FIELD_NUMBER: _ClassVar[int]
    MAX_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_ONLY_FIELD_NUMBER: _ClassVar[int]
    LOWERINGS_FIELD_NUMBER: _ClassVar[int]
    FLOAT_PRECISION_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUNS_MANY_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    COMPILER_FIELD_NUMBER: _ClassVar[int]
    HOST_RUNTIME_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_DTYPES_FIELD_NUMBER: _ClassVar[int]
    SIGNEDNESS16_FIELD_NUMBER: _ClassVar[int]
    FILE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    dynamic_shapes: bool
    limits: _containers.RepeatedScalarFieldContainer[str]
    signedness: str
    max_partitions: int
    prefix_only: bool
    lowerings: Names
    float_precision: str
    rounding: str
    timing: Timing
    version: str
    runs_many: bool
    tolerance: Tolerance
    compiler: str
    host_runtime: str
    variable_dtypes: _containers.RepeatedScalarFieldContainer[str]
    signedness16: str
    file_format: str
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., dynamic_shapes: bool = ..., limits: _Optional[_Iterable[str]] = ..., signedness: _Optional[str] = ..., max_partitions: _Optional[int] = ..., prefix_only: bool = ..., lowerings: _Optional[_Union[Names, _Mapping]] = ..., float_precision: _Optional[str] = ..., rounding: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., version: _Optional[str] = ..., runs_many: bool = ..., tolerance: _Optional[_Union[Tolerance, _Mapping]] = ..., compiler: _Optional[str] = ..., host_runtime: _Optional[str] = ..., variable_dtypes: _Optional[_Iterable[str]] = ..., signedness16: _Optional[str] = ..., file_format: _Optional[str] = ...) -> None: ...

class Tolerance(_message.Message):
    __slots__ = ("steps", "wide_steps", "relative")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WIDE_STEPS_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_FIELD_NUMBER: _ClassVar[int]
    steps: int
    wide_steps: int
    relative: float
    def __init__(self, steps: _Optional[int] = ..., wide_steps: _Optional[int] = ..., relative: _Optional[float] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("clock_hz", "launch_cycles", "transfer_cycles_per_byte", "macs_per_cycle", "basis", "host", "host_mac_cycles", "host_float_mac_cycles", "host_element_cycles", "crossing_cycles", "shares_sram", "stands_in_for")
    CLOCK_HZ_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_CYCLES_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_CYCLES_PER_BYTE_FIELD_NUMBER: _ClassVar[int]
    MACS_PER_CYCLE_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    HOST_MAC_CYCLES_FIELD_NUMBER: _ClassVar[int]
    HOST_FLOAT_MAC_CYCLES_FIELD_NUMBER: _ClassVar[int]
    HOST_ELEMENT_CYCLES_FIELD_NUMBER: _ClassVar[int]
    CROSSING_CYCLES_FIELD_NUMBER: _ClassVar[int]
    SHARES_SRAM_FIELD_NUMBER: _ClassVar[int]
    STANDS_IN_FOR_FIELD_NUMBER: _ClassVar[int]
    clock_hz: float
    launch_cycles: float
    transfer_cycles_per_byte: float
    macs_per_cycle: float
    basis: str
    host: str
    host_mac_cycles: float
    host_float_mac_cycles: float
    host_element_cycles: float
    crossing_cycles: float
    shares_sram: bool
    stands_in_for: str
    def __init__(self, clock_hz: _Optional[float] = ..., launch_cycles: _Optional[float] = ..., transfer_cycles_per_byte: _Optional[float] = ..., macs_per_cycle: _Optional[float] = ..., basis: _Optional[str] = ..., host: _Optional[str] = ..., host_mac_cycles: _Optional[float] = ..., host_float_mac_cycles: _Optional[float] = ..., host_element_cycles: _Optional[float] = ..., crossing_cycles: _Optional[float] = ..., shares_sram: bool = ..., stands_in_for: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "timeout_seconds", "query", "upload", "prepare", "execute", "release", "cancel", "compile", "serialize", "piece", "traceparent")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    EXECUTE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    SERIALIZE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout_seconds: float
    query: Query
    upload: Upload
    prepare: Prepare
    execute: Execute
    release: Release
    cancel: Cancel
    compile: Compile
    serialize: Serialize
    piece: Piece
    traceparent: str
    def __init__(self, id: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., upload: _Optional[_Union[Upload, _Mapping]] = ..., prepare: _Optional[_Union[Prepare, _Mapping]] = ..., execute: _Optional[_Union[Execute, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., compile: _Optional[_Union[Compile, _Mapping]] = ..., serialize: _Optional[_Union[Serialize, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "error", "missing", "verdicts", "prepared", "executed", "done", "compiled", "serialized", "piece")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    EXECUTED_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    SERIALIZED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: Error
    missing: MissingConstants
    verdicts: Verdicts
    prepared: Prepared
    executed: Executed
    done: Done
    compiled: Compiled
    serialized: Serialized
    piece: Piece
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., missing: _Optional[_Union[MissingConstants, _Mapping]] = ..., verdicts: _Optional[_Union[Verdicts, _Mapping]] = ..., prepared: _Optional[_Union[Prepared, _Mapping]] = ..., executed: _Optional[_Union[Executed, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., compiled: _Optional[_Union[Compiled, _Mapping]] = ..., serialized: _Optional[_Union[Serialized, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("device", "model", "options", "for_host")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FOR_HOST_FIELD_NUMBER: _ClassVar[int]
    device: str
    model: Model
    options: CompileOptions
    for_host: bool
    def __init__(self, device: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., options: _Optional[_Union[CompileOptions, _Mapping]] = ..., for_host: bool = ...) -> None: ...

class CompileOptions(_message.Message):
    __slots__ = ("allow_fp16", "preference", "priority", "sram_bytes", "least_sram", "figures_only")
    ALLOW_FP16_FIELD_NUMBER: _ClassVar[int]
    PREFERENCE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEAST_SRAM_FIELD_NUMBER: _ClassVar[int]
    FIGURES_ONLY_FIELD_NUMBER: _ClassVar[int]
    allow_fp16: bool
    preference: str
    priority: str
    sram_bytes: int
    least_sram: bool
    figures_only: bool
    def __init__(self, allow_fp16: bool = ..., preference: _Optional[str] = ..., priority: _Optional[str] = ..., sram_bytes: _Optional[int] = ..., least_sram: bool = ..., figures_only: bool = ...) -> None: ...

class Verdicts(_message.Message):
    __slots__ = ("verdicts",)
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    def __init__(self, verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("reasons", "cost", "permanent", "costly")
    REASONS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    PERMANENT_FIELD_NUMBER: _ClassVar[int]
    COSTLY_FIELD_NUMBER: _ClassVar[int]
    reasons: _containers.RepeatedCompositeFieldContainer[Reason]
    cost: Cost
    permanent: bool
    costly: _containers.RepeatedCompositeFieldContainer[Reason]
    def __init__(self, reasons: _Optional[_Iterable[_Union[Reason, _Mapping]]] = ..., cost: _Optional[_Union[Cost, _Mapping]] = ..., permanent: bool = ..., costly: _Optional[_Iterable[_Union[Reason, _Mapping]]] = ...) -> None: ...

class Cost(_message.Message):
    __slots__ = ("compute_cycles", "memory_cycles", "macs", "memory_bytes", "sram_bytes", "min_sram_bytes", "flash_bytes")
    COMPUTE_CYCLES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_CYCLES_FIELD_NUMBER: _ClassVar[int]
    MACS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    MIN_SRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    compute_cycles: float
    memory_cycles: float
    macs: int
    memory_bytes: int
    sram_bytes: int
    min_sram_bytes: int
    flash_bytes: int
    def __init__(self, compute_cycles: _Optional[float] = ..., memory_cycles: _Optional[float] = ..., macs: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., sram_bytes: _Optional[int] = ..., min_sram_bytes: _Optional[int] = ..., flash_bytes: _Optional[int] = ...) -> None: ...

class Reason(_message.Message):
    __slots__ = ("code", "message", "quantity", "found", "allowed", "minimum", "maximum", "multiple_of", "same_as")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    QUANTITY_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_FIELD_NUMBER: _ClassVar[int]
    MULTIPLE_OF_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    quantity: str
    found: Scalar
    allowed: _containers.RepeatedCompositeFieldContainer[Scalar]
    minimum: Scalar
    maximum: Scalar
    multiple_of: Scalar
    same_as: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., quantity: _Optional[str] = ..., found: _Optional[_Union[Scalar, _Mapping]] = ..., allowed: _Optional[_Iterable[_Union[Scalar, _Mapping]]] = ..., minimum: _Optional[_Union[Scalar, _Mapping]] = ..., maximum: _Optional[_Union[Scalar, _Mapping]] = ..., multiple_of: _Optional[_Union[Scalar, _Mapping]] = ..., same_as: _Optional[str] = ...) -> None: ...

class Scalar(_message.Message):
    __slots__ = ("flag", "integer", "real", "text")
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    flag: bool
    integer: int
    real: float
    text: str
    def __init__(self, flag: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("sha256", "total_size", "offset", "data")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    sha256: bytes
    total_size: int
    offset: int
    data: bytes
    def __init__(self, sha256: _Optional[bytes] = ..., total_size: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class MissingConstants(_message.Message):
    __slots__ = ("sha256",)
    SHA256_FIELD_NUMBER: _ClassVar[int]
    sha256: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, sha256: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Prepare(_message.Message):
    __slots__ = ("device", "model", "options", "serialized")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SERIALIZED_FIELD_NUMBER: _ClassVar[int]
    device: str
    model: Model
    options: CompileOptions
    serialized: bytes
    def __init__(self, device: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., options: _Optional[_Union[CompileOptions, _Mapping]] = ..., serialized: _Optional[bytes] = ...) -> None: ...

class Serialize(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class Serialized(_message.Message):
    __slots__ = ("content",)
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    def __init__(self, content: _Optional[bytes] = ...) -> None: ...

class Prepared(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class Compile(_message.Message):
    __slots__ = ("device", "sha256", "options", "samples")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    device: str
    sha256: bytes
    options: CompileOptions
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    def __init__(self, device: _Optional[str] = ..., sha256: _Optional[bytes] = ..., options: _Optional[_Union[CompileOptions, _Mapping]] = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class Compiled(_message.Message):
    __slots__ = ("verdicts", "content", "sram_bytes", "flash_bytes", "dram_bytes", "arguments", "config", "file_bytes", "sram_is_cache", "constants_in_sram", "arena_bytes", "results")
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    SRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SRAM_IS_CACHE_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_IN_SRAM_FIELD_NUMBER: _ClassVar[int]
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    verdicts: Verdicts
    content: bytes
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    arguments: _containers.RepeatedScalarFieldContainer[str]
    config: str
    file_bytes: int
    sram_is_cache: bool
    constants_in_sram: bool
    arena_bytes: int
    results: _containers.RepeatedCompositeFieldContainer[Sample]
    def __init__(self, verdicts: _Optional[_Union[Verdicts, _Mapping]] = ..., content: _Optional[bytes] = ..., sram_bytes: _Optional[int] = ..., flash_bytes: _Optional[int] = ..., dram_bytes: _Optional[int] = ..., arguments: _Optional[_Iterable[str]] = ..., config: _Optional[str] = ..., file_bytes: _Optional[int] = ..., sram_is_cache: bool = ..., constants_in_sram: bool = ..., arena_bytes: _Optional[int] = ..., results: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ...) -> None: ...

class Execute(_message.Message):
    __slots__ = ("handle", "inputs", "capture", "runs", "hold", "takes_pieces")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    TAKES_PIECES_FIELD_NUMBER: _ClassVar[int]
    handle: int
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    capture: _containers.RepeatedScalarFieldContainer[int]
    runs: int
    hold: _containers.RepeatedScalarFieldContainer[int]
    takes_pieces: bool
    def __init__(self, handle: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., capture: _Optional[_Iterable[int]] = ..., runs: _Optional[int] = ..., hold: _Optional[_Iterable[int]] = ..., takes_pieces: bool = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("total_size", "data")
    TOTAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    total_size: int
    data: bytes
    def __init__(self, total_size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Executed(_message.Message):
    __slots__ = ("outputs", "captured", "memory_plans", "seconds")
    class CapturedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Tensor
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_PLANS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    captured: _containers.MessageMap[int, Tensor]
    memory_plans: int
    seconds: float
    def __init__(self, outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., captured: _Optional[_Mapping[int, Tensor]] = ..., memory_plans: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    def __init__(self, request_id: _Optional[int] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "operations")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    code: ResultCode
    message: str
    operations: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, code: _Optional[_Union[ResultCode, str]] = ..., message: _Optional[str] = ..., operations: _Optional[_Iterable[int]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("operands", "operations", "inputs", "outputs")
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    operands: _containers.RepeatedCompositeFieldContainer[Operand]
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, operands: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ...) -> None: ...

class Operand(_message.Message):
    __slots__ = ("dtype", "shape", "quantization", "data", "sha256", "name", "planned_shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLANNED_SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedCompositeFieldContainer[Extent]
    quantization: Quantization
    data: bytes
    sha256: bytes
    name: str
    planned_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ..., data: _Optional[bytes] = ..., sha256: _Optional[bytes] = ..., name: _Optional[str] = ..., planned_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ("size", "symbol")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    size: int
    symbol: str
    def __init__(self, size: _Optional[int] = ..., symbol: _Optional[str] = ...) -> None: ...

class Quantization(_message.Message):
    __slots__ = ("scales", "zero_points", "axis", "source_type")
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINTS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    zero_points: _containers.RepeatedScalarFieldContainer[int]
    axis: int
    source_type: str
    def __init__(self, scales: _Optional[_Iterable[float]] = ..., zero_points: _Optional[_Iterable[int]] = ..., axis: _Optional[int] = ..., source_type: _Optional[str] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("op", "attributes", "inputs", "outputs")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    op: str
    attributes: _containers.MessageMap[str, Attribute]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, op: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("flag", "integer", "real", "text", "list")
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    flag: bool
    integer: int
    real: float
    text: str
    list: AttributeList
    def __init__(self, flag: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., list: _Optional[_Union[AttributeList, _Mapping]] = ...) -> None: ...

class AttributeList(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Attribute]
    def __init__(self, items: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "held", "in_pieces")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    IN_PIECES_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    held: int
    in_pieces: int
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., held: _Optional[int] = ..., in_pieces: _Optional[int] = ...) -> None: ...
