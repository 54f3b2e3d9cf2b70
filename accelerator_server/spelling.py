"""Finds the names that a profile gives, and says what an unknown one may have meant."""

from collections.abc import Collection

from delegate.core.errors import ConfigError
from delegate.core.text import known_name, listed, printable, quoted, suggestion

_MOST_LISTED = 16
_MEANT = {
    "conv": "CONV_2D",
    "convtranspose": "TRANSPOSE_CONV",
    "deconv": "TRANSPOSE_CONV",
    "gemm": "FULLY_CONNECTED",
    "linear": "FULLY_CONNECTED",
    "matmul": "BATCH_MATMUL",
    "sigmoid": "LOGISTIC",
    "concat": "CONCATENATION",
    "reducemean": "MEAN",
    "reducesum": "SUM",
    "float": "float32",
    "macs": "macs_per_cycle",
    "sram": "max_working_bytes",
    "sram_bytes": "max_working_bytes",
}
"""Names from ONNX, NNEF and data sheets, whose nearest spelling here means something else."""


def spelled(where: str, noun: str, given: str, known: Collection[str]) -> str:
    """The name as we spell it. Names match in any letter case."""
    if (name := known_name(given, known)) is not None:
        return name
    meant = _MEANT.get(given.lower())
    advice = suggestion((meant and known_name(meant, known)) or given, known)
    if not advice and 0 < len(known) <= _MOST_LISTED:
        advice = f"; expected {listed(map(printable, known), 'or')}"
    raise ConfigError(f"{where}{where and ': '}unknown {noun} {quoted(given)}{advice}")
