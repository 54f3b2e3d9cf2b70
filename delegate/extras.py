"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from delegate.errors import UnsupportedError

_PACKAGES = {
    "onnx": ("onnx",),
    "nnef": ("nnef",),
    "litert": ("ai_edge_litert", "cffi"),
    "tflite-micro": ("tflite_micro",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "qnn": ("onnxruntime_qnn", "onnxruntime", "onnx"),
    "html": ("jinja2", "fast_sugiyama"),
    "dask": ("dask", "distributed"),
    "torch": ("torch", "onnxscript"),
    "metrics": ("prometheus_client",),
}


class HexagonChip(NamedTuple):
    chip: str
    soc_model: int
    """QNN's number for it."""


HEXAGONS = {
    "hexagon-v73": HexagonChip("Snapdragon 8 Gen 2", 43),
    "hexagon-v75": HexagonChip("Snapdragon 8 Gen 3", 57),
    "hexagon-v79": HexagonChip("Snapdragon 8 Elite", 69),
    "hexagon-v81": HexagonChip("Snapdragon 8 Elite Gen 5", 87),
}
RUNTIMES = {
    "litert": "LiteRT itself, with XNNPACK, its reference kernels or a vendor's delegate",
    "tflite-micro": "TFLite Micro itself, as on a microcontroller with no NPU",
    "onnxruntime": "ONNX Runtime itself, with its CPU provider or a vendor's",
    **{name: f"The NPU of the {each.chip}, by Qualcomm's QNN" for name, each in HEXAGONS.items()},
}
"""The devices that are real runtimes, and what each is. Each needs an extra."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the import of what an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _PACKAGES[extra]:
            raise
        raise UnsupportedError(
            f"{purpose} needs the {package} package: pip install 'npu-delegate[{extra}]'"
        ) from None
