"""A PyTorch module keeps its meaning, or is refused. These need only torch and onnxscript."""

import copy
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, UnsupportedError, export, fit
from tests.support.litert import LiteRt

ZEROS = torch.zeros(1, 4)
STREAM = np.random.default_rng(0).standard_normal((6, 1, 4), np.float32)


class Streaming(nn.Module):
    """Holds one of everything, and runs the given function as its `forward`."""

    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4))
        self.register_buffer("window", torch.zeros(3, 4), persistent=False)
        self.register_buffer("steps", torch.tensor(0))
        self.weight = nn.Parameter(torch.ones(1, 4), requires_grad=False)
        self.plain, self.pair = torch.ones(1, 4), (torch.zeros(1, 4), torch.ones(1, 4))
        self.delays = deque([torch.zeros(1, 4), torch.zeros(1, 4)], maxlen=2)
        self.cache = SimpleNamespace(keys=torch.zeros(1, 4))
        self.count, self.lazy, self.history, self.is_first = 0, None, [], True
        self.step = step

    def forward(self, frame):
        return self.step(self, frame)


def in_place(m, x):
    m.total += x
    return m.total


def reassigned(m, x):
    m.total = m.total / 2 + x
    return m.total * 2


def the_last_input(m, x):
    y, m.total = x - m.total, x
    return y


def a_delay(m, x):
    y, m.total = m.total, x
    return y


def only_after_a_while(m, x):
    m.steps += 1
    m.total.add_(x * (m.steps > 5))
    return m.total + x


def a_ring_with_its_position(m, x):
    m.window.index_copy_(0, (m.steps % 3).reshape(1), x)
    m.steps += 1
    return m.window.sum(0, keepdim=True)


def a_parameter_and_plain_tensors(m, x):
    m.weight.mul_(0.5)
    m.plain = m.plain + x
    m.cache.keys += m.plain
    return m.cache.keys * m.weight


def a_tuple_and_a_deque(m, x):
    m.pair = (m.pair[1], m.pair[0] + m.delays[0])
    m.delays.append(x)
    return m.pair[0] + x


def in_pytorch(module, stream=STREAM):
    module = copy.deepcopy(module).eval()
    with torch.no_grad():
        return [module(torch.tensor(x)).numpy().copy() for x in stream]


def in_session(session, stream=STREAM):
    return [next(iter(session.run(x).values())) for x in stream]


def test_a_counter_counts_and_is_reset(npu):
    module = Streaming(in_place)
    ones = np.ones((3, 1, 4), np.float32)
    with Session(module, Delegate(npu.address), example_inputs=ZEROS) as session:
        assert [y[0, 0] for y in in_session(session, ones)] == [1, 2, 3]
        session.reset()
        assert [y[0, 0] for y in in_session(session, ones)] == [1, 2, 3]
        assert [info.name for info in session.inputs] == ["frame"]
        assert len(session.outputs) == 1
        assert [node.placement for node in session.plan.nodes if node.op == "Add"] == ["device"]


@pytest.mark.parametrize(
    "step",
    [
        reassigned,
        the_last_input,
        a_delay,
        only_after_a_while,
        a_ring_with_its_position,
        a_parameter_and_plain_tensors,
        a_tuple_and_a_deque,
    ],
)
def test_state_becomes_variables_in_a_session_and_in_a_file(step, tmp_path):
    module = Streaming(step)
    module(torch.ones(1, 4))  # the state that it has now is where a run starts
    wanted = in_pytorch(module)
    np.testing.assert_allclose(in_session(Session(module, example_inputs=ZEROS)), wanted, atol=1e-5)
    export(module, tmp_path / "m.tflite", example_inputs=ZEROS)
    litert = LiteRt(tmp_path / "m.tflite")
    np.testing.assert_allclose([litert.run([x])[0] for x in STREAM], wanted, atol=1e-5)
    np.testing.assert_array_equal(in_pytorch(module), wanted)


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_exported_program_keeps_its_state(is_functional):
    module = Streaming(reassigned)
    program = torch.export.export(module, (ZEROS,))
    if is_functional:
        program = program.run_decompositions({})
    np.testing.assert_allclose(in_session(Session(program)), in_pytorch(module), atol=1e-5)
    assert not program.state_dict["total"].any()


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 4)
        self.register_buffer("mean", torch.zeros(1, 8))

    def forward(self, x):
        self.mean = 0.7 * self.mean + self.encoder(x)
        return self.head(self.mean)


def test_a_fitted_file_keeps_the_state():
    module, npu = Smoother(), Delegate(SimulatedDevice("ethos-u55"))
    samples = np.random.default_rng(1).standard_normal((100, 1, 4), np.float32)
    litert = LiteRt(fit(module, npu, samples, example_inputs=ZEROS, io="float").content)
    found, wanted = np.array([litert.run([x])[0] for x in STREAM]), np.array(in_pytorch(module))
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_nodes_keep_their_modules():
    plan = Session(Smoother(), example_inputs=ZEROS).plan
    assert [node.module for node in plan.nodes if node.op == "Gemm"] == ["encoder", "head"]


def a_cache_and_a_copy_to_look_at(m, x):
    if m.lazy is None:
        m.lazy = torch.arange(4.0)
    m.plain = x * 2
    m.steps += 1
    return m.plain + m.lazy


def scratch_input(m, x):
    return x.relu_() + 1


@pytest.mark.parametrize("step", [a_cache_and_a_copy_to_look_at, scratch_input])
def test_a_change_that_no_later_result_depends_on_is_no_variable(step):
    module, example = Streaming(step), -torch.ones(1, 4)
    session = Session(module, example_inputs=example)
    np.testing.assert_allclose(in_session(session), in_pytorch(module), atol=1e-6)
    assert not [node for node in session.plan.nodes if "Variable" in node.op]
    assert (module.lazy, module.steps, example.max()) == (None, 0, -1)


def a_python_counter(m, x):
    m.count += 1
    return x * (m.count > 100)


def none_at_first(m, x):
    m.lazy = x if m.lazy is None else m.lazy + x
    return m.lazy


def a_flag(m, x):
    y, m.is_first = x * m.is_first, False
    return y


def a_growing_list(m, x):
    m.history.append(x)
    return sum(m.history)


def a_growing_tensor(m, x):
    m.total = torch.cat([m.total, x])
    return m.total.sum(0)


def new_memory(m, x):
    m.total.data = m.total + x
    return m.total * 2


def a_global(m, x, calls=[]):  # noqa: B006
    calls.append(1)
    return x * len(calls)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (a_python_counter, 'changes "count"'),
        (none_at_first, 'changes "lazy"'),
        (a_flag, 'changes "is_first"'),
        (a_growing_list, 'changes "history.1"'),
        (a_growing_tensor, 'changes "total"'),
        (new_memory, '"total" or assigns to its .data'),
        (a_global, "change from call to call"),
    ],
)
def test_state_that_no_variable_can_hold_is_refused(step, words):
    module = Streaming(step)
    with pytest.raises(UnsupportedError, match=f"Streaming: .*{words}"):
        Session(module, example_inputs=ZEROS)
    assert (module.count, module.lazy, module.history, module.is_first) == (0, None, [], True)
    assert torch.equal(module.total, ZEROS)
    assert module.training


def test_state_that_the_caller_keeps_must_be_returned():
    class Accumulator(nn.Module):
        returns_it = False

        def forward(self, x, total):
            total += x
            return (total * 2, total) if self.returns_it else total * 2

    module, example = Accumulator(), (torch.ones(4), torch.zeros(4))
    with pytest.raises(UnsupportedError, match="input 1 in place"):
        Session(module, example_inputs=example)
    module.returns_it = True
    ones = np.ones(4, np.float32)
    found = Session(module, example_inputs=example).run([ones, ones])
    assert [y[0] for y in found.values()] == [4, 2]


class Merging(nn.Module):
    """As a LoRA layer does, it folds its adapter into its weights when it leaves training."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_merged = nn.Parameter(torch.ones(4)), False
        self.dropout, self.frozen = nn.Dropout(), nn.BatchNorm1d(4).eval()
        self.lock = threading.Lock()
        self.finish = lambda x: self.dropout(x)

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -2 if mode else 2
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.finish(x * self.weight)


def test_eval_is_called_and_the_module_is_left_as_it_was():
    module = Merging()
    found = in_session(Session(nn.Sequential(module), example_inputs=ZEROS))
    np.testing.assert_allclose(found, 3 * STREAM, 1e-6)
    assert (module.training, module.dropout.training, module.frozen.training) == (True, True, False)
    assert (module.is_merged, module.weight.tolist()) == (False, [1] * 4)
