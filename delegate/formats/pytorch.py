"""Takes a live PyTorch module through PyTorch's own ONNX exporter. No file is ever unpickled."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from delegate.errors import ConfigError, ModelError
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

    is_module = isinstance(model, torch.nn.Module)
    if is_module and example_inputs is None:
        raise ConfigError("a torch.nn.Module needs example_inputs")
    positional = example_inputs
    named: Mapping[str, Any] = {}
    if isinstance(example_inputs, Mapping) or example_inputs is None:
        positional, named = (), example_inputs or {}
    elif not isinstance(example_inputs, list | tuple):
        positional = (example_inputs,)

    def tensor(x: Any) -> Any:
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    training = [part for part in model.modules() if part.training] if is_module else []
    try:
        for part in training:
            part.training = False
        with warnings.catch_warnings(action="ignore"):
            arguments, keywords = (
                tuple(map(tensor, positional)),
                {k: tensor(v) for k, v in named.items()},
            )
            program = torch.onnx.export(
                model, arguments, kwargs=keywords, dynamo=True, verbose=False
            )
        return program.model_proto.SerializeToString()
    except Exception as error:
        raise ModelError(
            f"PyTorch cannot export {type(model).__name__}: {error.__cause__ or error}"
        ) from error
    finally:
        for part in training:
            part.training = True
