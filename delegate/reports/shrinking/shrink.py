"""`shrink`: from a model that fails on a device to the smallest one that fails alike."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from delegate.data.dataset import Scaling, image_reader
from delegate.data.run_inputs import inputs_for_run
from delegate.device.tolerance import allowed_error
from delegate.errors import ConfigError, DeviceError, InputError, ModelError, NoReproducerError
from delegate.graph.host.base import HostOp
from delegate.ir.tensors import Array
from delegate.planner.interface import ShapesByName, arrays_by_tensor
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion
from delegate.reports.shrinking.case import Case
from delegate.reports.shrinking.failures import WRONG, Failure, Judge
from delegate.reports.shrinking.reproducer import Reproducer
from delegate.reports.shrinking.scrubbing import scrubbed
from delegate.reports.shrinking.search import fewest_steps, smallest_shapes
from delegate.session.delegate import Delegate, link_of, recipe_of
from delegate.session.link import DeviceSpec
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.session.samples import random_array
from delegate.session.session import Session

_SEEDS = 6
_KEPT_OPTIONS = ("device_name", "hybrid", "allow_fp16", "preference")
"""Those that change what the device is given."""


def shrink(
    model: ModelLike,
    device: Delegate | None,
    inputs: Any = None,
    *,
    mean: Scaling = None,
    std: Scaling = None,
    seed: int = 0,
    keep_values: bool = False,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
) -> Reproducer:
    """The fewest nodes and smallest shapes on which the device gives a wrong value, an error or
    dies.

    Raises NoReproducerError if the model does not fail, or fails only with its own values.

    Args:
        model: What `load` takes or returns.
        inputs: What `Session.run` takes, or files as for `run`. By default, a random input.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        seed: For the random input.
        keep_values: Keeps the weights and inputs, where they are otherwise made up.
    """
    if not isinstance(device, Delegate):
        raise ConfigError("shrink needs a device, whose results it compares with the CPU path's")
    parsed = parse(model, signature=signature, input_shapes=input_shapes)
    planning = parsed.planning(None)
    whole = _whole(
        parsed, planning, inputs_for_run(planning, inputs, image_reader(mean, std), seed)
    )
    recipe = recipe_of(device)
    given = vars(recipe.options)
    options = {key: given[key] for key in _KEPT_OPTIONS if given[key] not in (None, False, "auto")}
    with recipe(
        on_error="raise",
        require_full=False,
        exclude=None,
        min_partition_nodes=1,
        max_partitions=None,
    ) as npu:
        judge = Judge(npu)
        failure = _failure_of(whole, judge, npu)
        case = _smallest(whole, failure, judge, keep_values)
        expected = Session(case.file).run(case.inputs)
        actual = None
        with suppress(DeviceError):
            actual = judge.outputs(case)
    margins = {
        name: max(
            _margin(y, actual[name] if actual else y, failure), allowed_error(judge.tolerance, y)
        )
        for name, y in expected.items()
    }
    return Reproducer(
        device=link_of(device).target.info.name,
        failure=str(failure),
        ops=tuple(step.op for step in case.steps),
        original_nodes=tuple(sorted({i for step in case.steps for i in step.origins})),
        keeps_values=keep_values,
        trials=judge.trials,
        content=case.file,
        inputs=case.inputs,
        expected=expected,
        actual=actual,
        _margins=margins,
        _built_in=_built_in_name(recipe.device),
        _options=options,
        _source=parsed.path,
    )


def _failure_of(whole: Case, judge: Judge, device: Delegate) -> Failure:
    """How the whole model fails. Raises NoReproducerError if it does not."""
    if failure := judge.failure(whole):
        return failure
    if not device.plan(whole.file).partitions:
        raise NoReproducerError("the device takes none of the model; `explain` says why")
    raise NoReproducerError(
        "the device computes this input as the CPU path does, with the model in TFLite's"
        " ops, so there is nothing to shrink"
    )


def _built_in_name(device: DeviceSpec) -> str | None:
    """The device's name if it is a built-in one. A path or an address must not be shared."""
    if isinstance(device, str) and re.fullmatch(r"[\w.-]+", device):
        return None if device.lower().endswith(".toml") else device
    return None


def _whole(parsed: ParsedModel, planning: Planning, inputs: Any) -> Case:
    """The model in TFLite's ops, at the shapes of its inputs. A clean-up could remove the fault."""
    loaded = parsed.model
    entry = planning.signature
    arrays = arrays_by_tensor(inputs, entry, planning.inferences[entry.graph].tensors)
    shapes = {name: arrays[index].shape for name, index in entry.inputs.items()}
    fixed = parsed.with_shapes(shapes).planning(None)
    conversion = ModelConversion(fixed)
    graph = loaded.graphs[entry.graph]
    (legal,) = conversion.legalized([conversion.flat_graph(graph)], folds=False)
    return Case(
        legal, {x.key: arrays[i] for x, i in zip(legal.input_values, graph.arguments, strict=False)}
    )


def _smallest(whole: Case, failure: Failure, judge: Judge, keep_values: bool) -> Case:
    def fails(case: Case) -> bool:
        try:
            return bool(case.graph.output_values) and judge.failure(case) == failure
        except (ModelError, InputError):  # a cut or a made-up value that is not valid
            return False

    case = fewest_steps(whole, failure.suspects, fails)
    while inner := next(filter(fails, _called(case)), None):
        case = fewest_steps(inner, (), fails)
    if any(isinstance(step.definition, HostOp) for step in case.steps):
        if keep_values:
            return case
        raise NoReproducerError(
            f"the device gives {failure} only with control flow or variables, whose weights and"
            " names cannot be replaced; --keep-values keeps them"
        )
    if not keep_values:
        made_up = next(filter(fails, (scrubbed(case, seed) for seed in range(_SEEDS))), None)
        if made_up is None:
            raise NoReproducerError(
                f"the device gives {failure} only with the real weights or inputs, so nothing is"
                " written; --keep-values puts those of the nodes that remain in the reproducer"
            )
        case = made_up
    return smallest_shapes(case, fails)


def _called(case: Case) -> Iterator[Case]:
    """Each loop body and branch by itself, on made-up inputs."""
    rng = np.random.default_rng(0)
    for graph in case.callees():
        yield Case(graph, {x.key: random_array(x.operand, rng) for x in graph.input_values})


def _margin(expected: Array, actual: Array, failure: Failure) -> float:
    """How far the test lets an output be off. Where a node diverges, `compare` is the judge."""
    if failure != Failure(WRONG):
        peak = float(np.abs(np.nan_to_num(expected.astype(complex))).max(initial=0))
        extra_steps = 2 if expected.dtype.kind in "iu" else 0
        return peak / 50 + extra_steps
    if actual.shape != expected.shape:
        return 0
    return float(np.abs(np.nan_to_num(actual.astype(complex) - expected)).max(initial=0)) / 2
