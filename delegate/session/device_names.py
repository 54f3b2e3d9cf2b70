"""The words that stand for something other than one device."""

from delegate.device.wire.addresses import is_address


def is_cpu(device: str) -> bool:
    return device.lower() == "cpu"


def is_pattern(device: str) -> bool:
    """Whether it stands for all the built-in devices that it matches."""
    if device.lower().endswith(".toml") or is_address(device):
        return False
    return any(wildcard in device for wildcard in "*?[")
