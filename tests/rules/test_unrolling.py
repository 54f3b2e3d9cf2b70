"""Unrolled loops, still in float, beside ONNX Runtime and LiteRT."""

import os
import re
from collections import Counter
from functools import cache

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.formats import load_model
from delegate.planner.planning import Planning
from delegate.planner.writing.fittable import Fittable
from delegate.session.delegate import target_of
from tests.formats.test_onnx_recurrent import drawn
from tests.ops.cases import lstm, recurrent  # noqa: F401 (importing them registers their cases)
from tests.ops.draw import CASES, Draw
from tests.support import sequences
from tests.support.litert import LiteRt, assert_close
from tests.support.onnx_graphs import run_onnxruntime
from tests.support.onnx_layers import ints, pick

SEEDS = range(int(os.environ.get("DELEGATE_SEEDS", "2")))
FLOAT_LAYERS = [
    case
    for case in CASES
    if case.op.endswith(("LSTM", "RNN"))
    and (case.kind, case.hybrid) == ("float32", "auto")
    and case.build is not recurrent.long_enough_for_blocks
]


@cache
def target(name):
    return name and target_of(Delegate(SimulatedDevice(name)))


def prepared(model, device="ethos-u55"):
    return Fittable(Planning(load_model(model), target(device)))


def content_of(fittable):
    return b"".join(fittable.conversion.pieces(fittable.model(fittable.graph)))


def ops_of(fittable):
    return Counter(step.op.upper() for step in fittable.graph.steps)


def assert_unrolled(fittable, inputs, wanted):
    assert not [
        op for op in ops_of(fittable) if op.endswith(("WHILE", "LSTM", "RNN", "REVERSE_V2"))
    ]
    assert max(len(step.reads) for step in fittable.graph.steps) <= 10
    for got, other in zip(LiteRt(content_of(fittable)).run(inputs), wanted, strict=True):
        assert_close(got, other)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", sequences.GATES)
def test_any_onnx_layer(op, seed):
    rng = np.random.default_rng(seed)
    layer = drawn(rng, op)
    layer.named, layer.fed = {}, (0, *range(4, 7 if op == "LSTM" else 6))
    if seed % 2:
        frames, batch, _ = layer.inputs[0].shape
        layer.inputs[4] = pick(rng, None, np.int32(ints(rng, 0, frames, batch)))
        layer.attributes |= pick(rng, {}, {"clip": 0.6})
        layer.attributes |= {"input_forget": pick(rng, 0, 1)} if op == "LSTM" else {}
    assert_unrolled(prepared(layer.model()), layer.feeds, layer.expected())


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("case", FLOAT_LAYERS, ids=str)
def test_any_tflite_layer_keeps_its_state_between_runs(case, seed):
    draw = Draw(case.op, case.kind, np.random.default_rng(seed))
    outputs = case.build(draw)
    model = draw.builder.build(*outputs if isinstance(outputs, list) else [outputs])
    fittable = prepared(model)
    (note,) = fittable.notes
    if "is not unrolled" in note:
        assert re.search("it normalizes its gates|it has an auxiliary input|sign_bit", note)
        assert ops_of(fittable)[case.op] == 1
    else:
        assert "resource variables" in note
        assert case.op not in ops_of(fittable)
    source, file = LiteRt(model), LiteRt(content_of(fittable))
    for _ in range(3):
        for got, wanted in zip(file.run(draw.inputs), source.run(draw.inputs), strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("last", [True, False])
def test_stacked_layers_in_both_directions(batch, last):
    model = sequences.classifier("LSTM", 12, layers=2, ways=2, batch=batch, last=last)
    inputs = {"x": noise(batch, 12, sequences.DEPTH)}
    fittable = prepared(model)
    assert_unrolled(fittable, inputs, run_onnxruntime(model, inputs))
    # For the last frame's output, the top layer goes backward by only one step.
    assert ops_of(fittable)["LOGISTIC"] == (3 * 12 + 1 if last else 4 * 12)


def test_the_steps_share_one_matrix_and_name_their_node():
    fittable = prepared(sequences.classifier("LSTM", 40))
    layers = [step for step in fittable.graph.steps if step.op == "FULLY_CONNECTED"]
    assert sorted(Counter(step.reads[1].key for step in layers).values()) == [1, 1, 39]
    assert not {"PACK", "CONCATENATION", "GATHER"} & ops_of(fittable).keys()
    unnamed = [step.op for step in fittable.graph.steps if 1 not in step.origins]
    assert set(unnamed) <= {"TRANSPOSE", "RESHAPE", "FULLY_CONNECTED"}
    assert len(unnamed) <= 3
    assert len(fittable.graph.steps) <= 12 * 40 + 5


def test_a_scan():
    model, inputs = sequences.scan(13), {"x": noise(13, 1, sequences.DEPTH)}
    assert_unrolled(prepared(model), inputs, run_onnxruntime(model, inputs))


def test_a_counted_while_writes_its_list_once():
    model, inputs = sequences.keras_loop(13), [noise(13, 1, sequences.DEPTH)]
    fittable = prepared(model)
    assert_unrolled(fittable, inputs, LiteRt(model).run(inputs))
    assert ops_of(fittable)["CONCATENATION"] == 1


def test_a_sequence_that_is_too_long_stays_a_loop():
    fittable = prepared(sequences.classifier("LSTM", 1700, size=2))
    assert ops_of(fittable)["WHILE"] == 1
    assert "would pass the limit of 20,000 operations" in fittable.notes[0]


def test_a_loop_that_the_data_ends_stays():
    fittable = prepared(sequences.keras_loop(13, counted=False))
    assert ops_of(fittable)["WHILE"] == 1
    (note,) = fittable.notes
    assert "(WHILE) is not unrolled" in note
    assert "the data decides how often it runs" in note


@pytest.mark.parametrize("device", ["reference", "xnnpack"])
@pytest.mark.parametrize(
    "model",
    [sequences.classifier("GRU", 40), sequences.keras_loop(5), sequences.tflite_lstm(5)],
    ids=["GRU", "WHILE", "LSTM"],
)
def test_a_device_that_takes_floats_keeps_the_loop(device, model):
    fittable = prepared(model, device)
    assert {"WHILE", "UNIDIRECTIONAL_SEQUENCE_LSTM"} & ops_of(fittable).keys()
    assert content_of(fittable) == content_of(prepared(model, None))


def test_a_float_device_of_static_shapes_needs_only_a_growing_loop_unrolled():
    assert "WHILE" not in ops_of(prepared(sequences.classifier("RNN", 40), "gpu-fp16"))
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in ops_of(prepared(sequences.tflite_lstm(40), "gpu-fp16"))
