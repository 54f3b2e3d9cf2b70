"""Takes a live PyTorch module through PyTorch's own ONNX exporter. No file is ever unpickled.

A module is first called six times, on inputs near the example, to find what `forward` changes:

- A buffer, parameter or tensor attribute, also in a list, tuple or dict: a variable. It starts at
  the tensor's present value, `Session.reset()` returns to that, and `export` and `fit` keep it.
- A cache that the first call fills, or a tensor that no result depends on: left out.
- A Python counter, a list or tensor that grows, state that starts as `None`, a global, or
  `tensor.data = ...`: an `UnsupportedError` that names it where it can.
- A tensor, in place through `.data`: a `ModelError`, since PyTorch cannot export that.
- Its only input, in place: the outputs are right, and your array is not changed.
- One of several inputs, in place: an `UnsupportedError`, unless the new value is also returned.

An `ExportedProgram` that has state takes only its example's shapes.
"""

import sys
import warnings
from typing import Any

from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.extras import needs_extra

SUFFIXES = (".pt", ".pth", ".pt2")
ADVICE = (
    "a PyTorch file is a pickle, which can run any code, so it is not opened here."
    ' Load it yourself, and then: torch.onnx.export(model, (example,), "model.onnx")'
)


def is_live(model: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram))


def as_file(model: Any, example_inputs: Any = None) -> Any:
    """The ONNX bytes of a module or an ExportedProgram. Any other model is returned as it is.

    The example is a tensor or an array, a tuple of them, or a mapping of keyword arguments.
    """
    if not is_live(model):
        if example_inputs is not None:
            raise ConfigError("example_inputs is for a torch.nn.Module")
        return model
    with needs_extra("torch", "taking a PyTorch module"):
        import onnxscript  # noqa: F401 (the exporter needs it)
        import torch

    from delegate.formats.pytorch.to_onnx import export_module, export_program

    is_module, name = isinstance(model, torch.nn.Module), type(model).__name__
    if is_module and example_inputs is None:
        raise ConfigError("a torch.nn.Module needs example_inputs")
    export = export_module if is_module else export_program
    try:
        with warnings.catch_warnings(action="ignore"):
            return export(model, example_inputs).SerializeToString()
    except ConfigError:
        raise
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None
    except Exception as error:
        raise ModelError(f"PyTorch cannot export {name}: {error.__cause__ or error}") from error
