"""`delegate conform`: our devices pass, and a broken one fails the check that it breaks."""

import itertools
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import trustme

from accelerator_server import SimulatedDevice, serve
from accelerator_server.rpc import client_state
from accelerator_server.rpc.capacity import Job
from accelerator_server.rpc.client_state import ClientState
from accelerator_server.rpc.constants import ConstantStore
from accelerator_server.rpc.stream_handler import StreamHandler
from delegate import AcceleratorModel, Cost, DeviceError, Reason, Timing, Verdict
from delegate.device.client.connection import Connection
from delegate.device.wire import models
from delegate.ops import OPS
from delegate.testing.contract.suite import CHECKS, Suite
from tests.support.models import distinct_devices


@pytest.fixture
def suite_for():
    with ExitStack() as stack:

        def suite_for(device, timeout=120):
            address = stack.enter_context(serve(device)).address
            return Suite(partial(Connection, address), None, timeout)

        yield suite_for


def not_passed(suite):
    return {r.name: r.status for r in suite.results() if r.status != "passed"}


@pytest.mark.slow
@pytest.mark.parametrize("name", distinct_devices())
def test_built_in_devices_pass(suite_for, name):
    device = SimulatedDevice(name)
    skipped = {} if device.info().dynamic_shapes else {"dynamic_shapes": "skipped"}
    assert not_passed(suite_for(device)) == skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "skipped"),
    [
        ({"only": ["CONV_2D"], "dtypes": ["uint8", "int32"]}, ["large_tensors"]),
        ({"only": ["FULLY_CONNECTED"], "max_rank": 2}, ["large_tensors"]),
        ({"only": ["SOFTMAX"]}, ["large_tensors", "uploads", "hashes", "private_constants"]),
    ],
)
def test_the_suite_adapts_to_a_narrow_device(suite_for, profile, keys, skipped):
    device = SimulatedDevice(profile(**keys, max_working_bytes=2**16))
    assert not_passed(suite_for(device)) == dict.fromkeys(skipped, "skipped")


def test_a_device_that_takes_no_sample_does_not_pass(suite_for, profile):
    suite = suite_for(SimulatedDevice(profile(only=["WHERE"])))
    assert suite.check("accepted_models_run").status == "failed"


def answering(call, change):
    """A device whose answers to `call` go through `change`, which also gets the arguments."""

    def build(monkeypatch):
        device = SimulatedDevice()
        real = getattr(device, call)
        setattr(device, call, lambda *given, **options: change(real(*given, **options), *given))
        return device

    return build


def patched(owner, name, wrap):
    """A sound device, in a server of which one function is replaced."""

    def build(monkeypatch):
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
        return SimulatedDevice()

    return build


def refuse_mul(handle, model):
    if model.operations[0].op == "MUL":
        raise DeviceError("OP_FAILED")
    return handle


def stale(seen):
    return lambda execution, handle, inputs: seen.setdefault(handle, execution)


def one_more_capture(execution, handle, inputs):
    return replace(execution, captured={**execution.captured, 2: execution.outputs[0]})


def one_shape(execution, handle, inputs):
    return replace(execution, outputs=[y[..., :1, :] for y in execution.outputs])


def sharing(attribute):
    def wrap(init):
        first = []

        def shared(self, *arguments):
            init(self, *arguments)
            first.append(getattr(self, attribute))
            setattr(self, attribute, first[0])

        return shared

    return patched(ClientState, "__init__", wrap)


def without_attributes(decode):
    return lambda message: OPS[message.op]()


def with_short_ids(answer):
    def shortened(self, job):
        reply = answer(self, job)
        reply.id %= 2**32
        return reply

    return shortened


def unhashed(finish):
    return lambda self, key: self._complete.update({key: self._partial.pop(key)[0]})


def ignored(function):
    return lambda *arguments: None


def first_input_only(execute):
    return lambda self, handle, inputs, **options: execute(self, handle, inputs[:1], **options)


def unchecked_inputs(monkeypatch):
    patched(client_state, "check_inputs", ignored)(monkeypatch)
    return patched(SimulatedDevice, "execute", first_input_only)(monkeypatch)


def accepting_all(screen):
    return lambda model, ask: [Verdict()] * len(model.operations)


def without_priority(prepare):
    def picky(self, model, **options):
        if "priority" in options:
            raise DeviceError("BAD_DATA", "what is a priority?")
        return prepare(self, model, **options)

    return picky


def one_code(convert):
    return lambda error: DeviceError("OP_FAILED")


def answering_cancels(admit):
    def answered(self, request):
        request.ClearField("cancel")
        return admit(self, request)

    return answered


BROKEN = [
    ("options", "what is a priority", patched(SimulatedDevice, "prepare", without_priority)),
    ("bad_inputs", "an input too many", unchecked_inputs),
    ("bad_requests", "must get BAD_DATA", patched(client_state, "_as_device_error", one_code)),
    ("vast_models", "OP_FAILED", patched(client_state, "_as_device_error", one_code)),
    ("threads", "wrong|BAD_STATE", answering("prepare", lambda *_: 1)),
    ("cancelling", "no request awaits", patched(StreamHandler, "_admit", answering_cancels)),
    ("info", "range", answering("info", lambda i: replace(i, timing=Timing(clock_hz=0)))),
    ("verdicts", "1 verdict for 2", answering("supported_operations", lambda v, _: v[1:])),
    (
        "verdicts",
        "lacks its code",
        answering("supported_operations", lambda v, _: [Verdict([Reason("", "")])] * 2),
    ),
    (
        "verdicts",
        "range",
        answering("supported_operations", lambda v, _: [Verdict(cost=Cost(compute_cycles=-1))] * 2),
    ),
    ("accepted_models_run", "MUL .* but not prepared", answering("prepare", refuse_mul)),
    (
        "accepted_models_run",
        "is wrong in",
        answering("execute", lambda e, *_: replace(e, outputs=[e.outputs[0] + 1])),
    ),
    ("unknown_ops", "accepted", patched(client_state, "screened_verdicts", accepting_all)),
    ("invalid_models", "out of order", patched(AcceleratorModel, "validate", ignored)),
    ("statelessness", "is wrong in", answering("execute", stale({}))),
    ("capture", r"gave \[1, 2\]", answering("execute", one_more_capture)),
    ("dynamic_shapes", r"not float32\[1, 1, 3, 16\]", answering("execute", one_shape)),
    ("large_tensors", "not float32", answering("execute", one_shape)),
    ("handles", "wrong|BAD_STATE", answering("prepare", lambda *_: 1)),
    ("released_handles", "a released handle", patched(ClientState, "_release", ignored)),
    ("reply_ids", "no request awaits", patched(ClientState, "answer", with_short_ids)),
    ("attributes", "no_such_attribute", patched(models, "_decode_op", without_attributes)),
    ("uploads", "after the upload", patched(ConstantStore, "upload", ignored)),
    ("hashes", "does not match", patched(ConstantStore, "_finish", unhashed)),
    ("private_models", "another stream's handle", sharing("_prepared")),
    ("private_constants", "only another stream", sharing("_constants")),
    ("deadlines", "deadline has passed", patched(Job, "abandoned", lambda _: lambda self: False)),
]


@pytest.mark.parametrize(("check", "words", "build"), BROKEN, ids=[row[0] for row in BROKEN])
def test_a_broken_device_fails_its_check(suite_for, monkeypatch, check, words, build):
    monkeypatch.setattr(
        ClientState, "close", lambda self: None
    )  # a shared store must outlive streams
    result = suite_for(build(monkeypatch)).check(check)
    assert result.status == "failed"
    assert re.search(words, result.message)


def test_every_check_has_a_broken_device():
    assert {row[0] for row in BROKEN} == set(CHECKS)


def test_replies_may_come_in_any_order(suite_for):
    device, overtaken, order = SimulatedDevice(), threading.Event(), itertools.count()
    execute = device.execute

    def first_is_late(*given, **options):
        position = next(order)
        if position == 0:
            assert overtaken.wait(60)
        elif position == 9:
            overtaken.set()
        return execute(*given, **options)

    device.execute = first_is_late
    assert suite_for(device).check("reply_ids").status == "passed"


def test_a_device_that_hangs_costs_two_timeouts(accelerator):
    accelerator.hang("supported_operations")
    suite = Suite(partial(Connection, accelerator.address), None, 0.2)
    results = [suite.check(name) for name in CHECKS[1:]]
    assert all(r.status == "failed" and "within 0.2 s" in r.message for r in results[:2])
    assert {r.status for r in results[2:]} == {"skipped"}


@pytest.mark.slow
def test_a_request_that_is_never_answered(accelerator):
    suite = Suite(partial(Connection, accelerator.address), None, 3)
    accelerator.hang("execute")
    assert "did not answer a request within 3 s" in suite.check("reply_ids").message


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "delegate", *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
        check=False,
    )


@pytest.mark.slow
def test_the_commands_over_tls_with_a_token(tmp_path, profile):
    authority, files = trustme.CA(), {n: tmp_path / n for n in ("ca", "pem", "token")}
    authority.cert_pem.write_to_path(files["ca"])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files["pem"])
    files["token"].write_text("s3cr3t")
    devices = SimulatedDevice(), SimulatedDevice(profile(only=["ADD"]))
    keys = {"tls_cert": files["pem"], "tls_key": files["pem"], "token_file": files["token"]}
    with serve(*devices, **keys) as server:
        run = partial(command, DELEGATE_TOKEN="s3cr3t")
        flags = "--device", server.address, "--device-name", "small", "--ca-file", files["ca"]
        done = run("conform", *flags, "--json")
        listed = run("devices", server.address, "--ca-file", files["ca"])
    report = json.loads(done.stdout)
    assert (done.returncode, report["device"], report["passed"]) == (0, "small", True)
    assert [(c["name"], c["status"]) for c in report["checks"]] == [(n, "passed") for n in CHECKS]
    assert (listed.returncode, "small" in listed.stdout) == (0, True)


@pytest.mark.slow
def test_a_failed_check_exits_with_1(accelerator):
    accelerator.corrupt()
    done = command("conform", "--device", accelerator.address)
    assert done.returncode == 1
    assert re.search(r"^failed +accepted_models_run +the output of ADD", done.stdout, re.MULTILINE)


@pytest.mark.slow
def test_a_server_that_dies_exits_with_3(accelerator):
    accelerator.crash("execute")
    done = command("conform", "--device", accelerator.address)
    assert done.returncode == 3
    assert "lost after the check accepted_models_run" in done.stderr
