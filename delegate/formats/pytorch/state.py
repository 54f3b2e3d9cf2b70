"""Finds the state that a module keeps from one call to the next, by calling it.

PyTorch's exporter would freeze that state. Tensors of a fixed shape and type can be variables. Any
other state is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from delegate.errors import UnsupportedError
from delegate.formats.pytorch.attributes import (
    AttributePath,
    SavedAttributes,
    Snapshot,
    leaves,
    path_name,
    put,
    value_at,
)
from delegate.formats.pytorch.examples import ExampleArguments, tensors_in
from delegate.text import quoted

_CALLS = 3
_REMEDY = "keep state in tensors whose shape and type are set in __init__"


class WithExplicitState(torch.nn.Module):  # type: ignore[misc]
    """Takes the state after the module's arguments, and returns it after the module's result."""

    def __init__(self, module: torch.nn.Module, paths: Sequence[AttributePath]) -> None:
        super().__init__()
        self.wrapped, self._paths, self.training = module, paths, False

    def keywords(self, example: ExampleArguments, state: Sequence[torch.Tensor]) -> dict[str, Any]:
        """The arguments of a call. They go by keyword, so that the inputs keep their names."""
        bound = inspect.signature(self.wrapped.forward).bind(*example.positional, **example.named)
        return {**bound.arguments, "explicit_state": tuple(state)}

    def forward(self, **keywords: Any) -> tuple[Any, tuple[torch.Tensor, ...]]:
        state = keywords.pop("explicit_state")
        bound = inspect.BoundArguments(inspect.signature(self.wrapped.forward), keywords)
        attributes = SavedAttributes(self.wrapped)
        try:
            for path, tensor in zip(self._paths, state, strict=True):
                put(self.wrapped, path, tensor.clone())
            result = self.wrapped(*bound.args, **bound.kwargs)
            return result, tuple(value_at(self.wrapped, path) for path in self._paths)
        finally:
            attributes.restore()


class _ObservedCall(NamedTuple):
    results: list[torch.Tensor]
    tensors: dict[AttributePath, torch.Tensor]
    """The values, after the call, of the tensors that have changed so far."""
    outline: dict[AttributePath, Any]
    """What no variable can change: each tensor's shape and type, and every other value."""


def find_state(
    module: torch.nn.Module, example: ExampleArguments
) -> dict[AttributePath, torch.Tensor]:
    """The first value of each tensor that `forward` changes. Leaves the module as it was."""
    start, outline = Snapshot(module), _outline(module)
    trials = [example.varied(seed) for seed in range(_CALLS)]
    try:
        calls = [_observed_call(module, trial, start) for trial in trials]
    finally:
        start.restore()
    for later in calls[1:]:
        if changed := _differences(calls[0].outline, later.outline):
            raise _unfit_state(changed[0])

    reshaped = _differences(outline, calls[0].outline)
    state = {
        path: saved.values
        for path, saved in start.tensors.items()
        if path not in reshaped and any(path in call.tensors for call in calls)
    }
    # Values that only the first call sets up are allowed, if the results do not depend on them.
    if not _state_explains(calls, trials, WithExplicitState(module, list(state)), state, start):
        if reshaped:
            raise _unfit_state(reshaped[0])
        raise UnsupportedError(
            "its results change from call to call in a way that its own tensors do not explain,"
            f" as with a global or with tensors that share memory; {_REMEDY}"
        )
    return state


def _unfit_state(path: AttributePath) -> UnsupportedError:
    return UnsupportedError(
        f"forward changes {quoted(path_name(path))}, which cannot become a variable; {_REMEDY}"
    )


def _seeded(function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return function(*positional, **named)


def _observed_call(
    module: torch.nn.Module, trial: ExampleArguments, start: Snapshot
) -> _ObservedCall:
    given = trial.copied()
    results = tensors_in(_seeded(module, *given.positional, **given.named))
    _check_inputs(trial, given, results)
    now, changed = leaves(module), {}
    for path, saved in start.tensors.items():
        if saved.is_moved:
            raise UnsupportedError(
                f"forward resizes {quoted(path_name(path))} or assigns to its .data, which PyTorch"
                " cannot export; assign to the attribute itself, or use copy_()"
            )
        tensor = now.get(path)
        if isinstance(tensor, torch.Tensor) and (
            tensor is not saved.tensor or saved.is_overwritten
        ):
            changed[path] = tensor.clone()
    return _ObservedCall([x.clone() for x in results], changed, _outline(module))


def _check_inputs(
    before: ExampleArguments, after: ExampleArguments, results: Sequence[torch.Tensor]
) -> None:
    """Refuses a change to one of several inputs, which may be state that the caller relies on.

    A lone input may be overwritten, as by a ReLU in place.
    """
    olds, news = tensors_in(before), tensors_in(after)
    if len(olds) < 2:
        return
    for position, (old, new) in enumerate(zip(olds, news, strict=False)):
        if not _are_close([old], [new]) and not any(_are_close([new], [x]) for x in results):
            raise UnsupportedError(
                f"forward changes its input {position} in place, and a run changes no input;"
                " return the new value, or work on a clone()"
            )


def _outline(module: torch.nn.Module) -> dict[AttributePath, Any]:
    def outlined(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        if isinstance(value, np.ndarray):
            return value.shape, hash(value.tobytes())
        if isinstance(value, int | float | complex | str | bytes | np.generic):
            return repr(value)  # by which NaN equals itself
        return type(value)

    return {path: outlined(value) for path, value in leaves(module).items()}


def _differences(
    before: Mapping[AttributePath, Any], after: Mapping[AttributePath, Any]
) -> list[AttributePath]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def _state_explains(
    calls: Sequence[_ObservedCall],
    trials: Sequence[ExampleArguments],
    explicit: WithExplicitState,
    state: Mapping[AttributePath, torch.Tensor],
    start: Snapshot,
) -> bool:
    """Whether the calls give the same again when only `state` is carried between them."""
    carried = list(state.values())
    for call, trial in zip(calls, trials, strict=True):
        try:
            result, new_state = _seeded(explicit, **explicit.keywords(trial.copied(), carried))
            results, carried = ([x.clone() for x in tensors_in(y)] for y in (result, new_state))
        finally:
            start.restore()
        wanted_state = [call.tensors.get(path, first) for path, first in state.items()]
        if not _are_close([*results, *carried], [*call.results, *wanted_state]):
            return False
    return True


def _are_close(found: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(found, wanted, equal_nan=True)
    except AssertionError:
        return False
    return True
