"""A Device that follows a profile, and computes with NumPy."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from accelerator_server.cost import rough
from accelerator_server.profiles.profile import Profile, load_profile
from accelerator_server.simulator import constraints
from accelerator_server.simulator.toolchain import compiler_of, timing_of
from accelerator_server.tomlfile import naming
from delegate.device.protocol import Compilation, DeviceInfo, Execution, Verdict
from delegate.errors import DeviceError, OpError, ResultCode, TooLargeError
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.kernels import fused
from delegate.kernels.context import Searches
from delegate.runtime import Program
from delegate.runtime.budget import DEFAULT_BUDGET
from delegate.runtime.sizing import Shapes
from delegate.version import VERSION


@dataclass(frozen=True)
class _Compiled:
    program: Program
    check_memory: Callable[[Shapes], None] | None


class SimulatedDevice:
    """The device that a built-in profile's name, or the path of a profile, describes."""

    def __init__(self, profile: str | os.PathLike[str] = "reference") -> None:
        self._spec, self._profile = profile, load_profile(profile)
        with naming(profile):
            self._compiler = compiler_of(self._profile)
            host = self._profile.host_kernels
            self._host = None if host == "any" else load_profile(host)
        self._prepared: dict[int, _Compiled] = {}
        self._handles = itertools.count(1)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets a fresh one."""
        return type(self), (self._spec,)

    def info(self) -> DeviceInfo:
        profile = self._profile
        return DeviceInfo(
            profile.name,
            description=profile.description,
            version=VERSION,
            dynamic_shapes=profile.dynamic_shapes,
            limits=constraints.in_words(profile),
            signedness=profile.signedness_trait,
            signedness16=profile.signedness16_trait,
            max_partitions=profile.max_partitions,
            prefix_only=profile.prefix_only,
            lowerings=None if profile.lowerings is None else tuple(sorted(profile.lowerings)),
            float_precision=profile.float_precision,
            rounding=profile.rounding,
            tolerance=profile.tolerance,
            file_format=profile.file_format,
            timing=timing_of(profile, self._compiler),
            variable_dtypes=tuple(sorted(profile.variable_dtypes)),
            compiler=self._compiler.name if self._compiler else "",
            host_runtime=self._host.name if self._host else "",
        )

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        verdicts = _verdicts(self._profile, model)
        if (chip := self._profile.cost) is None:
            return verdicts
        accepted = [verdict.accepted for verdict in verdicts]
        costs = rough.costs(chip, model, accepted, options.get("sram_bytes"))
        return [replace(verdict, cost=cost) for verdict, cost in zip(verdicts, costs, strict=True)]

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        if self._host is None:
            raise DeviceError(ResultCode.BAD_DATA, f"{self._profile.name} names no host_kernels")
        return _verdicts(self._host, model)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        if self._compiler is None:
            raise DeviceError(ResultCode.BAD_DATA, f"{self._profile.name} has no compiler")
        return self._compiler.compile(content, **options)

    def prepare(self, model: AcceleratorModel, **options: Any) -> int:
        for position, verdict in enumerate(_verdicts(self._profile, model)):
            if not verdict.accepted:
                raise DeviceError(
                    ResultCode.BAD_DATA, verdict.reasons[0].message, operations=[position]
                )
        check = None
        if self._profile.max_working_bytes is not None:
            check = lru_cache(256)(partial(_check_memory_at, self._profile, model))
        half = self._profile.float_precision == "float16" or options.get("allow_fp16", False)
        if options.get("preference") == "sustained_speed":
            fused.LOADER.load()
        try:
            program = Program(
                model,
                rounding=self._profile.rounding,
                half=half,
                budget=options.get("budget", DEFAULT_BUDGET),
                abandoned=options.get("abandoned"),
                searches=_deserialized(options.get("serialized", b"")),
            )
        except OpError as error:
            raise device_error(error) from None
        handle = next(self._handles)
        self._prepared[handle] = _Compiled(program, check)
        return handle

    def serialize(self, handle: int) -> bytes:
        """The constants that its kernels have searched for, which is most of a prepare's time."""
        searches = self._program(handle, []).searches.copy()
        return msgspec.msgpack.encode(searches) if searches else b""

    def execute(
        self, handle: int, inputs: Sequence[Array], *, capture: Sequence[int] = (), **options: Any
    ) -> Execution:
        try:
            program = self._program(handle, [inputs])
            outputs, captured = program.run(inputs, set(capture), options.get("abandoned"))
        except OpError as error:
            raise device_error(error) from None
        return Execution(outputs, captured=captured, memory_plans=program.memory_plans)

    def execute_many(
        self, handle: int, runs: Sequence[Sequence[Array]], **options: Any
    ) -> list[Execution]:
        try:
            results = self._program(handle, runs).run_many(runs, options.get("abandoned"))
        except OpError as error:
            raise device_error(error) from None
        return list(map(Execution, results))

    def _program(self, handle: int, runs: Sequence[Sequence[Array]]) -> Program:
        """The handle's program. Raises DeviceError if a run does not fit the device's memory."""
        if (prepared := self._prepared.get(handle)) is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {handle}")
        if prepared.check_memory:
            for inputs in runs:
                prepared.program.check(inputs)
                prepared.check_memory(tuple(array.shape for array in inputs))
        return prepared.program

    def release(self, handle: int) -> None:
        if self._prepared.pop(handle, None) is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {handle}")


def _deserialized(content: bytes) -> Searches:
    try:
        return msgspec.msgpack.decode(content, type=Searches) if content else {}
    except (msgspec.DecodeError, ValueError):
        raise DeviceError(ResultCode.BAD_DATA, "what was serialized is damaged") from None


def _verdicts(profile: Profile, model: AcceleratorModel) -> list[Verdict]:
    try:
        model.validate()
    except OpError as error:
        raise device_error(error) from None
    verdicts = [constraints.verdict_on(profile, model, op) for op in model.operations]
    if all(verdict.accepted for verdict in verdicts):
        _check_memory(profile, model)
    return verdicts


def device_error(error: OpError) -> DeviceError:
    code = (
        ResultCode.RESOURCE_EXHAUSTED_PERSISTENT
        if isinstance(error, TooLargeError)
        else ResultCode.BAD_DATA
    )
    return DeviceError(
        code, str(error), operations=[] if error.operation is None else [error.operation]
    )


def _check_memory(profile: Profile, model: AcceleratorModel) -> None:
    if excess := constraints.memory_excess(profile, model):
        raise DeviceError(ResultCode.OUT_OF_MEMORY, excess)


def _check_memory_at(profile: Profile, model: AcceleratorModel, shapes: Shapes) -> None:
    """Checks a run that may be larger than the planned shapes, which are known to fit."""
    inputs = [model.operands[index] for index in model.inputs]
    is_within_plan = all(
        size <= planned
        for operand, shape in zip(inputs, shapes, strict=True)
        for size, planned in zip(shape, operand.expected_shape, strict=True)
    )
    if is_within_plan:
        return
    sized = model.at_shapes(shapes)
    operands = (
        replace(operand, planned_shape=actual.expected_shape)
        for operand, actual in zip(model.operands, sized, strict=True)
    )
    _check_memory(profile, replace(model, operands=tuple(operands)))
