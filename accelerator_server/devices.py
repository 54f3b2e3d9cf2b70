"""Finds the device that a name or a path stands for."""

import os

from accelerator_server.backends.litert.worker import LiteRtSetup
from accelerator_server.simulator.device import SimulatedDevice
from delegate import extensions
from delegate.device.protocol import Device, is_device
from delegate.errors import ConfigError


def open_device(spec: str | os.PathLike[str], runtime: LiteRtSetup | None = None) -> Device:
    """A real runtime, an extension's device, or a simulated one for a profile.

    `runtime` sets up LiteRT.
    """
    extensions.load()
    if os.fspath(spec).lower() == "litert":
        from accelerator_server.backends.litert.device import LiteRtDevice

        return LiteRtDevice(runtime or LiteRtSetup())
    if os.fspath(spec).lower() == "tflite-micro":
        from accelerator_server.backends.tflite_micro.device import TfliteMicroDevice

        return TfliteMicroDevice()
    if (make := extensions.DEVICES.get(os.fspath(spec).lower())) is None:
        return SimulatedDevice(spec)
    if not is_device(device := make()):
        raise ConfigError(f"{extensions.owner(make)} gave a {type(device).__name__}, not a Device")
    return device
