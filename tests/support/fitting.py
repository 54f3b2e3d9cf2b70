"""Public float models, seeded samples for them, and LiteRT as the judge of a fitted file."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

from delegate import Session
from tests.support.data import data_file, model_file
from tests.support.litert import LiteRt
from tests.support.onnx_models import runtime

MODELS = {
    "tflite/mlperf_resnet_float.tflite": (0, 1),
    "tflite/mlperf_vww_float.tflite": (0, 255),
    "tflite/mlperf_ad_float.tflite": None,
    "tflite/mobilenet_v1_025_224_float.tflite": (127.5, 127.5),
    "onnx/mnist_cntk.onnx": None,
    "onnx/squeezenet_fp16.onnx": (115, 58),
    "onnx/ultraface_slim_320_simplified.onnx": (127, 128),
    "nnef/converted_vww_float": (0, 255),
}
"""For each that takes photographs, the mean and the deviation of its pixels."""
PHOTOS = (
    "astronaut.jpg",
    "brick.jpg",
    "camera.jpg",
    "chelsea.jpg",
    "coffee.jpg",
    "grass.jpg",
    "hubble_deep_field.jpg",
    "rocket.jpg",
)


def samples_for(name, count, seed=0):
    """Crops of photographs, digits, or noise like a log spectrum. Other seeds give other
    samples."""
    rng = np.random.default_rng(seed)
    shape = [
        dim if isinstance(dim, int) else 1 for dim in Session(model_file(name)).inputs[0].shape
    ]
    if "mnist" in name:
        digits = np.load(data_file(f"data/digits_{'test' if seed else 'calibration'}.npz"))[
            "images"
        ]
        return rng.permutation(digits)[:count].reshape(count, *shape)
    if MODELS[name] is None:
        slope = np.tile(np.linspace(-10, -40, 128), 5)
        return (slope + rng.normal(0, 4, (count, 1, 1)) + rng.normal(0, 4, (count, *shape))).astype(
            "f"
        )
    is_first = shape[1] == 3
    size = (shape[3], shape[2]) if is_first else (shape[2], shape[1])
    photos, crops = [Image.open(data_file(f"data/photos/{p}")).convert("RGB") for p in PHOTOS], []
    for _ in range(count):
        photo = photos[rng.integers(len(photos))]
        width, height = (int(side * rng.uniform(0.3, 1)) for side in photo.size)
        left, top = rng.integers(photo.width - width + 1), rng.integers(photo.height - height + 1)
        pixels = np.asarray(
            photo.resize(size, box=(left, top, left + width, top + height)), np.float32
        )
        crops.append((pixels.transpose(2, 0, 1) if is_first else pixels)[np.newaxis])
    mean, std = MODELS[name]
    return (np.stack(crops) - np.float32(mean)) / np.float32(std)


def in_litert(content):
    """Runs a file of one input in the reference kernels, on real values."""
    litert = LiteRt(content)
    (given,) = litert.interpreter.get_input_details()
    results = litert.interpreter.get_output_details()

    def run(x):
        scale, zero_point = given["quantization"]
        if scale:
            limits = np.iinfo(given["dtype"])
            x = (np.rint(x / np.float32(scale)) + zero_point).clip(limits.min, limits.max)
        pairs = zip(litert.run([x.astype(given["dtype"])]), results, strict=True)
        return [
            (y.astype(float) - d["quantization"][1]) * (d["quantization"][0] or 1) for y, d in pairs
        ]

    return run


def decibels(got, wanted):
    wanted = np.asarray(wanted, float)
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(got - wanted).sum(), 1e-300))


class Scores:
    """A fitted file's first output in LiteRT, beside its ONNX model's in ONNX Runtime."""

    def __init__(self, model, content, samples):
        """`samples` has an array for each input, in the model's order and layout."""
        session = runtime(model)
        names = [each.name for each in session.get_inputs()]
        feeds = [dict(zip(names, own, strict=True)) for own in zip(*samples.values(), strict=True)]
        self.wanted = np.array([session.run(None, feed)[0] for feed in feeds])
        interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        run = interpreter.get_signature_runner()
        inputs, (result, *_) = run.get_input_details(), run.get_output_details().items()
        stored = [
            run(**{name: _stored(x, inputs[name]) for name, x in feed.items()})[result[0]]
            for feed in feeds
        ]
        scale, zero_point = result[1]["quantization"]
        self.got = (np.array(stored, float) - zero_point) * (scale or 1)
        if self.got.shape != self.wanted.shape:
            self.got = np.moveaxis(self.got, -1, 2)

    def agreement(self):
        return np.mean(self.got.argmax(-1) == self.wanted.argmax(-1))

    def sqnr(self, part=...):
        return decibels(self.got[part], self.wanted[part])

    def least_cosine(self):
        lengths = np.linalg.norm(self.got, axis=-1) * np.linalg.norm(self.wanted, axis=-1)
        return ((self.got * self.wanted).sum(-1) / lengths).min()


def _stored(x, details):
    if list(x.shape) != details["shape"].tolist():
        x = np.moveaxis(x, 1, -1)
    scale, zero_point = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        x = (np.rint(x.clip(-1e30, 1e30) / scale) + zero_point).clip(limits.min, limits.max)
    return np.ascontiguousarray(x, details["dtype"])
