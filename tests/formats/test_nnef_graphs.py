"""NNEF graphs: fragments, unknown dims, state and graph.quant."""

import json

import numpy as np
import pytest

from delegate import Delegate, ModelError, Session, UnsupportedError
from delegate.testing import assert_delegated
from tests.support.khronos import Text, call, execute, on_grid
from tests.support.litert import assert_all_close

T = "tensor<scalar>"


def traced(plan):
    (partition,) = plan.to_dict()["partitions"]
    return [(operation["op"], *operation["nodes"]) for operation in partition["operations"]]


def test_a_call_of_a_fragment_is_one_node(npu, tmp_path):
    g = Text(
        fragments=f"""
        fragment twice(n: integer) -> (m: integer) {{ m = 2 * n; }}
        fragment gate(x: {T}, k: scalar = 2.0) -> (y: {T}) {{ y = x * sigmoid(x * k); }}
        fragment both(x: {T}) -> (a: {T}, b: {T}) {{ a = gate(x, k = 3.0); b = exp(a); }}
        """
    )
    a, b = g.output(call("both", g.input(2, 3)), 2, "()")
    last = g.output(f"tile(gate({a}), repeats = [twice(n = 1), 1])")
    with Session(g.save(tmp_path), npu) as session:
        wanted = execute(tmp_path, g.inputs.values(), ["twice", "gate", "both"])
        assert_all_close(session.run(g.inputs), wanted, 1e-6)
        nodes = [(node.op, node.name) for node in session.plan.nodes]
        assert (nodes[0], nodes[-1]) == (("both", a), ("tile", last))
        assert list(session.run(g.inputs)) == [a, b, last]
        assert [op for op, node in traced(session.plan) if node == 0] == [
            *("MUL", "LOGISTIC", "MUL", "EXP")
        ]


def test_a_sign_governs_only_its_operand(tmp_path):
    """Python is the oracle, as Khronos's parser gets these wrong."""
    g = Text()
    x = g.input(4)
    v = g.inputs[x]
    cases = {
        f"-{x} + 1.0": -v + 1,
        f"{x} * -2.0e-1 + 1.0": v * -0.2 + 1,
        f"-abs({x} - 1.0) ^ -2.0 - {x}": -(abs(v - 1) ** -2) - v,
        f"- -copy<scalar>(-{x} - 2.0) * 3.0 - 1.0": (-v - 2) * 3 - 1,
        f"{x} * (-[1.0, 2.0][1] if false else 5.0)": v * 5,
        f"-({x} + 1.0) < {x}": -(v + 1) < v,
    }
    for expression in cases:
        g.output(expression)
    assert_all_close(Session(g.save(tmp_path)).run(g.inputs), list(cases.values()), 1e-6)


def test_an_output_may_be_another_name_for_a_tensor(npu, tmp_path):
    """Python is the oracle, as Khronos's parser makes no tensor for these."""
    g = Text()
    x = g.input(4)
    y = g.output(g.let(x))
    g.output(f"[-{y}, # a = b;\n [{x}, add(x = {y}, y = {y})][1]]", 2)
    g.output(f"{y} if false else 2.0")
    v = g.inputs[x]
    with Session(g.save(tmp_path), npu) as session:
        found = session.run(g.inputs)
        assert list(found) == list(g.outputs)
        assert_all_close(found, [v, -v, v + v, np.array(2, np.float32)])
        first = session.plan.nodes[0]
        assert (first.op, first.name, first.placement) == ("copy", y, "device")


def test_another_name_for_a_tensor_has_its_own_entry(tmp_path):
    g = Text()
    x = g.input(values=np.float32([0.3, 1.8, 9]))
    y = g.let(x)
    g.output(f"{y} - {x}")
    unsigned = {"signed": False, "symmetric": False}
    quant = {y: ("min_max_linear_quantize", {"min": 0.0, "max": 3.0, "bits": 2, **unsigned})}
    found = Session(g.save(tmp_path, quant)).run(g.inputs)
    assert_all_close(found, [np.float32([0, 2, 3]) - g.inputs[x]], 1e-6)


def test_a_fragment_without_a_body_is_a_custom_op(tmp_path):
    g = Text(fragments=f"fragment shift(x: {T}, by: integer) -> (y: {T});")
    g.output(call("relu", g.let(call("shift", g.input(values=np.float32([1, -2, 3])), by=1))))
    with pytest.raises(UnsupportedError, match=r"\(shift\).*custom_ops"):
        Session(g.save(tmp_path))
    shift = {"shift": lambda x, options: np.roll(x, json.loads(options)["by"])}
    assert_all_close(Session(tmp_path, custom_ops=shift).run(g.inputs), [np.float32([3, 1, 0])])


def test_an_operation_that_we_lack_is_unsupported(tmp_path):
    g = Text()
    batch = g.variable(values=np.int32([0]), kind="integer")
    g.output(call("max_roi_pool", g.input(1, 1, 4, 4), g.input(1, 4), batch, output_size=[2, 2]))
    with pytest.raises(UnsupportedError, match="max_roi_pool is not supported"):
        Session(g.save(tmp_path))


def test_a_reshaped_operand_keeps_the_unknown_dim(npu, tmp_path):
    g = Text()
    x = g.input(8, 1, 16, 4)
    g.lines[0] = g.lines[0].replace("8, 1,", "8, -1,")
    g.output(call("matmul", x, call("unsqueeze", call("reshape", x, shape=[-1, 4, 128]), axes=[0])))
    with Session(g.save(tmp_path), npu) as session:
        unknown = session.inputs[0].shape[1]
        assert isinstance(unknown, str)
        assert session.outputs[0].shape == (8, unknown, 16, 128)
        for dim in (1, 3):
            values = g.rng.standard_normal((8, dim, 16, 4), np.float32)
            assert_all_close(session.run(values), [values @ values.reshape(-1, 4, 128)])


def test_auto_padding_follows_the_input(npu, tmp_path):
    def network(*sizes):
        g = Text()
        weights = g.variable(2, 2, 3, 3)
        window = {"size": [1, 1, 3, 2], "stride": [1, 1, 2, 1]}
        y = g.let(call("avg_pool", g.input(1, 2, *sizes), **window))
        y = g.let(call("conv", y, weights, stride=[2, 2]))
        y = g.let(call("max_pool", y, border="ignore", **window))
        g.output(call("deconv", y, weights, stride=[2, 3]))
        return g

    g = network(1, 1)
    g.lines[1] = g.lines[1].replace("1, 1]", "0, 0]")
    with Session(g.save(tmp_path / "any"), npu) as session:
        for sizes in ((7, 8), (10, 5)):
            fixed = network(*sizes)
            wanted = execute(fixed.save(tmp_path / "fixed"), fixed.inputs.values())
            assert_all_close(session.run(fixed.inputs), wanted)


def test_an_update_is_seen_by_the_next_run(npu, tmp_path):
    g = Text()
    total = g.variable(values=np.float32([10, 20]))
    g.let(call("update", total, g.let(call("add", total, g.input(2)))))
    g.output(call("neg", total))
    with Session(g.save(tmp_path), npu) as session:
        assert_delegated(session.plan, "add", "neg")
        for wanted in ([-10, -20], [-11, -22], [-12, -24]):
            assert_all_close(session.run(np.float32([1, 2])), [np.float32(wanted)])
        session.reset()
        assert_all_close(session.run(np.float32([1, 2])), [np.float32([-10, -20])])


def affine(scale, zero_point=0, bits=8, signed=True, symmetric=False):
    form = {"bits": bits, "signed": signed, "symmetric": symmetric}
    return "zero_point_linear_quantize", {"zero_point": zero_point, "scale": scale, **form}


def test_an_entry_rounds_its_tensor_as_the_operation_would(npu, tmp_path):
    entries = [
        *(affine(0.01, 3), affine(0.01, 100, signed=False), affine(0.01, symmetric=True)),
        *(affine(0.3, bits=4), affine(0.001, bits=16)),
        ("linear_quantize", {"min": -1.0, "max": 0.7, "bits": 5}),
        ("logarithmic_quantize", {"max": 2.0, "bits": 2}),
    ]
    g, oracle, quant = Text(), Text(), {}
    for entry in entries:
        x, y = g.input(40), g.output(call("sin", g.input(40)))
        g.output(f"{x} * 3.0")
        quant |= {x: entry, y: entry}
        x, y = oracle.input(40), call("sin", oracle.input(40))
        oracle.output(on_grid(entry, y))
        oracle.output(f"{on_grid(entry, x)} * 3.0")
    wanted = execute(oracle.save(tmp_path / "oracle"), oracle.inputs.values())
    with Session(g.save(tmp_path / "ours", quant), npu) as session:
        assert_all_close(session.run(g.inputs), wanted, 1e-6)


def test_stored_codes_stand_for_real_values(tmp_path):
    g = Text()
    one, codes = g.input(values=np.float32(1)), np.int8([[-127, 0], [127, 2]])
    form = {"bits": 8, "signed": True, "symmetric": True}
    entries, wanted = zip(
        (affine([0.5, 2.0], [1, 0]), [[-64, -0.5], [254, 4]]),
        (affine([[0.5, 2.0]]), [[-63.5, 0], [63.5, 4]]),
        (("min_max_linear_quantize", {"min": 0.0, "max": 508.0, **form}), [[0, 254], [508, 258]]),
        strict=True,
    )
    quant = {g.variable(values=codes): entry for entry in entries}
    for name in quant:
        g.output(f"{name} * {one}")
    got = Session(g.save(tmp_path, quant)).run(g.inputs)
    assert_all_close(got, list(map(np.float32, wanted)), 1e-6)
    for entry, message in ((affine([1.0] * 3), r"shape \[3\]"), (affine(0.0), "must be positive")):
        with pytest.raises(ModelError, match=rf"graph\.quant.*{message}"):
            Session(g.save(tmp_path, quant | {name: entry}))


@pytest.mark.slow
@pytest.mark.parametrize("signed", [True, False])
def test_integer_operations_are_within_a_step_of_the_real_ones(tmp_path, signed):
    """Each reads a tensor of its own, and the executor rounds its real result."""
    g, oracle, quant = Text(), Text(), {}
    grid, other = (
        affine(s, z + 128 * (not signed), signed=signed) for s, z in ((0.03, 5), (0.05, -9))
    )

    cases = [
        ("conv({x}, {w}, {b}, stride = [2, 1])", (4, 4, 3, 3), other),
        ("conv({x}, {w}, {b}, groups = 0)", (4, 1, 3, 3), other),
        ("linear({x}, {w}, {b})", (4, 4), other),
        *((f"{op}({{x}}, {{x}})", (4,), other) for op in ("add", "mul")),
        ("relu({x})", (4,), other),
        ("tanh({x})", (4,), affine(1 / 128, 128 * (not signed), signed=signed)),
        ("sigmoid({x})", (4,), affine(1 / 256, -128 * signed, signed=signed)),
        *((f"{op}({{x}}, size = [1, 1, 2, 2])", (4,), grid) for op in ("max_pool", "avg_pool")),
    ]
    listed = []
    for pattern, shape, entry in cases:
        x = g.rng.standard_normal((25, 4) if len(shape) == 2 else (1, 4, 5, 5), np.float32)
        codes = g.rng.integers(-127, 128, shape, np.int8)
        bias = g.rng.standard_normal((1, 4), np.float32)
        source, w = g.input(values=x), g.variable(values=codes)
        moved = g.let(call("copy", source))
        y = g.let(pattern.format(x=moved, w=w, b=g.variable(values=bias)))
        g.output(call("copy", y))
        scales = [0.002, 0.003, 0.004, 0.001]
        quant |= {moved: grid, w: affine(scales, symmetric=True), y: entry}
        listed.append(y)
        real = oracle.variable(values=np.float32(codes.T * scales).T.copy())
        x = oracle.let(on_grid(grid, oracle.input(values=x)))
        oracle.output(on_grid(entry, pattern.format(x=x, w=real, b=oracle.variable(values=bias))))
    wanted = execute(oracle.save(tmp_path / "oracle"), oracle.inputs.values())
    with Delegate("ethos-u55") as ethos, Session(g.save(tmp_path / "q", quant), ethos) as session:
        assert_delegated(session.plan, listed)
        for name, got, real in zip(listed, session.run(g.inputs).values(), wanted, strict=True):
            assert np.abs(got - real).max() < 1.001 * quant[name][1]["scale"]
