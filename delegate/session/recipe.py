"""What it takes to make a Delegate again, here or on an executor's worker."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from delegate.device.client.credentials import RefusedError
from delegate.device.client.secret import Secret
from delegate.errors import DeviceError
from delegate.planner.options import Options
from delegate.session.link import DeviceSpec

_Delegate = TypeVar("_Delegate")


class DelegateRecipe(Generic[_Delegate]):
    """It can be pickled, which leaves the token behind."""

    def __init__(
        self,
        make: Callable[..., _Delegate],
        device: DeviceSpec,
        options: Options,
        token: str | None,
    ) -> None:
        self.device = device
        self.options = options
        self._make = make
        self._token = Secret(token)

    def __call__(self, **changes: Any) -> _Delegate:
        options = vars(self.options) | changes
        try:
            return self._make(self.device, token=self._token.value, **options)
        except RefusedError as error:
            if self._token.value is not None:
                raise
            advice = "No token is sent to a cluster: set DELEGATE_TOKEN on each of its workers"
            raise DeviceError(error.code, f"{error.message}. {advice}") from None
