"""What a driver is spared: the server refuses it first."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import serve
from delegate import AcceleratorModel, Delegate, DeviceError, Operation
from delegate.device.client.remote import Connection, RemoteDevice
from delegate.ops import OPS
from delegate.ops.base import UnknownOp
from delegate.testing import ModelBuilder
from delegate.testing.contract.samples import Sample
from delegate.testing.contract.talk import Talk
from tests.server.samples import tensor
from tests.support.whole_graph import WholeGraph

SAMPLE = Sample("ADD", "float32", 2)
NEWER_RELU = UnknownOp(unknown_name="RELU", problem="sent with attributes that RELU lacks")


@pytest.fixture
def driver():
    return WholeGraph(capture="works")


@pytest.fixture
def connection(driver):
    with serve(driver) as server, closing(Connection(server.address)) as connection:
        yield connection


def chained(*ops):
    operations = tuple(Operation(op, (i,), (i + 1,)) for i, op in enumerate(ops))
    return AcceleratorModel((tensor(4),) * (len(ops) + 1), operations, (0,), (len(ops),))


@pytest.mark.parametrize("unknown", [NEWER_RELU, replace(NEWER_RELU, unknown_name="WARP")])
def test_an_unknown_operation_is_refused_and_the_driver_judges_the_rest(
    driver, connection, unknown
):
    driver.lacks = ["NEG"]
    device = RemoteDevice(connection)
    model = chained(unknown, OPS["ABS"](), unknown, OPS["NEG"]())
    reasons = [verdict.reasons for verdict in device.supported_operations(model)]
    assert [[r.code for r in own] for own in reasons] == [["no_kernel"], [], ["no_kernel"], ["op"]]
    assert unknown.op_name in reasons[0][0].message
    with pytest.raises(DeviceError, match=rf"operation 0 \({unknown.op_name}\)") as caught:
        device.prepare(model)
    assert (caught.value.code, caught.value.operations) == ("BAD_DATA", (0,))
    assert not device.supported_operations(chained(unknown))[0].accepted

    ((call, seen),) = driver.compiles
    seen.validate()
    assert (call, [operation.op for operation in seen.operations]) == ("query", ["ABS", "NEG"])
    assert (seen.inputs, seen.outputs) == ((1, 3), (2, 4))


def test_a_driver_blames_operations_by_the_clients_numbers(driver, connection):
    driver.query_fails_on = ["NEG"]
    with pytest.raises(DeviceError) as caught:
        RemoteDevice(connection).supported_operations(chained(NEWER_RELU, OPS["NEG"]()))
    assert caught.value.operations == (1,)


def test_bad_runs_never_reach_the_driver(driver, connection):
    device = RemoteDevice(connection)
    handle, x = device.prepare(SAMPLE.model), SAMPLE.run(0)[0]
    for inputs in ([], [x, x], [x[:, 1:]], [x[None]], [x.astype(np.int32)]):
        with pytest.raises(DeviceError, match="BAD_DATA"):
            device.execute(handle, inputs)
    talk = Talk(connection, "whole-graph", SAMPLE, 30)
    beyond = talk.run_of(talk.prepare())
    beyond.capture.append(99)
    talk.expect("BAD_DATA", "capturing operand 99", execute=beyond)
    assert driver.runs == 0


def test_each_of_many_runs_is_checked(driver):
    driver.execute_many = lambda handle, runs, **_: [driver.execute(handle, run) for run in runs]
    x = SAMPLE.run(0)[0]
    with serve(driver) as server, closing(Connection(server.address)) as connection:
        device = RemoteDevice(connection)
        with pytest.raises(DeviceError, match="BAD_DATA"):
            device.execute_many(device.prepare(SAMPLE.model), [[x], [x[:, 1:]]])
    assert driver.runs == 0


def test_the_planner_offers_a_device_in_process_no_option_that_it_does_not_understand(driver):
    b = ModelBuilder()
    x = b.op("ABS", b.input("x", [1, 4]))
    plan = Delegate(driver).plan(b.build(b.op("ADD", x, x, fused_activation_function=99)))
    assert [node.placement for node in plan.nodes] == ["device", "unsupported"]
    assert {op.op for _, model in driver.compiles for op in model.operations} == {"ABS"}
