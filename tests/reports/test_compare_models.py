"""`compare` on public models: it blames a planted error's node, and without one, none."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.reports import compare
from tests.reports.planted import Planted
from tests.support.data import model_file, random_inputs

pytestmark = pytest.mark.slow

QDQ = "onnx/derived_ultraface_slim_qdq_int8.onnx"
SITES = [
    *[("tflite/mlperf_kws_int8.tflite", "ethos-u55")] * 4,
    *[("tflite/mlperf_vww_float.tflite", "reference")] * 3,
    *[("tflite/mobilenet_v1_025_128_uint8.tflite", "ethos-u55")] * 2,
    *[("tflite/microwakeword_okay_nabu_int8.tflite", "reference")] * 2,
    *[("tflite/derived_resnet_int16x8.tflite", "reference")] * 2,
    *[("onnx/mnist_cntk.onnx", "reference")] * 4,
    (QDQ, "reference"),
    *[("nnef/converted_mnist_cntk", "reference")] * 2,
]


def largest_partition(path, profile):
    plan = Delegate(SimulatedDevice(profile)).plan(path)
    return plan, max((partition.operations for partition in plan.partitions), key=len)


def diverging(result):
    return [node.id for node in result.nodes if node.diverges]


@pytest.mark.parametrize("seed", range(len(SITES)))
def test_a_planted_error_is_blamed_on_its_node(seed):
    name, profile = SITES[seed]
    plan, operations = largest_partition(model_file(name), profile)
    # A nudge to an inner piece of a node can be lost in its later pieces, so last ones are drawn.
    last = {operation.nodes: i for i, operation in enumerate(operations) if not operation.inserted}
    position = np.random.default_rng(seed).choice(sorted(last.values()))
    result = compare(model_file(name), Delegate(Planted(profile, position, len(operations))))
    assert result.first_divergence in operations[position].nodes
    assert diverging(result) == [result.first_divergence]
    assert plan.nodes[result.first_divergence].placement == "device"


def test_a_piece_of_a_decomposed_softmax_is_blamed_if_it_changes_the_result():
    path = model_file("tflite/tflm_micro_speech_int8.tflite")
    plan, operations = largest_partition(path, "ethos-u55")
    (softmax,) = (node.id for node in plan.nodes if node.lowering == ("softmax",))
    with Session(path) as cpu:
        inputs = random_inputs(cpu, np.random.default_rng(0))
        (wanted,) = cpu.run(inputs).values()
    blamed = 0
    for position, operation in enumerate(operations):
        if operation.nodes == (softmax,) and position % 4 == 0:
            npu = Delegate(Planted("ethos-u55", position, len(operations), lambda x: x // 2))
            (got,) = Session(path, npu).run(inputs).values()
            is_wrong = not np.array_equal(got, wanted)
            assert diverging(compare(path, npu, inputs)) == [softmax] * is_wrong
            blamed += is_wrong
    assert blamed > 3


def test_a_fused_group_answers_by_its_convolution():
    plan, operations = largest_partition(model_file(QDQ), "reference")
    position = [i for i, operation in enumerate(operations) if operation.op == "CONV_2D"][3]
    members = operations[position].nodes
    assert {"DequantizeLinear", "Conv", "QuantizeLinear"} <= {plan.nodes[i].op for i in members}
    npu = Delegate(Planted("reference", position, len(operations)))
    result = compare(model_file(QDQ), npu, against="onnxruntime")
    (blamed,) = diverging(result)
    assert (blamed in members, plan.nodes[blamed].op) == (True, "Conv")
    assert result.nodes[max(members)].fused_into == blamed


@pytest.mark.parametrize(
    ("name", "profile", "against"),
    [
        ("tflite/mlperf_kws_int8.tflite", "ethos-u55", "litert"),
        ("tflite/mlperf_kws_dynamic_range.tflite", "reference", "litert"),
        ("tflite/mlperf_kws_dynamic_range.tflite", "xnnpack", "cpu"),
        ("tflite/mlperf_vww_float.tflite", "gpu-fp16", "litert"),
        ("tflite/tflm_person_detect_int8.tflite", "reference", "litert"),
        ("tflite/tflm_dtln_int8.tflite", "reference", "litert"),
        ("tflite/microwakeword_okay_nabu_int8.tflite", "ethos-u55", "litert"),
        ("tflite/while_multi_subgraph.tflite", "reference", "litert"),
        ("onnx/dtln_stage1.onnx", "reference", "onnxruntime"),
        ("onnx/silero_vad.onnx", "reference", "onnxruntime"),
        ("nnef/converted_mnist_cntk", "reference", "cpu"),
    ],
)
def test_a_sound_device_has_no_divergence(name, profile, against):
    rng = np.random.default_rng(1)
    inputs = None
    if name.startswith("tflite"):  # a second run, for those that have state
        with Session(model_file(name)) as cpu:
            inputs = [random_inputs(cpu, rng), random_inputs(cpu, rng)]
    result = compare(model_file(name), Delegate(SimulatedDevice(profile)), inputs, against=against)
    assert result.first_divergence is None
    assert any(node.placement == "device" and node.own_error for node in result.nodes)
    assert not any("could not be fed" in note for note in result.notes)
