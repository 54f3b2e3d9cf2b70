"""The hooks through which the test fixture reaches an application's Delegates."""

import weakref
from collections.abc import Callable
from typing import Any

from delegate.device.client.health import Health

Redirection = Callable[[Any, str | None], tuple[Any, str | None]]

redirections: list[Redirection] = []
"""The last one applies, on every thread, since an application may connect from any."""
_watchers: weakref.WeakKeyDictionary[Health, str] = weakref.WeakKeyDictionary()


def resolve(device: Any, device_name: str | None) -> tuple[Any, str | None]:
    """The `device` and `device_name` to use in place of those that the application gave."""
    for redirection in redirections[-1:]:
        return redirection(device, device_name)
    return device, device_name


def watch(address: str, health: Health) -> None:
    _watchers[health] = address


def announce_restart(address: str) -> None:
    """This process's Delegates for that server try it at their next call, whatever came before."""
    for reference in _watchers.keyrefs():  # a copy, since any thread may add one
        if (health := reference()) and _watchers[health] == address:
            health.expect()
