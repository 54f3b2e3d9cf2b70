"""What the plug-in claims, and how it runs that: shapes, state, subgraphs and options."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flatbuffers import flexbuffers

from delegate import Delegate, PlacementError
from delegate.litert import LiteRtDelegate
from delegate.testing import ModelBuilder
from tests.litert.interpreters import Plugged, assert_same, chain, floats, placements, recurrent
from tests.ops.cases.control import counting_loop, running_sum
from tests.support.litert import REFERENCE, XNNPACK, LiteRt

both_resolvers = pytest.mark.parametrize("resolver", [REFERENCE, XNNPACK], ids=["ref", "default"])


@pytest.fixture
def plug(accelerator):
    """Gives a plug-in, an interpreter with it, and one without. No failure can fall back."""
    opened = []

    def make(model, resolver=REFERENCE, device=accelerator.address, litert=None, **options):
        opened.append(Delegate(device, on_error="raise", **options))
        plug_in = LiteRtDelegate(model, opened[-1])
        return plug_in, Plugged(model, plug_in, resolver=resolver, **litert or {}), LiteRt(model)

    with accelerator.redirect():
        yield make
    for delegate in opened:
        delegate.close()


def executed(accelerator):
    return [list(call.ops) for call in accelerator.calls("execute")]


@both_resolvers
def test_litert_runs_what_the_device_refuses(resolver, plug, accelerator):
    accelerator.refuse("TANH")
    plug_in, plugged, plain = plug(chain("RELU", "NEG", "TANH", "ABS"), resolver)
    assert_same(plugged, plain, floats(2, 3))
    assert [where for _, where in placements(plug_in)] == ["device", "device", "cpu", "device"]
    assert executed(accelerator) == [["RELU", "NEG"], ["ABS"]]
    assert plugged.delegate_nodes() >= 2
    assert (plug_in.error, plug_in.fallbacks) == (None, [])


def test_the_plan_follows_literts_groups_and_the_device_is_asked_about_them(plug, accelerator):
    builder = ModelBuilder()
    x = builder.input("x", [2, 3])
    model = builder.build(builder.op("ADD", builder.op("RELU", x), builder.op("TANH", x)))
    plug_in, plugged, plain = plug(model, exclude=["TANH"])
    assert_same(plugged, plain, floats(2, 3))
    with Delegate(accelerator.address, exclude=["TANH"]) as npu:
        assert [p.nodes for p in LiteRtDelegate(model, npu).plan.partitions] == [(0, 2)]
    assert [p.nodes for p in plug_in.plan.partitions] == [(0,), (2,)]
    assert executed(accelerator) == [["RELU"], ["ADD"]]
    asked = [list(call.ops) for call in accelerator.calls("supported_operations")]
    assert all(ops in asked for ops in executed(accelerator))

    plug_in, plugged, plain = plug(model, exclude=["TANH"], max_partitions=1)
    assert_same(plugged, plain, floats(2, 3))
    assert plugged.delegate_nodes() == len(plug_in.plan.partitions) == 1
    assert "max_partitions" in {r.code for node in plug_in.plan.nodes for r in node.reasons}


def test_min_partition_nodes(plug, accelerator):
    model = chain("RELU", "TANH", "NEG", "ABS")
    plug_in, plugged, plain = plug(model, exclude=[1], min_partition_nodes=2)
    assert_same(plugged, plain, floats(2, 3))
    assert executed(accelerator) == [["NEG", "ABS"]]
    assert plug_in.plan.nodes[0].reasons[0].code == "min_partition_nodes"


def test_with_nothing_claimed_litert_runs_it_all(plug, accelerator):
    plug_in, plugged, plain = plug(chain("RELU"), max_partitions=0)
    assert_same(plugged, plain, floats(2, 3))
    assert (plugged.delegate_nodes(), executed(accelerator)) == (0, [])
    assert placements(plug_in) == [("RELU", "cpu")]


def test_require_full(plug):
    with pytest.raises(PlacementError, match="TANH"):
        plug(chain("RELU", "TANH"), exclude=["TANH"], require_full=True)
    with pytest.raises(PlacementError, match="AudioSpectrogram"):
        plug(spectrogram([1, 1, 1]), require_full=True)


@pytest.mark.parametrize(
    ("hybrid", "first"), [("dequantize", "DEQUANTIZE"), ("qd8", "DYNAMIC_QUANTIZE")]
)
def test_hybrid(hybrid, first, plug, accelerator):
    builder = ModelBuilder()
    weights = builder.constant(np.arange(-6, 6).reshape(4, 3), np.int8, scale=0.5)
    model = builder.build(builder.op("FULLY_CONNECTED", builder.input("x", [2, 3]), weights, None))
    plug_in, plugged, plain = plug(model, hybrid=hybrid)
    assert_same(plugged, plain, floats(2, 3), tolerance=0.02)
    assert executed(accelerator) == [[first, "FULLY_CONNECTED"]]
    assert plug_in.plan.nodes[0].lowering == (hybrid,)


def test_the_host_converts_at_a_partitions_edge(plug, profile, accelerator):
    builder = ModelBuilder()
    x = builder.input("x", [4], np.int8, scale=0.1)
    model = builder.build(builder.op("ADD", x, x, scale=0.3))
    plug_in, plugged, plain = plug(model, device=profile(signedness="unsigned"))
    assert_same(plugged, plain, np.array([-128, -3, 0, 127], np.int8))
    assert accelerator.calls("execute")[0].inputs[0].dtype == np.uint8
    assert len(plug_in.plan.partitions[0].conversions) == 2


@both_resolvers
@pytest.mark.parametrize("excluded", ["TANH", "SUB"])
def test_a_constant_dequantize_joins_each_partition(excluded, resolver, plug, accelerator):
    builder = ModelBuilder()
    weights = builder.op("DEQUANTIZE", floats(3).astype(np.float16), dtype=np.float32)
    x = builder.op("MUL", builder.input("x", [2, 3]), weights)
    x = builder.op("TANH", x) if excluded == "TANH" else builder.op("SUB", x, weights)
    model = builder.build(builder.op("ADD", x, weights))
    plug_in, plugged, plain = plug(model, resolver, exclude=[excluded])
    assert_same(plugged, plain, floats(2, 3))
    assert executed(accelerator) == [["DEQUANTIZE", "MUL"], ["DEQUANTIZE", "ADD"]]
    assert plug_in.plan.nodes[0].partitions == (0, 1)


def test_constants_and_dead_nodes_split_no_partition(plug, accelerator):
    builder = ModelBuilder()
    first = builder.op("RELU", builder.input("x", [2, 3]))
    builder.op("TANH", first)
    kept = builder.op("NEG", floats(3))
    model = builder.build(builder.op("ADD", first, builder.op("ABS", floats(3))), kept)
    plug_in, plugged, plain = plug(model)
    assert_same(plugged, plain, floats(2, 3))
    assert executed(accelerator) == [["RELU", "ADD"]]
    reasons = [[reason.code for reason in node.reasons] for node in plug_in.plan.nodes]
    assert reasons == [[], ["dead"], ["constant", "litert"], ["constant"], []]


@both_resolvers
def test_a_dynamic_model_is_prepared_once_for_all_shapes(resolver, plug, accelerator):
    model = chain("RELU", "TANH", "NEG", shape=(None, 3))
    _, plugged, plain = plug(model, resolver, exclude=["TANH"])
    for rows in (10, 1, 7, 32):
        assert_same(plugged, plain, floats(rows, 3))
    assert len(accelerator.calls("prepare")) == 2
    assert len(executed(accelerator)) == 8


def test_a_static_model_can_be_resized_even_to_another_rank(plug, accelerator):
    plug_in, plugged, plain = plug(chain("RELU", "NEG"))
    for shape in ((2, 3), (5, 3), (0, 3), (2, 2, 2)):
        assert_same(plugged, plain, floats(*shape))
        assert plug_in.plan.nodes[1].output_shapes == (shape,)
    assert accelerator.calls("execute")[-1].inputs[0].shape == (2, 2, 2)


def test_a_node_refused_at_a_new_shape_runs_on_our_cpu_path(plug, profile, accelerator):
    plug_in, plugged, plain = plug(chain("RELU"), device=profile(max_rank=2))
    for shape, where in (((2, 3), "device"), ((2, 2, 2), "cpu"), ((4, 3), "device")):
        assert_same(plugged, plain, floats(*shape))
        assert placements(plug_in) == [("RELU", where)]
    assert len(executed(accelerator)) == 2


def test_models_for_old_shapes_are_freed(plug, profile, accelerator):
    _, plugged, plain = plug(chain("RELU", shape=(None, 3)), device=profile(dynamic_shapes=False))
    for rows in range(1, 30):
        assert_same(plugged, plain, floats(rows, 3))
    assert len(accelerator.calls("prepare")) == 29
    assert len(accelerator.calls("release")) >= 29 - 10


@both_resolvers
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [2, None])
@pytest.mark.parametrize("exclude", [["TANH"], ["TANH", "RESHAPE"], ["TANH", "SHAPE"]], ids=str)
def test_a_computed_shape_crosses_partitions(
    exclude, rows, dynamic, resolver, plug, profile, accelerator
):
    builder = ModelBuilder()
    x = builder.op("RELU", builder.input("x", [rows, 3]))
    shape = builder.op("SHAPE", x, out_type="INT32")
    flat = builder.op("TANH", builder.op("RESHAPE", x, [-1]))
    model = builder.build(builder.op("NEG", builder.op("RESHAPE", flat, shape)), shape)
    device = profile(dynamic_shapes=dynamic)
    plug_in, plugged, plain = plug(model, resolver, device=device, exclude=exclude)
    for count in (2, 5, 2):
        assert_same(plugged, plain, floats(count, 3))
        assert executed(accelerator)[-1][-1] == "NEG"
        assert {op for op, where in placements(plug_in) if where == "cpu"} <= set(exclude)


@both_resolvers
@pytest.mark.parametrize("exclude", [[], ["CAST"], ["WHERE"]], ids=str)
def test_an_output_whose_shape_depends_on_data(exclude, resolver, plug, accelerator):
    builder = ModelBuilder()
    found = builder.op("WHERE", builder.op("GREATER", builder.input("x", [6]), 0.0, dtype=bool))
    indices = builder.op("CAST", found, dtype=np.float32)
    # LiteRT's `get_tensor` cannot give an empty tensor.
    model = builder.build(builder.op("CONCATENATION", indices, floats(1, 1)))
    plug_in, plugged, plain = plug(model, resolver, exclude=exclude)
    for positives in (2, 6, 0, 1, 1):
        assert_same(plugged, plain, (positives - np.arange(6)).astype(np.float32))
    assert [op for op, where in placements(plug_in) if where != "device"] == exclude
    assert len(executed(accelerator)) == 5 * (1 + len(exclude))


def spectrogram(declared):
    builder = ModelBuilder()
    options = flexbuffers.Dumps({"window_size": 8, "stride": 4, "magnitude_squared": True})
    x = builder.op("NEG", builder.input("x", [32, 1]))
    (y,) = builder.custom("AudioSpectrogram", [x], [builder.tensor(declared)], bytes(options))
    return builder.build(builder.op("SQRT", y))


@pytest.mark.parametrize("declared", [[1, 7, 5], [1, 1, 1], []], ids=str)
def test_the_shapes_after_a_custom_op_are_literts(declared, plug, accelerator):
    plug_in, plugged, plain = plug(spectrogram(declared))
    for samples in (32, 64):
        assert_same(plugged, plain, floats(samples, 1))
    assert executed(accelerator) == [["NEG"], ["SQRT"]] * 2
    custom = plug_in.plan.nodes[1]
    assert (custom.placement, custom.reasons[0].code) == ("cpu", "unsupported")
    assert "custom_ops" not in custom.reasons[0].message


@both_resolvers
def test_variable_tensors_are_literts(resolver, plug, accelerator):
    builder = ModelBuilder()
    y, state = recurrent(builder, builder.input("x", [2, 3]))
    model = builder.build(builder.op("NEG", y))
    plug_in, plugged, plain = plug(model, resolver)
    x = floats(2, 3)
    (first,) = Plugged(model, plug_in).run([x])
    for _ in range(3):
        assert_same(plugged, plain, x)
    (last,) = plugged.run([x])
    assert not np.allclose(first, last)
    np.testing.assert_array_equal(plugged.interpreter.get_tensor(state._index), -last)
    plugged.interpreter.reset_all_variables()
    np.testing.assert_array_equal(plugged.run([x])[0], first)
    assert executed(accelerator) == [["RNN", "NEG"]] * 6


@pytest.mark.parametrize(("exclude", "calls"), [([], 3), (["NEG"], 0)], ids=str)
def test_nodes_that_share_a_variable_keep_their_order(exclude, calls, plug, accelerator):
    builder = ModelBuilder()
    y, state = recurrent(builder, builder.op("RELU", builder.input("x", [2, 3])))
    plug_in, plugged, plain = plug(builder.build(y, builder.op("NEG", state)), exclude=exclude)
    for seed in range(3):
        assert_same(plugged, plain, floats(2, 3, seed=seed))
    assert len(executed(accelerator)) == calls
    assert [r.code for r in plug_in.plan.nodes[1].reasons] == ["shared_variable"] * len(exclude)


def test_a_variable_that_is_an_input_too_is_left_to_litert(plug, accelerator):
    builder = ModelBuilder()
    y, state = recurrent(builder, builder.input("x", [2, 3]))
    builder._graph.inputs.append(state._index)
    _, plugged, plain = plug(builder.build(builder.op("NEG", y)))
    assert_same(plugged, plain, floats(2, 3), floats(2, 3, seed=1))
    states = [runner.interpreter.get_tensor(state._index) for runner in (plugged, plain)]
    np.testing.assert_array_equal(*states)
    assert executed(accelerator) == [["NEG"]]


def test_resource_variables_stay_with_litert(plug, accelerator):
    builder = ModelBuilder()
    _, plugged, plain = plug(builder.build(*running_sum(builder, builder.input("x", [2]))))
    for _ in range(3):
        assert_same(plugged, plain, floats(2))
    assert executed(accelerator) == [["ADD"]] * 3


@both_resolvers
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_that_grows(dynamic, resolver, plug, profile, accelerator):
    def doubled(body, x):
        return body.op("NEG", body.op("TANH", body.op("CONCATENATION", x, x)))

    builder = ModelBuilder()
    x, count = builder.input("x", [2, 3]), builder.input("count", [], np.int32)
    model = builder.build(builder.op("ABS", counting_loop(builder, x, count, doubled)))
    device = profile(dynamic_shapes=dynamic)
    plug_in, plugged, plain = plug(model, resolver, device=device, exclude=["TANH"])
    for rounds in (3, 0, 1):
        assert_same(plugged, plain, floats(2, 3), np.array(rounds, np.int32))
    assert sum("NEG" in ops for ops in executed(accelerator)) == 4
    assert {node.subgraph for node in plug_in.plan.nodes if node.placement == "device"} >= {1, 2}


def test_signatures_of_one_shape_are_told_apart(plug, accelerator):
    builder = ModelBuilder()
    for graph, factor in ((builder, 2.0), (builder.subgraph(), 3.0)):
        graph.output(graph.op("MUL", graph.input("x", [2]), factor, name="y"))
        graph.signature(f"times_{factor:.0f}")
    _, plugged, _ = plug(builder.build())
    for factor, size in ((3, 2), (2, 2), (3, 5)):
        runner = plugged.interpreter.get_signature_runner(f"times_{factor}")
        np.testing.assert_array_equal(runner(x=floats(size))["y"], floats(size) * factor)
    assert len(executed(accelerator)) == 3


def test_interpreters_share_a_plug_in_across_threads(plug, accelerator):
    model = chain("RELU", "TANH", "NEG", shape=(None, 3))
    plug_in, _, _ = plug(model, exclude=["TANH"])

    def work(rows):
        plugged, plain = Plugged(model, plug_in), LiteRt(model)
        for seed in range(5):
            assert_same(plugged, plain, floats(rows, 3, seed=seed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert (len(accelerator.calls("prepare")), len(executed(accelerator))) == (2, 40)


def test_a_second_plug_in_gets_what_the_first_leaves(accelerator):
    model = chain("RELU", "TANH", "NEG")
    with (
        Delegate(accelerator.address, exclude=["TANH"]) as one,
        Delegate(accelerator.address) as two,
    ):
        first, second = LiteRtDelegate(model, one), LiteRtDelegate(model, two)
        assert_same(Plugged(model, first, second), LiteRt(model), floats(2, 3))
    assert executed(accelerator) == [["RELU"], ["TANH"], ["NEG"]]
    reasons = [[reason.code for reason in node.reasons] for node in second.plan.nodes]
    assert reasons == [["other_delegate"], [], ["other_delegate"]]


def test_the_plan_is_that_of_the_interpreter_that_ran_last(plug, accelerator):
    model, x = chain("RELU", "NEG"), floats(2, 3)
    plug_in, joined, plain = plug(model)
    split = Plugged(model, plug_in, experimental_preserve_all_tensors=True)
    given_it_twice = Plugged(model, plug_in, plug_in)
    for plugged in (joined, split, given_it_twice, split, joined):
        before = len(executed(accelerator))
        assert_same(plugged, plain, x)
        planned = [[operation.op for operation in p.operations] for p in plug_in.plan.partitions]
        assert planned == executed(accelerator)[before:] != []


def test_preserved_tensors_hold_the_devices_results(plug, accelerator):
    options = {"experimental_preserve_all_tensors": True}
    plug_in, plugged, plain = plug(chain("RELU", "NEG"), litert=options)
    assert_same(plugged, plain, floats(2, 3))
    np.testing.assert_array_equal(plugged.interpreter.get_tensor(1), floats(2, 3).clip(0))
    assert len(plug_in.plan.partitions) == len(executed(accelerator)) == 2
