"""A device's answers and errors, to and from their wire form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar, cast, get_args

import grpc

from delegate.device.protocol import (
    Compilation,
    Cost,
    DeviceInfo,
    DeviceTolerance,
    Execution,
    FileFormat,
    FloatPrecision,
    Preference,
    Priority,
    Reason,
    Rounding,
    Scalar,
    Signedness,
    Timing,
    Verdict,
)
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import Bulk
from delegate.device.wire.tensors import decode_tensor, encode_dtype, encode_tensor
from delegate.errors import DeviceError, ResultCode
from delegate.ir.tensors import Array
from delegate.text import printable, quoted

_Record = TypeVar("_Record", Timing, Cost, DeviceTolerance)

_CODES: dict[int, ResultCode] = {getattr(pb, code): code for code in ResultCode}
_CHOICES = {"preference": get_args(Preference), "priority": get_args(Priority)}
_STATUS_CODES = {
    grpc.StatusCode.DEADLINE_EXCEEDED: ResultCode.MISSED_DEADLINE_TRANSIENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResultCode.RESOURCE_EXHAUSTED_TRANSIENT,
    grpc.StatusCode.UNIMPLEMENTED: ResultCode.UNAVAILABLE_DEVICE,
}


def encode_info(info: DeviceInfo, runs_many: bool = False) -> pb.DeviceInfo:
    return pb.DeviceInfo(
        name=info.name,
        description=info.description,
        version=info.version,
        runs_many=runs_many,
        dynamic_shapes=info.dynamic_shapes,
        limits=info.limits,
        signedness=info.signedness.removeprefix("any"),
        signedness16=info.signedness16.removeprefix("any"),
        file_format=info.file_format.removeprefix("tflite"),
        max_partitions=info.max_partitions,
        prefix_only=info.prefix_only,
        lowerings=None if info.lowerings is None else pb.Names(names=info.lowerings),
        float_precision=info.float_precision.removeprefix("float32"),
        rounding=info.rounding.removeprefix("reference"),
        timing=pb.Timing(**vars(info.timing)) if info.timing else None,
        tolerance=pb.Tolerance(**vars(info.tolerance)),
        variable_dtypes=info.variable_dtypes,
        compiler=info.compiler,
        host_runtime=info.host_runtime,
    )


def decode_info(message: pb.DeviceInfo) -> DeviceInfo:
    return DeviceInfo(
        message.name,
        description=message.description,
        version=message.version,
        dynamic_shapes=message.dynamic_shapes,
        limits=tuple(message.limits),
        signedness=cast(Signedness, message.signedness or "any"),
        signedness16=cast(Signedness, message.signedness16 or "any"),
        file_format=cast(FileFormat, message.file_format or "tflite"),
        max_partitions=message.max_partitions if message.HasField("max_partitions") else None,
        prefix_only=message.prefix_only,
        lowerings=tuple(message.lowerings.names) if message.HasField("lowerings") else None,
        float_precision=cast(FloatPrecision, message.float_precision or "float32"),
        rounding=cast(Rounding, message.rounding or "reference"),
        timing=_record(Timing, message.timing) if message.HasField("timing") else None,
        tolerance=_record(DeviceTolerance, message.tolerance),
        variable_dtypes=tuple(message.variable_dtypes),
        compiler=message.compiler,
        host_runtime=message.host_runtime,
    )


def encode_verdicts(verdicts: Sequence[Verdict], message: pb.Verdicts) -> None:
    message.SetInParent()
    for verdict in verdicts:
        message.verdicts.add(
            reasons=map(_encode_reason, verdict.reasons),
            cost=pb.Cost(**vars(verdict.cost)) if verdict.cost else None,
            permanent=verdict.permanent,
            costly=map(_encode_reason, verdict.costly),
        )


def decode_verdicts(message: pb.Verdicts) -> list[Verdict]:
    return [
        Verdict(
            [_decode_reason(reason) for reason in verdict.reasons],
            cost=_record(Cost, verdict.cost) if verdict.HasField("cost") else None,
            permanent=verdict.permanent,
            costly=[_decode_reason(reason) for reason in verdict.costly],
        )
        for verdict in message.verdicts
    ]


def encode_compilation(compilation: Compilation, message: pb.Compiled) -> None:
    encode_verdicts(compilation.verdicts, message.verdicts)
    message.content = compilation.content
    message.file_bytes = compilation.file_bytes
    message.sram_bytes = compilation.sram_bytes
    message.sram_is_cache = compilation.sram_is_cache
    message.flash_bytes = compilation.flash_bytes
    message.constants_in_sram = compilation.constants_in_sram
    message.dram_bytes = compilation.dram_bytes
    message.arena_bytes = compilation.arena_bytes
    message.arguments.extend(compilation.arguments)
    message.config = compilation.config
    message.results.extend(map(encode_sample, compilation.results))


def decode_compilation(message: pb.Compiled) -> Compilation:
    return Compilation(
        verdicts=decode_verdicts(message.verdicts),
        content=message.content,
        file_bytes=message.file_bytes,
        sram_bytes=message.sram_bytes,
        sram_is_cache=message.sram_is_cache,
        flash_bytes=message.flash_bytes,
        constants_in_sram=message.constants_in_sram,
        dram_bytes=message.dram_bytes,
        arena_bytes=message.arena_bytes,
        arguments=tuple(message.arguments),
        config=message.config,
        results=tuple(map(decode_sample, message.results)),
    )


def encode_sample(arrays: Sequence[Array]) -> pb.Sample:
    message = pb.Sample()
    for array in arrays:
        encode_tensor(array, message.tensors.add())
    return message


def decode_sample(message: pb.Sample) -> list[Array]:
    return list(map(decode_tensor, message.tensors))


def _encode_reason(reason: Reason) -> pb.Reason:
    return pb.Reason(
        code=reason.code,
        message=reason.message,
        quantity=reason.quantity,
        found=_encode_scalar(reason.found),
        allowed=map(_encode_scalar, reason.allowed),
        minimum=_encode_scalar(reason.minimum),
        maximum=_encode_scalar(reason.maximum),
        multiple_of=_encode_scalar(reason.multiple_of),
        same_as=reason.same_as,
    )


def _decode_reason(message: pb.Reason) -> Reason:
    allowed = map(_decode_scalar, message.allowed)
    return Reason(
        message.code,
        message.message,
        quantity=message.quantity,
        found=_decode_scalar(message.found),
        allowed=[value for value in allowed if value is not None],
        minimum=_decode_scalar(message.minimum),
        maximum=_decode_scalar(message.maximum),
        multiple_of=_decode_scalar(message.multiple_of),
        same_as=message.same_as,
    )


def _encode_scalar(value: Scalar | None) -> pb.Scalar:
    if value is None:
        return pb.Scalar()
    if isinstance(value, str):
        return pb.Scalar(text=value)
    if isinstance(value, bool):
        return pb.Scalar(flag=value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return pb.Scalar(integer=value)
    return pb.Scalar(real=float(value))


def _decode_scalar(message: pb.Scalar) -> Any:
    """None if it is empty."""
    kind = message.WhichOneof("value")
    return getattr(message, kind) if kind else None


def encode_options(options: Mapping[str, Any], message: pb.CompileOptions) -> None:
    for name in options.keys() & message.DESCRIPTOR.fields_by_name.keys():
        setattr(message, name, options[name])


def decode_options(message: pb.CompileOptions) -> dict[str, Any]:
    """The options that are set, as a Device's keyword arguments."""
    options = {field.name: value for field, value in message.ListFields()}
    for name, choices in _CHOICES.items():
        if name in options and options[name] not in choices:
            problem = f"{name} is {quoted(options[name][:80])}, not one of {', '.join(choices)}"
            raise DeviceError(ResultCode.BAD_DATA, problem)
    return options


def _record(kind: type[_Record], message: pb.Timing | pb.Cost | pb.Tolerance) -> _Record:
    return kind(**{field.name: getattr(message, field.name) for field in fields(kind)})


def encode_execution(
    execution: Execution,
    message: pb.Executed,
    kept: Mapping[int, int] | None = None,
    bulk: Bulk | None = None,
) -> None:
    """`kept` maps the position of each output that stays on the server to its number there."""
    message.memory_plans, message.seconds = execution.memory_plans, execution.seconds
    for position, array in enumerate(execution.outputs):
        if kept and position in kept:
            dtype = encode_dtype(array.dtype)
            message.outputs.add(dtype=dtype, shape=array.shape, held=kept[position])
        else:
            encode_tensor(array, message.outputs.add(), bulk)
    for index, array in execution.captured.items():
        encode_tensor(array, message.captured[index], bulk)


def decode_execution(
    message: pb.Executed,
    decode_kept: Callable[[pb.Tensor], Any] = decode_tensor,
    bulk: Bulk | None = None,
) -> Execution:
    """`decode_kept` gives what stands for an output that stayed on the server."""
    outputs = [
        decode_kept(tensor) if tensor.held else decode_tensor(tensor, bulk)
        for tensor in message.outputs
    ]
    captured = {index: decode_tensor(tensor, bulk) for index, tensor in message.captured.items()}
    return Execution(
        outputs, captured=captured, memory_plans=message.memory_plans, seconds=message.seconds
    )


def encode_error(error: DeviceError) -> pb.Error:
    operations = [index for index in error.operations if 0 <= index < 2**32]
    return pb.Error(code=error.code.value, message=printable(error.message), operations=operations)


def decode_error(message: pb.Error) -> DeviceError:
    code = _CODES.get(message.code, ResultCode.OP_FAILED)
    return DeviceError(code, printable(message.message), operations=message.operations)


def code_of_status(status: grpc.StatusCode) -> ResultCode:
    """The result code for a stream that ended with `status`."""
    return _STATUS_CODES.get(status, ResultCode.DEAD_OBJECT)
