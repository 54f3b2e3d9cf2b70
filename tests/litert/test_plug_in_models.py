"""Public models give the same results in LiteRT with the plug-in as without."""

import numpy as np
import pytest

from delegate import Delegate
from delegate.litert import LiteRtDelegate
from tests.litert.interpreters import Plugged
from tests.support import models
from tests.support.data import tflite_path
from tests.support.litert import REFERENCE, XNNPACK, LiteRt, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:exclude. .* matches no node")

NOT_FOR_THE_REFERENCE_RESOLVER = {"tflm_person_detect_int8", "mediapipe_selfie_segmentation"}
NAMES = [name for name in models.RUNNABLE if name not in NOT_FOR_THE_REFERENCE_RESOLVER]


def error(got, wanted):
    """The largest of any output, as a share of its peak."""
    return max(
        abs(a.astype(complex) - b).max() / (abs(b.astype(complex)).max() or 1)
        for a, b in zip(got, wanted, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_whole_and_with_add_and_reshape_excluded(name, accelerator):
    path, rng = tflite_path(name), np.random.default_rng(0)
    plain = models.oracle(name)
    details = plain.interpreter.get_input_details()
    count = 3 if name in models.FLOAT_THEN_INTEGER else 2
    runs = [models.sample_inputs(details, rng) for _ in range(count)]
    wanted = [plain.run(inputs) for inputs in runs]
    for exclude in ([], ["ADD", "RESHAPE"]):
        with Delegate(accelerator.address, exclude=exclude, on_error="raise") as npu:
            plug_in, before = LiteRtDelegate(path, npu), len(accelerator.calls("execute"))
            plugged = Plugged(path, plug_in)
            got = [plugged.run(inputs) for inputs in runs]
            plan = plug_in.plan
        errors = sorted(map(error, got, wanted))
        if name in models.DYNAMIC_RANGE:
            assert errors[-1] <= 0.1
        elif name in models.FLOAT_THEN_INTEGER:
            assert errors[1] <= 2e-4
        else:
            for ours, theirs in zip(sum(got, []), sum(wanted, []), strict=True):  # noqa: RUF017
                assert_close(ours, theirs, models.tolerance(name))
        assert {node.op for node in plan.nodes if node.placement == "cpu"} <= set(exclude)
        assert not any(node.op in exclude for node in plan.nodes if node.placement == "device")
        main = [p for p in plan.partitions if plan.nodes[p.nodes[0]].subgraph == 0]
        assert plugged.delegate_nodes() >= len(main)
        ran = [call.ops for call in accelerator.calls("execute")[before:]]
        assert len(ran) >= max(count * len(main), not exclude)
        planned = {tuple(operation.op for operation in p.operations) for p in plan.partitions}
        assert set(map(tuple, ran)) <= planned


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in models.FLOAT if "multi_signature" in name])
def test_every_signature(name, accelerator):
    path, rng = tflite_path(name), np.random.default_rng(0)
    with Delegate(accelerator.address, on_error="raise") as npu:
        plain, plugged = LiteRt(path), Plugged(path, LiteRtDelegate(path, npu))
        for key in list(plain.interpreter.get_signature_list()) * 2:
            runner, before = (
                plain.interpreter.get_signature_runner(key),
                accelerator.calls("execute"),
            )
            details = runner.get_input_details()
            inputs = dict(zip(details, models.sample_inputs(details.values(), rng), strict=True))
            got = plugged.interpreter.get_signature_runner(key)(**inputs)
            for output, wanted in runner(**inputs).items():
                assert_close(got[output], wanted, what=f"{key}: {output}")
            assert len(accelerator.calls("execute")) > len(before)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        pytest.param("mediapipe_face_detection_short_range", REFERENCE, marks=pytest.mark.slow),
        pytest.param("mediapipe_selfie_segmentation", XNNPACK, marks=pytest.mark.slow),
        ("mlperf_resnet_float", REFERENCE),
        ("while_multi_subgraph", REFERENCE),
    ],
)
def test_the_default_resolver_runs_what_is_left(name, oracle, accelerator):
    path = tflite_path(name)
    plain = LiteRt(path, oracle)
    inputs = models.sample_inputs(plain.interpreter.get_input_details(), np.random.default_rng(0))
    with Delegate(accelerator.address, exclude=["ADD", "DEPTHWISE_CONV_2D"]) as npu:
        got = Plugged(path, LiteRtDelegate(path, npu), resolver=XNNPACK).run(inputs)
    assert error(got, plain.run(inputs)) <= 2e-4
    assert accelerator.calls("execute")


@pytest.mark.slow
def test_a_chip_with_limits_takes_part_of_a_model():
    path = tflite_path("ssd_mobilenet_v1_coco_uint8")
    with Delegate("ethos-u55", on_error="raise") as npu:
        plug_in = LiteRtDelegate(path, npu)
        plugged = Plugged(path, plug_in)
        plugged.run([np.zeros((1, 300, 300, 3), np.uint8)])
        assert {node.placement for node in plug_in.plan.nodes} >= {"device", "cpu"}
        assert plugged.delegate_nodes() == len(plug_in.plan.partitions)
