"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from delegate.errors import UnsupportedError

_PACKAGES = {
    "onnx": ("onnx",),
    "nnef": ("nnef",),
    "litert": ("ai_edge_litert", "cffi"),
    "tflite-micro": ("tflite_micro",),
    "onnxruntime": ("onnxruntime",),
    "html": ("jinja2", "fast_sugiyama"),
    "dask": ("dask", "distributed"),
    "torch": ("torch", "onnxscript"),
    "metrics": ("prometheus_client",),
}


RUNTIMES = {
    "litert": "LiteRT itself, with XNNPACK, its reference kernels or a vendor's delegate",
    "tflite-micro": "TFLite Micro itself, as on a microcontroller with no NPU",
}
"""The devices that are real runtimes, and what each is. Each needs the extra of its name."""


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
