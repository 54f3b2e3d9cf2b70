"""A Program's buffers over changing shapes: kept apart, within their room, and seldom replanned."""

import gc
import itertools
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from delegate import Session
from delegate.errors import InputError, OpError
from delegate.formats import load_model
from delegate.ir import dims
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.elementwise import Add
from delegate.ops.quantization import DynamicQuantize
from delegate.planner.assembly import Assembler
from delegate.planner.shaping import Shaping, infer_shapes
from delegate.runtime import Program, binding, stage
from delegate.runtime.budget import DEFAULT_BUDGET
from delegate.runtime.sizing import Sizer
from delegate.session import shape_check
from delegate.testing import ModelBuilder
from tests.rules.random_graphs import RUNS, RandomGraph
from tests.support.litert import assert_close
from tests.support.onnx_graphs import OnnxGraph


def operand(dtype, *shape):
    return Operand(TensorType(np.dtype(dtype), shape))


def compiled(graph):
    """A function from a run's number to its outputs by name, and the Program behind it."""
    inference = infer_shapes(load_model(graph.model).graphs[0], Shaping(), "random")
    assembler = Assembler(inference)
    built = assembler.for_cpu(assembler.nodes)
    program, tensors = Program(built.model), {tensor.name: tensor for tensor in graph.values}
    inputs, outputs = (
        [tensors[inference.tensors[index].name] for index in indices]
        for indices in (built.inputs, built.outputs)
    )

    def check(run):
        results, _ = program.run(graph.arrays(inputs, run))
        for got, wanted in zip(results, graph.arrays(outputs, run), strict=True):
            assert_close(got, wanted)
        return [dim for array in graph.arrays(inputs, run) for dim in array.shape]

    return check, program


def assert_sound(bound, scratch):
    """Works lifetimes out from the operations, so as not to trust the planner's."""
    model, arena = bound._model, bound._arena
    first, last = dict.fromkeys(model.inputs, -1), {}
    same_as, overwrites = {}, set()
    for step, operation in enumerate(model.operations):
        last |= dict.fromkeys([*operation.reads, *operation.outputs], step)
        first |= dict.fromkeys(operation.outputs, step)
        if operation.definition.storage == "view":
            same_as[operation.outputs[0]] = same_as.get(operation.reads[0], operation.reads[0])
        elif operation.definition.storage == "in_place":
            overwrites.add(step)
    last |= dict.fromkeys(model.outputs, len(model.operations))
    buffers = [(first[i], last[i], same_as.get(i, i), bound.buffer(i)) for i in first]
    buffers += [(step, step, None, array) for step, array in scratch]
    spans = sorted(
        ((*life, byte_bounds(array)) for *life, array in buffers if array.size),
        key=operator.itemgetter(0),
    )
    low, high = byte_bounds(arena._memory)
    assert all(low <= start < stop <= high for *_, (start, stop) in spans)
    for (_, end, a, early), (begin, _, b, late) in itertools.combinations(spans, 2):
        if begin <= end and max(early[0], late[0]) < min(early[1], late[1]):
            assert None not in (a, b), "scratch is never shared"
            assert early == late
            assert a == b or (begin == end and begin in overwrites)


@pytest.fixture
def audited(monkeypatch):
    """Checks the buffers of each run, and spoils the arena first. Lists the bindings that ran."""
    scratch, ran = {}, []
    take, run = binding._ArenaContext.scratch, binding.Binding.run

    def recording(site, *arguments, **keywords):
        array = take(site, *arguments, **keywords)
        scratch.setdefault(id(site.steps), (site.steps, []))[1].append(array)
        return array

    def checking(bound, *arguments):
        """A binding may have an operation's calls, and so its scratch, from an earlier one."""
        taken = (scratch.get(id(calls), (calls, []))[1] for calls in bound.steps)
        assert_sound(bound, [(step, x) for step, arrays in enumerate(taken) for x in arrays])
        bound._arena._memory.fill(0xFF)  # NaN
        ran.append(bound)
        return run(bound, *arguments)

    monkeypatch.setattr(binding._ArenaContext, "scratch", recording)
    monkeypatch.setattr(binding.Binding, "run", checking)
    return ran


@pytest.mark.parametrize("seed", range(40))
def test_buffers_are_sound_over_a_random_sequence_of_shapes(seed, audited):
    check, program = compiled(RandomGraph(seed))
    seen = []
    for run in [*range(RUNS), *reversed(range(RUNS))]:
        plans = program.memory_plans
        sizes = check(run)
        if any(all(map(operator.le, sizes, earlier)) for earlier in seen):
            assert program.memory_plans == plans
        seen.append(sizes)
    assert len(audited) >= 2 * RUNS


def test_concurrent_runs_at_different_shapes_keep_apart():
    check, program = compiled(RandomGraph(1, nodes=20))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, list(range(RUNS)) * 10))
    assert 0 < program.memory_plans <= RUNS + 1


def test_arenas_are_freed_without_the_garbage_collector(monkeypatch):
    arenas, allocate = [], binding.allocate

    def recording(size):
        arenas.append(weakref.ref((memory := allocate(size)).base))
        return memory

    monkeypatch.setattr(binding, "allocate", recording)
    gc.disable()
    try:
        for seed in range(10):
            compiled(RandomGraph(seed))[0](0)
        assert arenas
        assert not any(arena() is not None for arena in arenas)
    finally:
        gc.enable()


def test_row_parameters_are_planned_again_when_rows_grow_and_the_data_shrinks(audited):
    rows, depth = dims.symbol("rows"), dims.symbol("depth")
    operands = [operand(dtype, rows, depth) for dtype in ("float32", "int8")]
    operands.append(operand("float32", rows + 15, 2))
    quantize = Operation(DynamicQuantize(), (0,), (1, 2))
    program = Program(AcceleratorModel(tuple(operands), (quantize,), (0,), (1, 2)))
    for shape, plans in [((2, 64), 1), ((16, 4), 2), ((2, 64), 2), ((9, 7), 2)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        (values, parameters), _ = program.run([x])
        scales, zero_points = parameters[: len(x), :1], parameters[: len(x), 1:]
        assert np.all(np.abs((values - zero_points) * scales - x) <= scales)
        np.testing.assert_array_equal(parameters[len(x) :], [parameters[len(x) - 1]] * 15)
        assert program.memory_plans == plans


def test_a_false_claim_of_equal_dims_is_an_error_and_no_overrun():
    a, b = dims.symbol("a"), dims.symbol("b")
    operands = (operand("float32", a), operand("float32", b), operand("float32", a))
    program = Program(AcceleratorModel(operands, (Operation(Add(), (0, 1), (2,)),), (0, 1), (2,)))
    with pytest.raises(OpError, match=r"declared as float32\[a\] has the shape \[99\]"):
        program.run([np.ones(1, np.float32), np.ones(99, np.float32)])
    assert program.run([np.ones(2, np.float32)] * 2)[0][0].tolist() == [2, 2]


def test_a_long_sum_loses_no_more_than_numpy_does_by_default():
    x = np.random.default_rng(0).uniform(0.1, 0.1001, (4, 2**19)).astype(np.float32)
    builder = ModelBuilder()
    y = builder.op("SUM", builder.input("x", x.shape, x.dtype), np.int32([1]))
    (sums,) = Session(builder.build(y)).run(x).values()
    np.testing.assert_array_equal(sums, x.sum(1))


def test_the_callers_buffer_size_outlasts_a_run_and_a_failed_one():
    a, b = dims.symbol("a"), dims.symbol("b")
    operands = (operand("float32", a), operand("float32", b), operand("float32", a))
    program = Program(AcceleratorModel(operands, (Operation(Add(), (0, 1), (2,)),), (0, 1), (2,)))
    with np.errstate():
        np.setbufsize(4096)
        program.run([np.ones(2, np.float32)] * 2)
        with pytest.raises(OpError):
            program.run([np.ones(2, np.float32), np.ones(3, np.float32)])
        assert np.getbufsize() == 4096


def layers_with_a_cache(count):
    """Each layer adds the input's sum to its own cache, which grows by a row in each run."""
    builder = ModelBuilder()
    x, outputs = builder.input("x", [1, 16]), []
    for layer in range(count):
        past = builder.input(f"past{layer}", [-1, 16])
        x = builder.op("NEG", x)
        outputs.append(builder.op("CONCATENATION", past, x, axis=0, name=f"present{layer}"))
    return builder.build(builder.op("NEG", x, name="y"), *outputs)


def test_a_growing_cache_is_seldom_replanned_and_only_its_operations_are_bound_again(mocker):
    carry = {f"present{layer}": f"past{layer}" for layer in range(4)}
    session, row = Session(layers_with_a_cache(4), carry=carry), np.ones((1, 16), "f")
    layouts, contexts = mocker.spy(stage, "lay_out"), mocker.spy(binding, "_ArenaContext")
    inferences = mocker.spy(shape_check, "at_shapes")
    for _ in range(100):
        contexts.reset_mock()
        assert (session.run(row)["y"] == -1).all()
    assert layouts.call_count <= 14  # the inputs' blocks and the outputs' each double 7 times
    assert [call.args[1].op for call in contexts.call_args_list] == ["CONCATENATION"] * 4
    assert inferences.call_count == 1


def test_shapes_that_come_later_are_refused_as_the_first_would_be():
    builder = ModelBuilder()
    model = builder.build(builder.op("ADD", builder.input("a", [-1]), builder.input("b", [-1])))
    used, messages = Session(model), []
    for count in (1, 2, 3):
        used.run([np.ones(count, "f")] * 2)
    for session in (used, Session(model)):
        with pytest.raises(InputError, match="the model cannot take") as caught:
            session.run([np.ones(2, "f"), np.ones(3, "f")])
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("seed", range(40))
def test_operations_that_are_alike_get_the_shapes_that_their_own_rules_give(seed):
    graph = RandomGraph(seed, nodes=30)
    inference = infer_shapes(load_model(graph.model).graphs[0], Shaping(), "random")
    built = Assembler(inference).for_cpu(Assembler(inference).nodes)
    sizer = Sizer(built.model, DEFAULT_BUDGET, allows_unknown=True)
    tensors = {tensor.name: tensor for tensor in graph.values}
    inputs = [tensors[inference.tensors[index].name] for index in built.inputs]
    for run in range(RUNS):
        shapes = tuple(x.shape for x in graph.arrays(inputs, run))
        got, wanted = sizer.at(shapes), built.model.at_shapes(shapes)
        assert [x.type for x in got] == [x.type for x in wanted]


def test_a_size_of_0_gets_its_source_s_meaning_in_a_later_run_too():
    graph = OnnxGraph()
    x, z = graph.input("x", ["a", "b"]), graph.input("z", ["c", "d"])
    session = Session(graph.build(graph.op("Reshape", x, graph.op("Shape", z))))
    session.run([np.ones((2, 3), "f"), np.ones((3, 2), "f")])
    with pytest.raises(InputError, match="cannot take the shape"):
        session.run([np.ones((4, 0), "f"), np.ones((0, 1), "f")])
