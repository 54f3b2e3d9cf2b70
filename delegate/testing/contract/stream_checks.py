"""What a server must do on a stream, whatever its device. Each function is a check."""

import hashlib
from collections.abc import Callable
from typing import Any

from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.errors import ResultCode
from delegate.testing.contract.subject import InapplicableError, require
from delegate.testing.contract.talk import Talk, chunks, expect

_INSTANT = 1e-9  # seconds, which have passed before any work can start
_LARGEST_ID = 2**64 - 1


def reply_ids(talk: Talk) -> None:
    handle = talk.prepare()
    numbers = [_LARGEST_ID, 0, *range(900, 100, -100)]
    for seed, number in enumerate(numbers):
        talk.send(id=number, execute=talk.run_of(handle, seed))
    for seed, number in enumerate(numbers):
        talk.check_run(talk.reply(number), seed)
    talk.check_run(talk.call(id=numbers[0], execute=talk.run_of(handle)))


def bad_requests(talk: Talk) -> None:
    handle = talk.prepare()
    short, untyped, beyond = (talk.run_of(handle) for _ in range(3))
    short.inputs[0].data = short.inputs[0].data[:-1]
    untyped.inputs[0].ClearField("dtype")
    beyond.capture.append(len(talk.sample.model.operands))
    malformed = talk.about()
    malformed["model"].operands[0].ClearField("dtype")
    requests: dict[str, dict[str, Any]] = {
        "a request with no call": {},
        "an input that lacks a byte": {"execute": short},
        "an input with no type": {"execute": untyped},
        "capturing an operand that does not exist": {"execute": beyond},
        "an operand with no type": {"query": malformed},
    }
    for what, fields in requests.items():
        talk.expect(ResultCode.BAD_DATA, what, **fields)
    elsewhere = {**talk.about(), "device": f"not {talk.device}"}
    talk.expect(ResultCode.UNAVAILABLE_DEVICE, "a query to an unknown device", query=elsewhere)
    talk.run(handle)


def released_handles(talk: Talk) -> None:
    released, kept = talk.prepare(), talk.prepare()
    require(released != kept, f"two prepared models have the handle {kept}")
    talk.expect("done", "a release", release={"handle": released})
    for what, handle in {"a released handle": released, "an unknown handle": 2**63 + 12345}.items():
        talk.expect(ResultCode.BAD_STATE, f"running {what}", execute=talk.run_of(handle))
        talk.expect(ResultCode.BAD_STATE, f"releasing {what}", release={"handle": handle})
    talk.run(kept)


def attributes(talk: Talk) -> None:
    call = talk.about()
    for operation in call["model"].operations:
        for name in set(operation.attributes) - {"size"}:  # the samples' only one with no default
            del operation.attributes[name]
    talk.run(talk.prepare(call))
    for name in ("no_such_attribute", "activation"):
        call = talk.about()
        call["model"].operations[1].attributes[name].text = "NO_SUCH_VALUE"
        what = f"{name} = NO_SUCH_VALUE"
        verdicts = talk.expect("verdicts", f"a query with {what}", query=call).verdicts.verdicts
        refused = [position for position, verdict in enumerate(verdicts) if verdict.reasons]
        require(refused == [1], f"operation 1 has {what}, but those refused are {refused}")
        talk.expect(ResultCode.BAD_DATA, f"a prepare with {what}", prepare=call)


def uploads(talk: Talk) -> None:
    call, data = _by_hash(talk)
    _expect_missing(talk, call, data, "before its upload")
    first, *rest = chunks(data, 3)
    talk.expect("done", "a first chunk", upload=first)
    _expect_missing(talk, call, data, "after its first chunk")
    for chunk in (first, *rest, first, *rest):
        talk.expect("done", f"the chunk at {chunk.offset}", upload=chunk)
    talk.expect("verdicts", "a query after the upload", query=call)
    talk.run(talk.prepare(call))


def hashes(talk: Talk) -> None:
    call, data = _by_hash(talk)
    (forged,) = chunks(data)
    forged.data = bytes([data[0] ^ 1]) + data[1:]
    talk.expect(ResultCode.BAD_DATA, "data that does not match its hash", upload=forged)
    _expect_missing(talk, call, data, "after data that does not match")
    _, second = chunks(data, 2)
    talk.expect(ResultCode.BAD_DATA, "a chunk out of order", upload=second)
    talk.expect("done", "the right data after the wrong", upload=next(chunks(data)))
    talk.run(talk.prepare(call))


def private_models(talk: Talk) -> None:
    handle, other = talk.prepare(), talk.another()
    what = "another stream's handle"
    other.expect(ResultCode.BAD_STATE, f"running {what}", execute=talk.run_of(handle))
    other.expect(ResultCode.BAD_STATE, f"releasing {what}", release={"handle": handle})
    talk.run(handle)


def private_constants(talk: Talk) -> None:
    call, data = _by_hash(talk)
    talk.expect("done", "an upload", upload=next(chunks(data)))
    talk.prepare(call)
    _expect_missing(talk.another(), call, data, "that only another stream uploaded")


def deadlines(talk: Talk) -> None:
    handle, missed = talk.prepare(), ResultCode.MISSED_DEADLINE_TRANSIENT
    run = talk.run_of(handle)
    talk.expect(missed, "a run whose deadline has passed", execute=run, timeout_seconds=_INSTANT)
    talk.check_run(talk.call(execute=run, timeout_seconds=3600))
    talk.expect("done", "a late release", release={"handle": handle}, timeout_seconds=_INSTANT)


def cancelling(talk: Talk) -> None:
    handle = talk.prepare()
    number = talk.send(execute=talk.run_of(handle))
    talk.send(cancel=pb.Cancel(request_id=number))
    expect(talk.reply(number), "a cancelled run", "executed", ResultCode.INCOMPLETE)
    for stale in (number, _LARGEST_ID):
        talk.send(cancel=pb.Cancel(request_id=stale))
        talk.run(handle)


def _by_hash(talk: Talk) -> tuple[dict[str, Any], bytes]:
    """A call that names a constant by its hash, and that constant."""
    call = talk.about()
    operand = next((o for o in call["model"].operands if o.HasField("data")), None)
    if operand is None:
        raise InapplicableError("the device accepts no sample that has a constant")
    data = operand.data
    operand.sha256 = hashlib.sha256(data).digest()
    return call, data


def _expect_missing(talk: Talk, call: dict[str, Any], data: bytes, when: str) -> None:
    for kind in ("query", "prepare"):
        reply = talk.expect("missing", f"a {kind} that names a constant {when}", **{kind: call})
        is_named = list(reply.missing.sha256) == [hashlib.sha256(data).digest()]
        require(is_named, "the hashes that are said to be missing are not the model's")


STREAM_CHECKS: tuple[Callable[[Talk], None], ...] = (
    *(reply_ids, bad_requests, released_handles, attributes, uploads, hashes),
    *(private_models, private_constants, deadlines, cancelling),
)
