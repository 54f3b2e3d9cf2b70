"""The public TFLite models that run, and what each is compared with."""

from accelerator_server.profiles.profile import built_in_names
from tests.support.data import random_array, tflite_path
from tests.support.litert import REFERENCE, XNNPACK, LiteRt
from tests.support.rewrites import with_a_product_for_each_column

INTEGER = [
    *(f"mlperf_{task}_int8" for task in ("ad", "kws", "resnet", "streaming_wakeword", "vww")),
    *(f"tflm_{task}_int8" for task in ("dtln", "hello_world", "micro_speech", "mnist_lstm")),
    "derived_person_detect_int8_bias_axis_fixed",
    "derived_resnet_int16x8",
    "derived_vww_int16x8",
    "einsum_attention_int16x8",
    "microwakeword_okay_nabu_int8",
    "mobilenet_v1_025_128_uint8",
    "mobilenet_v2_224_int8",
    "ssd_mobilenet_v1_coco_uint8",
    "tflm_keyword_scrambled_svdf",
    "tflm_person_detect_int8",
    "tflm_seanet_conv_int16x8",
]
FLOAT = [
    *(f"mlperf_{task}_float" for task in ("ad", "resnet", "vww")),
    "basic_pitch_float",
    "conformer_float",
    "lyra_quantizer_multi_signature",
    "mediapipe_face_detection_full_range_sparse",
    "mediapipe_face_detection_short_range",
    "mediapipe_face_landmark",
    "mediapipe_hand_landmark_lite",
    "mediapipe_palm_detection_lite",
    "mediapipe_selfie_segmentation",
    "mnist_weight_only_int8",
    "mobilenet_v1_025_224_float",
    "tflm_hello_world_float",
    "tflm_mnist_lstm_float",
    "toy_transformer_kv_cache_multi_signature",
    "while_multi_subgraph",
]
FLOAT_THEN_INTEGER = ["yamnet_int8"]
DYNAMIC_RANGE = [
    "derived_conformer_dynamic_range",
    "dtln_stage2_dynamic_range",
    "mlperf_ad_dynamic_range",
    "mlperf_kws_dynamic_range",
]
RUNNABLE = INTEGER + FLOAT + FLOAT_THEN_INTEGER + DYNAMIC_RANGE
LARGEST = {
    *(name for name in FLOAT if name.startswith("mediapipe_")),
    "basic_pitch_float",
    "conformer_float",
    "derived_conformer_dynamic_range",
    "yamnet_int8",
}


def tolerance(name):
    return 2e-3 if name == "basic_pitch_float" else 2e-4


def oracle(name, rewrite=lambda model: model):
    """LiteRT's reference kernels, but for three files that those cannot run or get wrong."""
    if name == "tflm_person_detect_int8":
        name = "derived_person_detect_int8_bias_axis_fixed"
    if name == "einsum_attention_int16x8":
        return LiteRt(with_a_product_for_each_column(rewrite(tflite_path(name))))
    resolver = XNNPACK if name == "mediapipe_selfie_segmentation" else REFERENCE
    return LiteRt(rewrite(tflite_path(name)), resolver)


def sample_inputs(details, rng):
    """Random inputs at the stored shapes, for LiteRT's `get_input_details()`."""
    return [
        random_array(rng, d["shape"], d["dtype"])
        if d["dtype"]().itemsize <= 2 or d["dtype"]().dtype.kind == "f"
        else rng.integers(1, 4, d["shape"], d["dtype"])  # indices and counts
        for d in details
    ]


def distinct_devices():
    """The built-in ones, without a chip's other sizes, which differ only in their costs."""
    return [name for name in built_in_names() if name.count("-") < 2]
