"""TFLite Micro behind the Device protocol."""

from contextlib import closing

import numpy as np
import pytest

from accelerator_server.backends.tflite_micro import compiling
from accelerator_server.devices import open_device
from delegate import Delegate, DeviceError, ResultCode, Session, fit, reports
from delegate.formats.tflite.model import import_tflite
from delegate.testing import ModelBuilder, assert_delegated
from tests.planner.devices import chain
from tests.support import models
from tests.support.data import tflite_path
from tests.support.exported import exported
from tests.support.litert import LiteRt, assert_all_close
from tests.support.rewrites import edited
from tests.support.single_ops import single, varying
from tests.support.tflite_micro import whole_model

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")


@pytest.fixture(scope="module")
def device():
    with closing(open_device("tflite-micro")) as opened:
        yield opened


@pytest.fixture(scope="module")
def npu(device):
    return Delegate(device, on_error="raise")


def run_directly(content, inputs, arena_size=2**24):
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_size)
    for index, x in enumerate(inputs):
        interpreter.set_input(x, index)
    interpreter.invoke()
    return interpreter.get_output(0)


def reason_against(npu, model):
    (node,) = npu.plan(model).nodes
    assert node.placement == "cpu"
    return node.reasons[0]


def failure_of(device, content):
    with pytest.raises(DeviceError) as caught:
        device.compile(content)
    return caught.value


def aborting(builder):
    """The kernel aborts on a scale of 1 or more."""
    x, y = (builder.input(name, [4], "int8", scale=2.0) for name in "xy")
    return builder.op("LESS", x, y)


def test_only_what_it_lacks_is_refused_and_nothing_is_printed(capfd):
    model, x = chain("RELU", "SIGN", "NEG"), np.float32([[1, -2, 3, 4]])
    with closing(open_device("tflite-micro")) as device:
        session = Session(model, Delegate(device, on_error="raise"))
        assert_delegated(session.plan, "RELU", "NEG", allow_cpu=["SIGN"])
        assert_all_close(session.run(x), LiteRt(model).run([x]))
    assert "Didn't find op for builtin opcode 'SIGN'" in session.plan.nodes[1].reasons[0].message
    assert capfd.readouterr() == ("", "")


def test_a_type_that_fails_only_when_invoked_is_refused(npu):
    message = reason_against(npu, single("SQRT", [4])).message
    assert "cannot run it: elementwise.cc" in message
    assert "INT8 != FLOAT32" in message


def test_an_abort_is_a_refusal_and_prepared_models_outlive_it(npu):
    session, builder = Session(chain("NEG"), npu), ModelBuilder()
    assert "TFLite Micro crashed" in reason_against(npu, builder.build(aborting(builder))).message
    x = np.float32([[1, -2, 3, 4]])
    assert_all_close(session.run(x), [-x])


def test_a_form_that_runs_to_a_wrong_result_is_refused(npu):
    builder, x = ModelBuilder(), np.int32([-3, 2])
    y = builder.input("x", [2], "int32")
    model = builder.build(builder.op("ADD", y, y, activation="RELU"))
    assert run_directly(model, [x]).tolist() == [-6, 4]
    assert "ignores the activation" in reason_against(npu, model).message


def gathering(builder):
    return builder.op("GATHER", builder.input("x", [1, 3]), builder.input("i", [2], "int32"))


def dividing(builder):
    return builder.op("DIV", *(builder.input(name, [2], "int32") for name in "ab"))


def rooting(builder):
    return builder.op("RSQRT", builder.input("r", [2], "int8", scale=0.1, zero_point=100))


@pytest.mark.parametrize("parts", [[gathering], [dividing], [rooting], [gathering, dividing]])
def test_no_kernel_is_blamed_for_the_inputs_that_it_is_tried_on(device, npu, parts):
    builder = ModelBuilder()
    model = builder.build(*(part(builder) for part in parts))
    assert {node.placement for node in npu.plan(model).nodes} == {"device"}
    assert len(device.compile(model).verdicts) == len(parts)


def test_the_host_is_the_device(device):
    (graph,) = import_tflite(chain("RELU", "SIGN"), "model", {}).graphs
    verdicts = device.host_operations(whole_model(graph))
    assert [verdict.accepted for verdict in verdicts] == [True, False]
    assert device.info().host_runtime == "TFLite Micro"


@pytest.mark.parametrize(
    "name", ["mlperf_ad_int8", "tflm_mnist_lstm_int8", "tflm_mnist_lstm_float"]
)
def test_it_gives_the_bits_of_the_runtime_on_the_original_file(npu, name):
    """Twice, since the LSTMs keep state."""
    path = tflite_path(name)
    details = LiteRt(path).interpreter.get_input_details()
    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=2**20)
    session, rng = Session(path, npu), np.random.default_rng(0)
    assert {node.placement for node in session.plan.nodes} == {"device"}
    for _ in range(2):
        (x,) = inputs = models.sample_inputs(details, rng)
        interpreter.set_input(x, 0)
        interpreter.invoke()
        assert_all_close(session.run(inputs), [interpreter.get_output(0)], tolerance=0)


def test_an_lstm_of_twenty_inputs_is_written_in_the_form_that_it_takes(device):
    def shorten(model):
        lstm = model.subgraphs[0].operators[0]
        lstm.inputs = lstm.inputs[:20]

    short = edited(tflite_path("tflm_mnist_lstm_float"), shorten)
    assert failure_of(device, short).operations == (0,)
    assert len(device.compile(exported(short)).verdicts) == 4


def test_compile_measures_the_least_arena(device):
    model = single("ADD", [40, 100], varying([40, 100]))
    compilation = device.compile(model)
    assert [verdict.accepted for verdict in compilation.verdicts] == [True]
    assert (compilation.content, compilation.flash_bytes) == (model, len(model))
    assert device.compile(model, figures_only=True).content == b""
    inputs = [np.ones((40, 100), np.int8)] * 2
    assert run_directly(model, inputs, compilation.sram_bytes).shape == (40, 100)
    with pytest.raises(RuntimeError):
        run_directly(model, inputs, compilation.sram_bytes - 16)


def test_the_arena_has_room_for_the_planner_too(device):
    """For many small tensors, the runtime needs more than it reports."""
    model, x = chain(*["NEG"] * 60), np.ones((1, 4), np.float32)
    arena = device.compile(model).sram_bytes
    assert run_directly(model, [x], arena).tolist() == x.tolist()
    with pytest.raises(RuntimeError):
        run_directly(model, [x], arena - 16)


def test_compile_blames_every_operator_that_is_missing(device):
    error = failure_of(device, chain("RELU", "SIGN", "NEG", "GELU"))
    assert (error.code, error.operations) == (ResultCode.OP_FAILED, (1, 3))
    assert "Didn't find op for builtin opcode 'SIGN'" in error.message


@pytest.mark.slow
def test_compile_blames_the_operator_that_aborts(device):
    builder = ModelBuilder()
    error = failure_of(device, builder.build(builder.op("LOGICAL_NOT", aborting(builder))))
    assert (error.operations, "crashed" in error.message) == ((0,), True)


def branching(op, result_shape):
    """`op` is in the branch that a true condition does not take."""
    builder = ModelBuilder()
    then, otherwise = builder.subgraph(), builder.subgraph()
    then.output(then.op("ABS", then.input("x", [4], "int8", scale=0.1)))
    otherwise.output(otherwise.op(op, otherwise.input("x", [4], "int8", scale=0.1)))
    inputs = [builder.input("c", [1], "bool"), builder.input("x", [4], "int8", scale=0.1)]
    out = builder.tensor(result_shape, "int8", scale=0.1)
    options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    return builder.build(*builder.node("IF", inputs, [out], **options))


def test_compile_numbers_the_operators_of_all_graphs(device):
    assert len(device.compile(branching("RELU", [4])).verdicts) == 3
    assert failure_of(device, branching("SQRT", [4])).operations == (2,)
    assert failure_of(device, branching("RELU", [None])).operations == (0,)


@pytest.mark.slow
def test_compile_gives_up_on_a_loop_that_its_inputs_never_end(device, monkeypatch):
    monkeypatch.setattr(compiling, "_LOOP_SECONDS", 0)
    builder = ModelBuilder()
    condition, body = builder.subgraph(), builder.subgraph()
    condition.output(condition.op("GREATER", condition.input("x", [1]), np.float32([0])))
    body.output(body.op("ABS", body.input("x", [1])))
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    results = builder.node("WHILE", [builder.input("x", [1])], [builder.tensor([1])], **options)
    assert len(device.compile(builder.build(*results)).verdicts) == 3


def test_compile_takes_no_damaged_file(device):
    def damage(model):
        model.subgraphs[0].operators[0].inputs = [99]

    for content, words in ((b"text", "not a TFLite"), (edited(chain("NEG"), damage), "a tensor")):
        error = failure_of(device, content)
        assert (error.code, words in error.message) == (ResultCode.BAD_DATA, True)


def test_compile_can_be_abandoned(device):
    with pytest.raises(DeviceError, match="abandoned"):
        device.compile(chain("NEG"), abandoned=lambda: True)


@pytest.mark.slow
def test_conform(cli):
    status, out, _ = cli("conform --device tflite-micro")
    assert (status, "failed" in out) == (0, False), out


@pytest.mark.slow
def test_a_fitted_file_runs_in_the_runtime(tmp_path):
    path = tmp_path / "m.tflite"
    samples = np.random.default_rng(0).standard_normal((8, 640), np.float32)
    with Delegate("tflite-micro", on_error="raise") as npu:
        fit(tflite_path("mlperf_ad_float"), npu, samples, precision="int8").save(path)
        assert reports.compare(path, npu).first_divergence is None
    assert run_directly(path.read_bytes(), [np.zeros((1, 640), np.int8)]).dtype == np.int8
