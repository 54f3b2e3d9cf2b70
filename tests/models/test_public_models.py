"""Public models give LiteRT's results, on the CPU path and wholly on `reference` through gRPC."""

import numpy as np
import pytest

from delegate import Delegate, Session, UnsupportedError
from tests.support import models
from tests.support.data import manifest, tflite_path
from tests.support.litert import XNNPACK, LiteRt, assert_all_close, assert_close
from tests.support.rewrites import each_hybrid_node, with_float_weights, with_inner_outputs

# The file as it is reuses memory, which exposing its inner tensors prevents.
pytestmark = pytest.mark.slow
REWRITES = {"outputs": lambda model: model, "inner tensors": with_inner_outputs}
WRAPS = "tflm_keyword_scrambled_svdf"
"""Its weights are noise, so some sums overflow LiteRT's 32 bits."""


def both_ways(names):
    cases = [
        pytest.param(name, rewrite, id=f"{name}-{way}")
        for name in names
        for way, rewrite in REWRITES.items()
        if (name, way) != (WRAPS, "inner tensors")
    ]
    return pytest.mark.parametrize(("name", "rewrite"), cases)


def three_runs(litert):
    rng = np.random.default_rng(0)
    for _ in range(3):
        inputs = models.sample_inputs(litert.interpreter.get_input_details(), rng)
        yield inputs, litert.run(inputs)


def assert_wholly_delegated(session):
    """`require_full` has ruled out the CPU. This shows that it had something to rule on."""
    placements = {node.placement for node in session.plan.nodes}
    assert "device" in placements
    assert placements <= {"device", "host", "folded"}


def test_every_model_is_listed():
    assert set(manifest()) - set(models.RUNNABLE) == {"tflm_audio_preprocessor_int8"}


@both_ways(models.INTEGER + models.FLOAT)
def test_results_equal_litert(name, rewrite, npu):
    model = rewrite(tflite_path(name))
    with Session(model) as on_cpu, Session(model, npu) as on_device:
        assert_wholly_delegated(on_device)
        for inputs, wanted in three_runs(models.oracle(name, rewrite)):
            assert_all_close(on_cpu.run(inputs), wanted, models.tolerance(name))
            assert_all_close(on_device.run(inputs), wanted, models.tolerance(name))


def test_inner_tensors_equal_litert_until_its_sums_wrap(npu):
    with Session(with_inner_outputs(tflite_path(WRAPS)), npu) as session:
        inputs, wanted = next(three_runs(models.oracle(WRAPS, with_inner_outputs)))
        results = zip(session.plan.nodes, session.run(inputs).values(), wanted, strict=True)
        node, ours, theirs = next(row for row in results if (row[1] != row[2]).any())
    assert node.op == "SVDF"
    differ = ours != theirs
    assert {*zip(ours[differ], theirs[differ], strict=True)} <= {(-128, 127), (127, -128)}


def errors(session, litert):
    """For each of three runs, the largest error of any output as a share of its peak."""
    return sorted(
        max(
            abs(got.astype(complex) - other).max() / (abs(other.astype(complex)).max() or 1)
            for got, other in zip(session.run(inputs).values(), wanted, strict=True)
        )
        for inputs, wanted in three_runs(litert)
    )


@pytest.mark.parametrize(
    ("name", "on_device", "rewrite"),
    [
        pytest.param(name, on, rewrite, id=f"{name}-{on}-{way}")
        for name in models.FLOAT_THEN_INTEGER
        for on in (False, True)
        for way, rewrite in REWRITES.items()
    ],
)
def test_a_tie_after_float_ops_rarely_rounds_the_other_way(name, on_device, rewrite, npu):
    with Session(rewrite(tflite_path(name)), npu if on_device else None) as session:
        assert errors(session, models.oracle(name, rewrite))[1] <= 2e-4


@both_ways(models.DYNAMIC_RANGE)
def test_dequantized_weights_match_a_float_copy(name, rewrite, npu):
    model = rewrite(tflite_path(name))
    with Session(model, npu) as session:
        assert_wholly_delegated(session)
        assert errors(session, LiteRt(with_float_weights(model)))[2] <= 2e-4


@pytest.mark.parametrize("name", models.DYNAMIC_RANGE)
def test_each_hybrid_node_follows_its_oracles(name, address):
    """Each node gets LiteRT's own input, since one tie that rounds the other way moves the rest."""
    whole = LiteRt(with_inner_outputs(tflite_path(name)))
    inputs, results = next(three_runs(whole))
    details = whole.interpreter.get_input_details() + whole.interpreter.get_output_details()
    tensors = {d["name"]: x for d, x in zip(details, inputs + results, strict=True)}
    as_qd8 = 0
    with Delegate(address, hybrid="qd8") as npu:
        for model, source in each_hybrid_node(tflite_path(name)):
            x = [tensors[source]]
            assert_all_close(Session(model).run(x), LiteRt(model).run(x), 1e-5)
            with Session(model, npu) as session:
                if session.plan.partitions:
                    assert_all_close(session.run(x), LiteRt(model, XNNPACK).run(x), 1e-5)
                    as_qd8 += 1
    assert as_qd8 >= 3


@pytest.mark.parametrize("hybrid", [None, "dequantize", "qd8"])
@pytest.mark.parametrize("name", models.DYNAMIC_RANGE)
def test_whole_dynamic_range_models_stay_near_litert(name, hybrid, address):
    with Delegate(address, hybrid=hybrid or "auto") as npu:
        assert errors(Session(tflite_path(name), hybrid and npu), models.oracle(name))[2] <= 0.1


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", [name for name in models.FLOAT if "multi_signature" in name])
def test_every_signature(name, on_device, npu):
    interpreter, rng = models.oracle(name).interpreter, np.random.default_rng(0)
    assert len(interpreter.get_signature_list()) > 1
    with Session(tflite_path(name), npu if on_device else None) as session:
        for key in list(interpreter.get_signature_list()) * 3:
            runner = interpreter.get_signature_runner(key)
            details = runner.get_input_details()
            inputs = dict(zip(details, models.sample_inputs(details.values(), rng), strict=True))
            got, wanted = session.run(inputs, signature=key), runner(**inputs)
            assert got.keys() == wanted.keys()
            for output in wanted:
                assert_close(got[output], wanted[output], what=f"{key}: {output}")


def test_unknown_custom_ops_are_planned_and_named_in_one_error(address):
    path = tflite_path("tflm_audio_preprocessor_int8")
    with Delegate(address) as npu:
        nodes = npu.plan(path).nodes
        with pytest.raises(UnsupportedError, match="9 unsupported nodes") as raised:
            Session(path, npu)
    unsupported = {node.op for node in nodes if node.placement == "unsupported"}
    assert unsupported == {node.op for node in nodes if node.op.startswith("Signal")}
    assert len(unsupported) == 9
    assert all(f"({op})" in str(raised.value) for op in unsupported)
    assert "device" in {node.placement for node in nodes}
