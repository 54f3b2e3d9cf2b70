"""Which acceptances are promises: those after which `prepare` need not be tried to be believed.

A compiler can pass a query and then fail to prepare, whatever its driver says of the verdicts. Only
this project's own devices and wrappers call an acceptance `permanent` just when `prepare` follows
from it. Each wrapper, and the server, takes that mark off the acceptances of any other device.
"""

from collections.abc import Sequence
from dataclasses import replace

from delegate.device.protocol import Device, Verdict

_OWN_MODULES = ("accelerator_server.", "delegate.device.client.")


def keeps_promises(device: Device) -> bool:
    """A subclass, wrapper or mock may override either call, so each call's own module counts."""
    methods = (device.supported_operations, device.prepare)
    modules = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
    return all(module.startswith(_OWN_MODULES) for module in modules)


def without_promises(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [replace(each, permanent=False) if each.accepted else each for each in verdicts]


def passed_on(device: Device, verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
    """The device's verdicts, as a wrapper or a server gives them."""
    return verdicts if keeps_promises(device) else without_promises(verdicts)
