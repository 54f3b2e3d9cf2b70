"""Reports and sessions agree on a device whose compiler can fail, and ask it nothing twice."""

from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, DeviceError, FallbackWarning, PlacementError, Session, reports
from delegate.device.client.constants import digest
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import encode_model
from delegate.session.delegate import target_of
from delegate.session.loading import parse
from tests.planner.devices import chain, codes, placements
from tests.support.whole_graph import WholeGraph, convolutional, reached

MODEL = chain("RELU", "TANH", "ABS", "NEG", "EXP")
OPS = ("RELU", "TANH", "ABS", "NEG", "EXP", "LOGISTIC")

both_ways = pytest.mark.parametrize("how", ["in process", "grpc"])


def session_plan(model, npu):
    with pytest.warns(FallbackWarning), Session(model, npu) as session:
        return session.plan


def wire_form(model):
    message = pb.Model()
    encode_model(model, digest, message)
    return message.SerializeToString(deterministic=True)


@both_ways
@pytest.mark.parametrize(
    ("faults", "on_cpu"),
    [
        ({"query_fails_on": ["ABS"]}, [2]),
        ({"prepare_fails_on": ["ABS"]}, [2]),
        ({"query_fails_on": ["TANH"], "prepare_fails_on": ["NEG"], "lacks": ["EXP"]}, [1, 3, 4]),
        ({"prepare_fails_on": ["NEG"], "blames": False, "lacks": ["TANH"]}, [1, 2, 3, 4]),
    ],
)
def test_reports_place_nodes_as_a_session_does(how, faults, on_cpu):
    device = WholeGraph(lowerings=(), **faults)
    with reached(device, how) as npu:
        explanation = reports.explain(MODEL, npu)
        checked = reports.check(MODEL, npu, require_full=True)
        plan = npu.plan(MODEL)
        assert not device.loaded
        assert plan == explanation.plan == session_plan(MODEL, npu)
    assert [node.id for node in plan.nodes if node.placement == "cpu"] == on_cpu
    assert not checked.passed
    assert "the compiler crashed" in str(checked)
    assert "the compiler crashed" in str(explanation)
    assert any("report" in advice.action for b in explanation.blockers for advice in b.advice)


@pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
@pytest.mark.parametrize("seed", range(25))
def test_they_agree_on_random_faults_and_repeat_no_query(seed):
    rng = np.random.default_rng(seed)
    model = chain(*rng.choice(OPS, 8))
    lacked, in_query, in_prepare = rng.choice(OPS, 3, replace=False)
    device = WholeGraph(lacks=[lacked], query_fails_on=[in_query], prepare_fails_on=[in_prepare])
    with Delegate(device, max_partitions=int(rng.integers(1, 4))) as npu:
        plans = []
        for plan in (lambda: reports.explain(model, npu).plan, lambda: Session(model, npu).plan):
            device.compiles.clear()
            plans.append(plan())
            asked = [wire_form(each) for call, each in device.compiles if call == "query"]
            assert len(asked) == len(set(asked))
    assert plans[0] == plans[1]


def test_a_blocker_gains_no_node_that_the_device_fails_on():
    device = WholeGraph(lacks=["TANH", "EXP"], query_fails_on=["NEG"], prepare_fails_on=["ABS"])
    blockers = reports.explain(MODEL, Delegate(device)).blockers
    assert {blocker.gained_nodes for blocker in blockers if blocker.replanned} == {1}


@both_ways
def test_a_query_that_blames_nothing_is_raised(how):
    device = WholeGraph(query_fails_on=["ABS"], blames=False)
    with reached(device, how) as npu, pytest.raises(DeviceError, match="the compiler crashed"):
        reports.explain(MODEL, npu)


@pytest.mark.parametrize("call", ["supported_operations", "prepare"])
@pytest.mark.parametrize("code", ["DEAD_OBJECT", "RESOURCE_EXHAUSTED_TRANSIENT"])
def test_a_failure_that_may_pass_is_raised(mocker, call, code):
    device = WholeGraph()
    mocker.patch("delegate.device.client.supervised._RETRY_PAUSES", ())
    mocker.patch.object(device, call, side_effect=DeviceError(code, operations=[0]))
    with Delegate(device) as npu, pytest.raises(DeviceError, match=code):
        npu.plan(MODEL)


@pytest.mark.parametrize("fault", ["query_fails_on", "prepare_fails_on"])
def test_options_that_make_a_session_raise_make_a_plan_raise(fault):
    device = WholeGraph(lacks=["TANH"], lowerings=(), **{fault: ["NEG"]})
    with pytest.raises(DeviceError, match=r'node 3 "n3" \(NEG\)'):
        Delegate(device, on_error="raise").plan(MODEL)
    assert not device.loaded
    with pytest.raises(PlacementError, match="the compiler crashed"):
        Delegate(WholeGraph(**{fault: ["NEG"]}), require_full=True).plan(MODEL)


def test_planning_for_a_search_prepares_nothing():
    device = WholeGraph(query_fails_on=["TANH"], prepare_fails_on=["ABS"])
    with Delegate(device) as npu:
        planning = parse(MODEL).planning(target_of(npu))
        plan = planning.report(planning.schedules())
    assert codes(plan) == [[], ["device_failed"], [], [], []]
    assert "prepare" not in device.calls


def test_a_simulator_prepares_for_a_plan_only_if_a_fault_would_fail_that(accelerator):
    accelerator.fail("prepare", call=1, op="NEG")
    with Delegate(accelerator.address) as npu:
        assert placements(npu.plan(MODEL)) == ["device"] * 5
        assert not accelerator.calls("prepare")
        assert placements(session_plan(MODEL, npu)).count("cpu") == 1
        accelerator.fail("prepare", op="ABS")
        plan = reports.explain(MODEL, npu).plan
        assert plan == session_plan(MODEL, npu)
    assert codes(plan) == [[], [], ["device_failed"], [], []]


@both_ways
def test_a_simulator_with_another_prepare_is_not_taken_at_its_word(how):
    class Failing(SimulatedDevice):
        def prepare(self, model, **options):
            raise DeviceError("OP_FAILED")

    with reached(Failing(), how) as npu:
        assert placements(npu.plan(MODEL)) == ["cpu"] * 5


@both_ways
@pytest.mark.parametrize("signedness", ["any", "unsigned"])
def test_an_accepted_model_takes_one_query_and_one_prepare(how, signedness):
    device = WholeGraph(signedness=signedness)
    with reached(device, how) as npu, Session(convolutional(), npu) as session:
        assert set(placements(session.plan)) == {"device"}
    assert device.calls == ["query", "prepare"]


def test_queries_that_differ_only_in_a_constant_are_both_sent():
    device = WholeGraph()
    with Delegate(device) as npu:
        target = target_of(npu).remembering()
        Session(convolutional(), npu).close()
        model = device.compiles[0][1]
        device.compiles.clear()
        negated = [x if x.data is None else replace(x, data=-x.data) for x in model.operands]
        copied = [x if x.data is None else replace(x, data=x.data.copy()) for x in model.operands]
        for operands in (model.operands, negated, copied):
            target.verdicts(replace(model, operands=tuple(operands)))
    assert device.calls == ["query", "query"]
