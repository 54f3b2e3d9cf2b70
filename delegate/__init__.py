"""Runs models on a simulated accelerator, and explains where each node went and why.

The public names are those in the `__all__` of this module, `delegate.reports`, `delegate.testing`,
`delegate.litert`, `delegate.extend` and `accelerator_server`. This module's are imported on first
use, so that the server and test plugins do not pay for the importers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from delegate.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from delegate.device.protocol import (
        Cost,
        Device,
        DeviceInfo,
        Execution,
        Handle,
        Reason,
        Timing,
        Verdict,
    )
    from delegate.errors import (
        ConfigError,
        DelegateError,
        DeviceError,
        FallbackWarning,
        InputError,
        ModelError,
        NoReproducerError,
        PlacementError,
        ResultCode,
        UnsupportedError,
    )
    from delegate.fitting.exporter import Exported, export
    from delegate.fitting.fit import fit
    from delegate.fitting.report import Fitted
    from delegate.ir.model import AcceleratorModel, Operation
    from delegate.ir.tensors import Operand, Quantization, TensorType
    from delegate.planner.interface import TensorInfo
    from delegate.planner.plan import Plan, PlannedNode, PlannedOperation, PlannedPartition
    from delegate.reports.evaluating.evaluation import evaluate
    from delegate.reports.evaluating.findings import Evaluation
    from delegate.reports.probing.probe import Probed, probe
    from delegate.reports.shrinking.reproducer import Reproducer
    from delegate.reports.shrinking.shrink import shrink
    from delegate.session.delegate import Delegate
    from delegate.session.fallbacks import Fallback
    from delegate.session.session import Session

__all__ = [
    "AcceleratorModel",
    "ConfigError",
    "Cost",
    "Delegate",
    "DelegateError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "Evaluation",
    "Execution",
    "Exported",
    "Fallback",
    "FallbackWarning",
    "Fitted",
    "Handle",
    "InputError",
    "ModelError",
    "NoReproducerError",
    "Operand",
    "Operation",
    "PlacementError",
    "Plan",
    "PlannedNode",
    "PlannedOperation",
    "PlannedPartition",
    "Probed",
    "Quantization",
    "Reason",
    "Reproducer",
    "ResultCode",
    "Session",
    "TensorInfo",
    "TensorType",
    "Timing",
    "UnsupportedError",
    "Verdict",
    "evaluate",
    "export",
    "fit",
    "probe",
    "shrink",
]

_HOMES = (
    "errors",
    "device.protocol",
    "ir.model",
    "ir.tensors",
    "planner.plan",
    "session.fallbacks",
    "planner.interface",
    "session.delegate",
    "session.session",
    "fitting.exporter",
    "reports.evaluating.findings",
    "reports.evaluating.evaluation",
    "fitting.report",
    "fitting.fit",
    "reports.probing.probe",
    "reports.shrinking.reproducer",
    "reports.shrinking.shrink",
)


def __getattr__(name: str) -> Any:
    if name in ("reports", "testing", "litert", "extend"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
