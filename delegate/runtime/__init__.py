"""Runs an AcceleratorModel with NumPy: on the CPU path, and inside the simulated device."""

from delegate.runtime.program import Program
from delegate.runtime.single import evaluate

__all__ = ["Program", "evaluate"]
