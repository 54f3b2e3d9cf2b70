"""`shrink` ends with a few nodes that still fail, and with nothing of the original."""

import json
import runpy

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DeviceError, NoReproducerError, ResultCode, Session, shrink
from delegate.device.protocol import Execution
from delegate.formats import load_model
from delegate.reports.shrinking.failures import Failure, Judge
from delegate.testing import ModelBuilder
from tests.ops.cases.control import counting_loop
from tests.reports.planted import Planted
from tests.support.data import model_file

MODELS = [
    *("tflite/mlperf_resnet_int8.tflite", "tflite/mlperf_resnet_float.tflite"),
    *(
        "tflite/mlperf_kws_int8.tflite",
        "onnx/mnist_cntk.onnx",
        "tflite/tflm_mnist_lstm_int8.tflite",
    ),
]


class Buggy(Planted):
    """Gets the first operation wrong that `is_hit` picks, in any model."""

    def __init__(self, is_hit):
        super().__init__("reference", None, None)
        self._is_hit = is_hit

    def prepare(self, model, **options):
        hits = (i for i, o in enumerate(model.operations) if self._is_hit(o, model))
        self._position = next(hits, None)
        self._length = None if self._position is None else len(model.operations)
        return super().prepare(model, **options)


def like(victim, depth):
    """The same op and attributes, with so many channels at least."""
    return lambda o, m: (
        o.definition == victim and (m.operands[o.outputs[0]].shape or [1])[-1] >= depth
    )


def passes(folder, device, monkeypatch):
    with serve(device) as server:
        monkeypatch.setenv("DELEGATE_DEVICE", server.address)
        try:
            runpy.run_path(folder / "test_reproducer.py")[
                "test_the_device_computes_what_the_cpu_does"
            ]()
        except (AssertionError, DeviceError):
            return False
    return True


def planted_at_random(path, seed):
    seen = []
    Session(
        path,
        Delegate(
            Buggy(lambda o, m: seen.append((o.definition, m.operands[o.outputs[0]].shape[-1])))
        ),
    )
    return Buggy(like(*seen[np.random.default_rng(seed).integers(len(seen))]))


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 20))]
)
def test_a_planted_fault_ends_in_a_few_nodes_and_a_test(seed, tmp_path, monkeypatch):
    path = model_file(MODELS[seed % len(MODELS)])
    device = planted_at_random(path, seed)
    found = shrink(path, Delegate(device))
    found.save(tmp_path)
    assert len(load_model(tmp_path / "model.tflite").graphs[0].nodes) <= 3
    assert not passes(tmp_path, device, monkeypatch)
    assert passes(tmp_path, SimulatedDevice(), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS[:2])
def test_no_string_weight_scale_or_input_is_left(name, tmp_path):
    path = model_file(name)
    x = (
        np.random.default_rng(1)
        .uniform(0, 100, (1, 32, 32, 3))
        .astype(Session(path).inputs[0].dtype)
    )
    # This fault needs the first layer at its full size, so a leak would be a whole tensor.
    device = Buggy(
        lambda o, m: (
            o.op == "CONV_2D"
            and m.operands[o.inputs[0]].shape[1:] == (32, 32, 3)
            and m.operands[o.inputs[1]].shape == (16, 3, 3, 3)
        )
    )
    secrets = [x.tobytes()[:12], path.stem.encode()]
    for tensor in load_model(path).graphs[0].tensors:
        secrets += [part.encode() for part in tensor.name.split("/") if len(part) > 8]
        if tensor.data is not None and tensor.data.size > 8 and tensor.data.all():
            secrets.append(tensor.data.tobytes()[:12])
        if (q := tensor.type.quantization) and np.log2(q.scales[0]) % 1:
            secrets.append(np.float32(q.scales[0]).tobytes())
    for keep, folder in ((False, tmp_path / "safe"), (True, tmp_path / "kept")):
        shrink(path, Delegate(device), x, keep_values=keep).save(folder)
        written = b"".join(file.read_bytes() for file in folder.iterdir())
        assert any(secret in written for secret in secrets) == keep


def chain(count=12):
    b = ModelBuilder()
    x = b.input("secret", [1, 30, 8])
    for step in range(count):
        x = b.op(("NEG", "ABS", "TANH", "SIN")[step % 4], x)
    return b.build(x)


class Failing(SimulatedDevice):
    """Fails at one call, on a model that has ABS and then TANH, and does not say where."""

    def __init__(self, call, code):
        super().__init__()
        self._call, self._code, self._hit = call, code, set()

    def prepare(self, model, **options):
        handle = super().prepare(model, **options)
        if "ABS TANH" in " ".join(operation.op for operation in model.operations):
            self._hit.add(handle)
            if self._call == "prepare":
                raise DeviceError(self._code)
        return handle

    def execute(self, handle, inputs, **options):
        result = super().execute(handle, inputs, **options)
        if handle in self._hit and self._code:
            raise DeviceError(self._code)
        if handle in self._hit and not options.get("capture"):  # a fault in a fusion
            return Execution([y + 1 for y in result.outputs])
        return result


@pytest.mark.parametrize(
    ("call", "code", "failure"),
    [
        ("prepare", ResultCode.BAD_DATA, "the error BAD_DATA"),
        ("execute", ResultCode.DEAD_OBJECT, "its death"),
        ("execute", None, "a wrong value"),
    ],
)
def test_a_refusal_a_death_and_a_hidden_fault_of_two_ops(
    call, code, failure, tmp_path, monkeypatch
):
    found = shrink(chain(), Delegate(Failing(call, code)))
    assert (found.failure, found.ops) == (failure, ("ABS", "TANH"))
    assert [x.shape for x in found.inputs.values()] == [(1, 1, 1)]
    found.save(tmp_path)
    assert (tmp_path / "actual.npz").exists() == (code is None)
    assert not passes(tmp_path, Failing(call, code), monkeypatch)
    assert passes(tmp_path, SimulatedDevice(), monkeypatch)


def test_a_fault_inside_a_loop():
    b = ModelBuilder()
    model = b.build(
        counting_loop(b, b.input("x", [4]), np.int32(3), lambda body, x: body.op("TANH", x))
    )
    assert shrink(model, Delegate(Buggy(lambda o, m: o.op == "TANH"))).ops == ("TANH",)


def test_a_fault_that_needs_the_real_values_stops_unless_they_may_be_kept(cli, tmp_path):
    b = ModelBuilder()
    (model := tmp_path / "model.tflite").write_bytes(
        b.build(b.op("MUL", b.input("x", [2]), np.float32([1.2345, 2])))
    )
    device = Buggy(
        lambda o, m: any(x.data is not None and np.float32(1.2345) in x.data for x in m.operands)
    )
    with serve(device) as server:
        line = f"shrink {model} --device {server.address} -o"
        code, _, err = cli(line, tmp_path / "out")
        assert (code, "--keep-values" in err, (tmp_path / "out").exists()) == (1, True, False)
        code, out, _ = cli(line, tmp_path / "out", "--keep-values", "--json")
        assert (code, json.loads(out)["ops"]) == (0, ["MUL"])
        code, _, err = cli(line, tmp_path, "--keep-values")
        assert (code, "it is an input" in err) == (2, True)


def test_a_sound_device_leaves_nothing_to_shrink():
    with pytest.raises(NoReproducerError, match="nothing to shrink"):
        shrink(chain(2), Delegate(SimulatedDevice()))


def test_constants_beside_the_fault_and_small_integer_data_are_replaced():
    b, secret = ModelBuilder(), np.array([918_273, 645_546, 372_819, 555_123], np.int32)
    y = b.op("DYNAMIC_UPDATE_SLICE", b.input("x", [9], "int32"), secret, [2])
    anchors = np.array([1234.5, 42.25, 777.125], np.float32)
    found = shrink(b.build(y, b.constant(anchors)), Delegate(Buggy(lambda o, m: True)))
    assert found.ops == ("DYNAMIC_UPDATE_SLICE",)
    written = found.content + b"".join(y.tobytes() for y in found.expected.values())
    assert [value for value in (*secret, *anchors) if value.tobytes() in written] == []


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:lab-bench"])
def test_a_reproducer_holds_no_address(listen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DELEGATE_DEVICE", raising=False)
    server = serve(Buggy(lambda o, m: o.op == "ABS"), listen=listen)
    with server, Delegate(server.address) as npu:
        found = shrink(chain(2), npu)
    found.save(folder := tmp_path / "out")
    shared = b"".join(file.read_bytes() for file in folder.iterdir())
    shared += f"{found} {found.to_dict()}".encode()
    assert server.address.encode() not in shared
    test = runpy.run_path(folder / "test_reproducer.py")
    with pytest.raises(AssertionError, match="set DELEGATE_DEVICE"):
        test["test_the_device_computes_what_the_cpu_does"]()


@pytest.mark.slow
def test_a_reproducer_holds_no_path_and_replaces_an_earlier_one(profile, tmp_path, mocker):
    mocker.patch.object(Judge, "failure", return_value=Failure("its death"))
    with Delegate(profile()) as npu:
        found = shrink(chain(1), npu)
    for _ in range(2):
        found.save(tmp_path / "out")
    shared = (tmp_path / "out/test_reproducer.py").read_text() + f"{found} {found.to_dict()}"
    assert tmp_path.name not in shared
