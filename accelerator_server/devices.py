"""Finds the device that a name or a path stands for."""

import os

from accelerator_server.backends.litert.worker import LiteRtSetup
from accelerator_server.backends.onnxruntime.worker import ProviderSetup
from accelerator_server.simulator.device import SimulatedDevice
from delegate import extensions
from delegate.device.protocol import Device, is_device
from delegate.errors import ConfigError
from delegate.extras import HEXAGONS, needs_extra


def open_device(
    spec: str | os.PathLike[str],
    runtime: LiteRtSetup | None = None,
    provider: ProviderSetup | None = None,
) -> Device:
    """A real runtime, an extension's device, or a simulated one for a profile.

    `runtime` sets up LiteRT, and `provider` the `onnxruntime` device.
    """
    extensions.load()
    name = os.fspath(spec).lower()
    if name == "litert":
        from accelerator_server.backends.litert.device import LiteRtDevice

        return LiteRtDevice(runtime or LiteRtSetup())
    if name == "tflite-micro":
        from accelerator_server.backends.tflite_micro.device import TfliteMicroDevice

        return TfliteMicroDevice()
    if name == "onnxruntime":
        with needs_extra("onnxruntime", "the onnxruntime device"):
            from accelerator_server.backends.onnxruntime.device import OnnxRuntimeDevice

        return OnnxRuntimeDevice(provider or ProviderSetup())
    if name in HEXAGONS:
        with needs_extra("qnn", f"the {name} device"):
            from accelerator_server.backends.onnxruntime.hexagon import HexagonDevice

            return HexagonDevice(name)
    if (make := extensions.DEVICES.get(name)) is None:
        return SimulatedDevice(spec)
    if not is_device(device := make()):
        raise ConfigError(f"{extensions.owner(make)} gave a {type(device).__name__}, not a Device")
    return device
