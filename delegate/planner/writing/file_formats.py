"""What differs between the formats that are written."""

from pathlib import Path

from delegate.device.protocol import FileFormat
from delegate.extras import needs_extra
from delegate.files import ONNX, TFLITE, OutputKind, PathName
from delegate.planner.writing.conversion import ModelConversion

OUTPUT_KINDS: dict[FileFormat, OutputKind] = {"tflite": TFLITE, "onnx": ONNX}


def format_named_by(path: PathName) -> FileFormat | None:
    suffix = Path(path).suffix.lower()
    return next((name for name, kind in OUTPUT_KINDS.items() if suffix in kind.suffixes), None)


def conversion_type(file_format: FileFormat) -> type[ModelConversion]:
    if file_format == "tflite":
        return ModelConversion
    with needs_extra("onnx", "writing ONNX"):
        from delegate.planner.writing.onnx_conversion import OnnxConversion
    return OnnxConversion
