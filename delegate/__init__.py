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
        Compilation,
        Cost,
        Device,
        DeviceInfo,
        DeviceTolerance,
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
    from delegate.firmware.building import compile
    from delegate.firmware.result import Firmware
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
    from delegate.running import RunResult, run
    from delegate.session.delegate import Delegate
    from delegate.session.device_list import DeviceList, devices
    from delegate.session.fallbacks import Fallback
    from delegate.session.loading import LoadedModel, load
    from delegate.session.profiling import MeasuredStep, RunProfile
    from delegate.session.session import Session

__all__ = [
    "AcceleratorModel",
    "Compilation",
    "ConfigError",
    "Cost",
    "Delegate",
    "DelegateError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceList",
    "DeviceTolerance",
    "Evaluation",
    "Execution",
    "Exported",
    "Fallback",
    "FallbackWarning",
    "Firmware",
    "Fitted",
    "Handle",
    "InputError",
    "LoadedModel",
    "MeasuredStep",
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
    "RunProfile",
    "RunResult",
    "Session",
    "TensorInfo",
    "TensorType",
    "Timing",
    "UnsupportedError",
    "Verdict",
    "compile",
    "devices",
    "evaluate",
    "export",
    "fit",
    "load",
    "probe",
    "run",
    "shrink",
]

_MODULES = (
    "errors",
    "device.protocol",
    "ir.model",
    "ir.tensors",
    "planner.plan",
    "session.fallbacks",
    "planner.interface",
    "session.loading",
    "session.delegate",
    "session.session",
    "session.profiling",
    "session.device_list",
    "running",
    "fitting.exporter",
    "reports.evaluating.findings",
    "reports.evaluating.evaluation",
    "firmware.result",
    "firmware.building",
    "fitting.report",
    "fitting.fit",
    "reports.probing.probe",
    "reports.shrinking.reproducer",
    "reports.shrinking.shrink",
)
"""Those that define the public names, the quickest to import first."""


def __getattr__(name: str) -> Any:
    if name in ("reports", "testing", "litert", "extend"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{path}") for path in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
