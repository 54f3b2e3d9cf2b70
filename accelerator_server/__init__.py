"""The accelerator service: simulated devices, and a gRPC server for any Device.

The names are imported on first use, so that loading the pytest plugin costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accelerator_server.rpc.server import Server, serve
    from accelerator_server.simulator.device import SimulatedDevice
    from accelerator_server.testing.fixture import Accelerator

__all__ = ["Accelerator", "Server", "SimulatedDevice", "serve"]

_MODULES = {
    "Accelerator": "testing.fixture",
    "Server": "rpc.server",
    "SimulatedDevice": "simulator.device",
    "serve": "rpc.server",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
