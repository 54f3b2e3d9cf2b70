"""What every Device must do, in process and through gRPC alike. Each function is a check."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from delegate.device.client import checked
from delegate.device.client.failures import LOST, TRANSIENT, FatalError
from delegate.device.protocol import Handle, Preference, Priority
from delegate.errors import DeviceError, ResultCode
from delegate.ir import dims
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops.base import UnknownOp
from delegate.testing.contract.samples import Sample
from delegate.testing.contract.subject import (
    NO_ROOM,
    BreachError,
    Check,
    DeviceUnderTest,
    InapplicableError,
    are_amounts,
    compare,
    compare_outputs,
    failing,
    naming,
    require,
    require_sound,
)

_DEFAULT_MESSAGE_BYTES = 2**22  # gRPC's, which a server must raise
_THREADS = 4
_MOST_NAMED = 12


def info(subject: DeviceUnderTest) -> None:
    answer = checked.info(subject.device)
    require(answer.name, "the device has no name")
    if timing := answer.timing:
        require(timing.clock_hz > 0 and are_amounts(timing), f"{timing} is out of range")


def verdicts(subject: DeviceUnderTest) -> None:
    for sample in subject.samples():
        try:
            answer = checked.verdicts(subject.device, sample.model)
        except DeviceError as error:
            if error.code in NO_ROOM:
                continue
            raise
        require_sound(answer, sample)
        is_steady = subject.accepts(sample.model) == all(v.accepted for v in answer)
        require(is_steady, f"two queries about {sample} got different verdicts")


def accepted_models_run(subject: DeviceUnderTest) -> None:
    """It goes on after a failure, so that one report says which ops and types are affected."""
    accepted = 0
    breaches: dict[Sample, str] = {}
    for sample in subject.samples():
        if subject.accepts(sample.model):
            accepted += 1
            if breach := _breach_in_running(subject, sample):
                breaches[sample] = breach
    require(accepted, "the device accepts none of the sample models, so little can be checked")
    if breaches:
        first, *others = breaches
        raise BreachError(breaches[first] + _also(others))


def _breach_in_running(subject: DeviceUnderTest, sample: Sample) -> str | None:
    stage = "prepared"
    try:
        handle = subject.device.prepare(sample.model)
        stage = "run"
        try:
            subject.run(handle, sample)
        finally:
            subject.device.release(handle)
    except DeviceError as error:
        if error.code in (*LOST, *TRANSIENT):
            raise
        return f"{sample} was accepted, but not {stage}: {error}"
    except BreachError as error:
        return naming(sample, str(error))
    return None


def _also(failing_too: Sequence[Sample]) -> str:
    kinds = list(dict.fromkeys(f"{sample.op} of {sample.kind}" for sample in failing_too))
    if len(kinds) > _MOST_NAMED:
        kinds[_MOST_NAMED:] = [f"{len(kinds) - _MOST_NAMED} more"]
    return f"; it also fails with {', '.join(kinds)}" if kinds else ""


def unknown_ops(subject: DeviceUnderTest) -> None:
    model, unknown = subject.sample.model, UnknownOp(unknown_name="NO_SUCH_OP", problem="unknown")
    for position in (0, 1):
        operations = list(model.operations)
        operations[position] = replace(operations[position], definition=unknown)
        edited = replace(model, operations=tuple(operations))
        accepted = [verdict.accepted for verdict in checked.verdicts(subject.device, edited)]
        require(not accepted[position], f"operation {position} is NO_SUCH_OP, and was accepted")
        require(accepted[0] or position == 0, "the operation before an unknown op was refused")
        with failing("preparing an unknown op", ResultCode.BAD_DATA):
            try:
                subject.device.prepare(edited)
            except DeviceError as error:
                blamed = error.operations
                require(blamed in ((), (position,)), f"the error blames {blamed}, not {position}")
                raise


def invalid_models(subject: DeviceUnderTest) -> None:
    for what, model in _invalid(subject.sample).items():
        with failing(f"a query about a model with {what}", ResultCode.BAD_DATA):
            subject.device.supported_operations(model)
        with failing(f"preparing a model with {what}", ResultCode.BAD_DATA):
            subject.device.prepare(model)


def vast_models(subject: DeviceUnderTest) -> None:
    """A tensor of 2**50 elements fits no device."""
    small = subject.sample.model
    tensor = small.operands[0].type
    vast = Operand(tensor.with_shape((2**46, *tensor.shape[1:])))
    model = replace(small, operands=(vast,) * 3 + small.operands[3:])
    require(not subject.accepts(model), f"a model of {vast.type} was accepted")
    with failing(f"preparing a model of {vast.type}", *NO_ROOM, ResultCode.BAD_DATA):
        subject.device.prepare(model)


def options(subject: DeviceUnderTest) -> None:
    sample = subject.sample
    choices: list[dict[str, Any]] = [{"allow_fp16": True}, {"a_later_option": 1}]
    choices += [{"preference": value} for value in get_args(Preference)]
    choices += [{"priority": value} for value in get_args(Priority)]
    for choice in choices:
        require(subject.accepts(sample.model, **choice), f"{sample} is refused with {choice}")
        handle = subject.device.prepare(sample.model, **choice)
        subject.run(handle, sample, a_later_option=1)
        subject.device.release(handle)


def statelessness(subject: DeviceUnderTest) -> None:
    sample = subject.sample
    handle = subject.device.prepare(sample.model)
    first = subject.run(handle, sample)
    for seed in (1, 2, 0, 0):
        subject.run(handle, sample, seed)
        compare_outputs(sample, first.outputs, sample.run(0))


def capture(subject: DeviceUnderTest) -> None:
    sample = subject.sample
    handle, values = subject.device.prepare(sample.model), sample.run(0)
    if not _captures(subject, handle):
        subject.run(handle, sample)
        raise InapplicableError("the device cannot capture, so compare asks it for more outputs")
    for wanted in ([1], list(range(len(values))), []):
        captured = subject.run(handle, sample, capture=wanted).captured
        require(sorted(captured) == wanted, f"capturing {wanted} gave {sorted(captured)}")
        for index in wanted:
            margin = sample.margin(index, values)
            compare(f"captured operand {index}", captured[index], values[index], margin)


def _captures(subject: DeviceUnderTest, handle: Handle) -> bool:
    try:
        return bool(subject.run(handle, subject.sample, capture=[1]).captured)
    except DeviceError as error:
        if isinstance(error, FatalError) or error.code in (*LOST, *TRANSIENT):
            raise
        return False


def handles(subject: DeviceUnderTest) -> None:
    device, one, other = subject.device, subject.sample, replace(subject.sample, seed=1)
    released, kept = device.prepare(one.model), device.prepare(other.model)
    subject.run(released, one)
    device.release(released)
    with failing("running a released model", ResultCode.BAD_STATE):
        device.execute(released, one.run(0)[:1])
    with failing("releasing a model twice", ResultCode.BAD_STATE):
        device.release(released)
    subject.run(kept, other)


def bad_inputs(subject: DeviceUnderTest) -> None:
    sample = subject.sample
    handle, x = subject.device.prepare(sample.model), sample.run(0)[0]
    for what, inputs in {
        "no input": [],
        "an input too many": [x, x],
        "an input of another shape": [x[..., 1:]],
        "an input of another rank": [x[None]],
        "an input of another type": [x.astype(np.float64)],
    }.items():
        with failing(f"a run with {what}", ResultCode.BAD_DATA):
            subject.device.execute(handle, inputs)
        subject.run(handle, sample)


def dynamic_shapes(subject: DeviceUnderTest) -> None:
    if not subject.device.info().dynamic_shapes:
        raise InapplicableError("the device takes only static shapes")
    sample = subject.variant("a symbolic dim here", rows=dims.symbol("n"))
    handle = subject.device.prepare(sample.model)
    for rows in (3, 0, 1, 9):
        subject.run(handle, sample, rows=rows)


def large_tensors(subject: DeviceUnderTest) -> None:
    side = math.isqrt(_DEFAULT_MESSAGE_BYTES // subject.sample.dtype.itemsize) + 16
    sample = subject.variant("tensors above 4 MiB", rows=side, channels=side)
    subject.run(subject.device.prepare(sample.model), sample)


def threads(subject: DeviceUnderTest) -> None:
    device, sample = subject.device, subject.sample
    shared = device.prepare(sample.model)

    def work(number: int) -> None:
        own = replace(sample, seed=number)
        handle = device.prepare(own.model)
        for step in range(10):
            subject.run(shared, sample, step * _THREADS + number)
            subject.run(handle, own, step)
        device.release(handle)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))


def _invalid(sample: Sample) -> dict[str, AcceleratorModel]:
    model = sample.model
    (first, second), tensor = model.operations, model.operands[0].type
    unscaled = TensorType(np.dtype(np.int8), tensor.shape, Quantization((0.0,), (0,)))

    def with_output(kind: TensorType) -> AcceleratorModel:
        return replace(model, operands=(*model.operands[:2], Operand(kind), *model.operands[3:]))

    return {
        "operations out of order": replace(model, operations=(second, first)),
        "an operand written twice": replace(model, operations=(first, second, second)),
        "an output never written": replace(model, operations=(first,)),
        "an input that does not exist": replace(model, inputs=(99,)),
        "a wrong output shape": with_output(tensor.with_shape((*tensor.shape[:-1], 5))),
        "a scale of 0": with_output(unscaled),
    }


DEVICE_CHECKS: tuple[Check, ...] = (
    *(info, verdicts, accepted_models_run, unknown_ops, invalid_models, vast_models, options),
    *(statelessness, capture, handles, bad_inputs, dynamic_shapes, large_tensors, threads),
)
