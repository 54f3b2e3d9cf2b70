"""A string that stays out of pickles and reprs, such as a server's token."""

import io
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class Secret:
    """Pickling leaves the value behind, since a cluster's scheduler sees every task in clear."""

    def __init__(self, value: str | None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # An empty token means "send none", which is no secret. None means "read the variable".
        return Secret, ("" if self.value == "" else None,)


class WithSecrets(Generic[_Result]):
    """A function that takes its secrets along when it is pickled. Only for a private channel."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._function = function

    def __call__(self) -> _Result:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = io.BytesIO()
        _RevealingPickler(pickled).dump(self._function)
        return pickle.loads, (pickled.getvalue(),)  # noqa: S301 (our own bytes)


class _RevealingPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return (Secret, (value.value,)) if isinstance(value, Secret) else NotImplemented
