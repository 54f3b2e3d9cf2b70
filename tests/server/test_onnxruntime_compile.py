"""An execution provider compiles a whole ONNX file."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from delegate import ConfigError, DeviceError, ModelError, reports
from delegate.errors import ResultCode
from delegate.formats import load_model
from delegate.formats.onnx.editing import nodes_by_id, with_first_nodes
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompiledModel, CompilerFailedError, nodes_of
from delegate.session.delegate import target_of
from tests.support.hexagon import chain_of, qdq_convolutions, requantized, served
from tests.support.onnx_graphs import OnnxGraph


@pytest.fixture(scope="module")
def cpu():
    with served("onnxruntime") as pair:
        yield pair


@pytest.fixture(scope="module")
def htp():
    with served("hexagon-v75") as pair:
        yield pair


def compiled(model, npu, **options):
    planning = Planning(load_model(model), target_of(npu), **options)
    return CompiledModel(planning, planning.schedules())


def left(compilation):
    return [position for position, each in enumerate(compilation.verdicts) if each.reasons]


def body(*nodes):
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "body", [], [output])


def branching(*nodes):
    """The nodes are in the second branch of an If."""
    graph = OnnxGraph()
    x, condition = graph.input("x", [2, 4]), graph.input("condition", [], "bool")
    first = body(helper.make_node("Neg", [x], ["negated"]))
    return graph.build(
        graph.op("Abs", graph.op("If", condition, else_branch=first, then_branch=body(*nodes)))
    )


def test_nodes_are_numbered_as_the_reader_numbers_them():
    proto = onnx.load_from_string(branching(helper.make_node("Exp", ["x"], ["y"])))
    proto.graph.node.reverse()
    read = [node.op for node in nodes_of(load_model(proto.SerializeToString()))]
    assert (
        [node.op_type for node in nodes_by_id(proto.graph)] == read == ["If", "Abs", "Neg", "Exp"]
    )


def test_a_cut_leaves_no_qdq_group_in_halves():
    proto = onnx.load_from_string(qdq_convolutions())

    def ops(count):
        cut = onnx.load_from_string(with_first_nodes(proto, count))
        return "".join(node.op_type[0] for node in cut.graph.node)

    assert [ops(count) for count in range(6)] == ["", "Q", "Q", "Q", "QDDCQ", "QDDCQ"]


def test_the_compiler_gets_an_onnx_model_s_own_file_and_its_answer_is_cached(cpu, mocker):
    device, npu = cpu
    model = chain_of("Neg", "Exp", "Floor")
    first, second = compiled(model, npu), compiled(model, npu)
    attempt = mocker.spy(device._worker, "attempt")
    assert first.file is first.source
    assert (left(first.compilation), first.compilation.file_bytes) == ([], len(model))
    assert (second.compilation, attempt.call_count) == (first.compilation, 1)
    assert first.compile(figures_only=False).content == model


def test_the_node_that_fails_the_file_is_named(cpu):
    model = chain_of("Abs", "Neg", "Atan", "Neg", dtype="float64")
    with pytest.raises(CompilerFailedError, match=r"node 2 .*implementation for Atan") as caught:
        compiled(model, cpu[1]).compile()
    assert (list(caught.value.operations), "#" in caught.value.message) == ([2], False)


def test_a_node_that_needs_a_library_is_named(cpu):
    graph = OnnxGraph()
    y = graph.op("Mine", graph.op("Neg", graph.input("x", [2])), domain="com.example")
    with pytest.raises(DeviceError, match="Mine") as caught:
        cpu[0].compile(graph.build(graph.op("Abs", y)))
    assert (caught.value.code, list(caught.value.operations)) == (ResultCode.OP_FAILED, [1])


def test_a_failure_of_the_file_itself_blames_no_node(cpu):
    proto = onnx.load_from_string(chain_of("Neg"))
    proto.ir_version = 1000
    with pytest.raises(DeviceError, match="IR version") as caught:
        cpu[0].compile(proto.SerializeToString())
    assert not caught.value.operations


@pytest.mark.parametrize("place", ["initializer", "sparse", "branch", "function"])
def test_a_file_cannot_have_the_server_read_another(cpu, place, tmp_path, mocker):
    (tmp_path / "data").write_bytes(bytes(4))
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(tmp_path / "data"))
    constant = helper.make_node("Constant", [], ["y"], value=tensor)
    proto = onnx.load_from_string(branching(constant) if place == "branch" else chain_of("Neg"))
    if place == "initializer":
        proto.graph.initializer.append(tensor)
    if place == "sparse":
        positions = numpy_helper.from_array(np.int64([0]))
        proto.graph.sparse_initializer.add(values=tensor, indices=positions, dims=[2])
    if place == "function":
        proto.functions.add(name="f", domain="mine", output=["y"], node=[constant])
    attempt = mocker.spy(cpu[0]._worker, "attempt")
    with pytest.raises(DeviceError, match='"w" has its data in another file') as caught:
        cpu[0].compile(proto.SerializeToString())
    assert (caught.value.code, attempt.call_count) == (ResultCode.BAD_DATA, 0)


def test_a_file_cannot_have_the_server_load_a_context(cpu, tmp_path):
    attributes = {"embed_mode": 0, "ep_cache_context": str(tmp_path / "context.bin")}
    node = helper.make_node("EPContext", ["x"], ["y"], domain="com.microsoft", **attributes)
    with pytest.raises(DeviceError, match="already compiled"):
        cpu[0].compile(branching(node))


def test_external_data_is_sent_inside_the_file_unless_the_model_has_changed(cpu, tmp_path):
    path, original = tmp_path / "model.onnx", qdq_convolutions()
    proto = onnx.load_from_string(original)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=100)
    sent, stale = compiled(path, cpu[1]), compiled(path, cpu[1])
    assert sent.source.model.data_files
    assert sent.compile(figures_only=False).content == original
    path.write_bytes(original)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        stale.compile()


def test_no_budget_passes_on_figures_that_the_compiler_lacks(cpu):
    model, npu = qdq_convolutions(), cpu[1]
    with pytest.raises(ConfigError, match="gives no figure for working memory"):
        reports.check(model, npu, max_memory=2**30)
    with pytest.raises(ConfigError, match="cycle budget cannot be checked"):
        reports.check(model, npu, max_cycles=2**40)
    assert reports.estimate(model, npu).total_cycles is None


@pytest.mark.slow
def test_the_provider_s_reasons_go_to_the_file_s_own_nodes(htp):
    graph = OnnxGraph()
    x = requantized(graph, graph.input("x", [2, 4]), 0.01)
    x = requantized(graph, graph.op("Acos", x, name="mine"), 0.02)
    x = requantized(graph, graph.op("Sigmoid", x), 0.01)
    model = compiled(graph.build(x), htp[1])
    assert (list(model.left_to_host), model.disagreements) == ([2], {})
    assert "node `mine` will not be assigned" in model.left_to_host[2].message


@pytest.mark.slow
def test_nodes_that_onnx_runtime_merges_or_expands_are_left_with_what_it_makes(htp):
    graph = OnnxGraph()
    x = graph.op("MatMul", graph.input("x", [2, 4], "float64"), np.ones((4, 4)))
    assert left(htp[0].compile(graph.build(graph.op("Add", x, np.ones(4))), figures_only=True)) == [
        0,
        1,
    ]

    graph = OnnxGraph()
    x = graph.input("x", [2, 4])
    for _ in range(2):
        x = graph.op("Angle", graph.op("Sigmoid", x), domain="mine")
    proto = onnx.load_from_string(graph.build(x))
    angle = [helper.make_node("Acos", ["a"], ["b"])]
    proto.functions.append(
        helper.make_function("mine", "Angle", ["a"], ["b"], angle, proto.opset_import[:1])
    )
    assert left(htp[0].compile(proto.SerializeToString(), figures_only=True)) == [1, 3]


@pytest.mark.slow
def test_an_open_batch_is_compiled_at_the_planned_size(htp):
    model = compiled(qdq_convolutions("batch"), htp[1], input_shapes={"x": (3, 4, 8, 8)})
    assert (model.file is model.source, model.left_to_host) == (True, {})
    (image,) = onnx.load_from_string(model.content).graph.input
    assert image.type.tensor_type.shape.dim[0].dim_value == 3


@pytest.mark.slow
def test_a_form_that_the_back_end_takes_and_gets_wrong_is_left_to_the_cpu(htp):
    graph = OnnxGraph()
    x = requantized(graph, graph.input("x", [1, 4, 8, 8]), 0.01, np.int16)
    weights = graph.op("DequantizeLinear", np.ones((4, 4, 3, 3), np.int8), np.float32(0.01))
    model = graph.build(requantized(graph, graph.op("Conv", x, weights), 0.1, np.int16))
    compilation = htp[0].compile(model, figures_only=True)
    assert {1, 2, 3, 4} <= set(left(compilation))
    assert "wrongly" in compilation.verdicts[3].reasons[0].message


@pytest.mark.slow
def test_a_crash_of_the_provider_is_traced_to_its_node(htp, mocker):
    device, _ = htp
    attempt = device._worker.attempt

    def crashing_on_floor(method, content, *arguments, **options):
        if any(node.op_type == "Floor" for node in onnx.load_from_string(content).graph.node):
            attempt("ready", abandoned=None)
            process, _ = device._worker._running
            process.kill()
        return attempt(method, content, *arguments, **options)

    mocker.patch.object(device._worker, "attempt", crashing_on_floor)
    with pytest.raises(DeviceError, match="ONNX Runtime crashed") as caught:
        device.compile(chain_of("Neg", "Floor", "Exp"), figures_only=True)
    assert (caught.value.code, list(caught.value.operations)) == (ResultCode.OP_FAILED, [1])
