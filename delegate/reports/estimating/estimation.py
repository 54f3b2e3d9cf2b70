"""`estimate`: what one run would cost a device, by its compiler where it has one."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.graph.host.custom import CustomOps
from delegate.planner.interface import ShapesByName
from delegate.planner.placement import Schedule, require_full
from delegate.planner.planning import Planning, require_kernels
from delegate.planner.target import Target
from delegate.planner.toolchain.compiling import CompiledModel, compiled_model
from delegate.planner.toolchain.files import FORMAT_NAMES
from delegate.reports.estimating.figures import Estimate
from delegate.reports.estimating.totals import Estimation
from delegate.reports.naming import source_name
from delegate.session.delegate import Delegate, link_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.text import quoted

_CURVE_POINTS = 6
_COMPILES_AT_ONCE = 2
_SMALLEST_CACHE = 1 / 16
"""Where any size serves, the curve starts at this share of the SRAM at which it is fastest."""


def estimate(
    model: ModelLike,
    device: Delegate,
    *,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
    sram: int | None = None,
) -> Estimate:
    """What one run of the model would cost the device, with at most `sram` bytes of SRAM.

    Nothing is prepared or run. If the device's compiler fails, the DeviceError names the node.
    """
    check_sram(sram)
    target = link_of(device).target
    parsed = parse(model, custom_ops=custom_ops, signature=signature, input_shapes=input_shapes)
    return estimate_parsed(parsed, target, sram)


def check_sram(sram: int | None) -> None:
    if sram is not None and not (type(sram) is int and 0 < sram < 2**48):
        raise ConfigError(f"sram: expected a number of bytes above 0, but got {quoted(sram)}")


def estimate_parsed(
    parsed: ParsedModel, target: Target | None, sram: int | None, *, sweep: bool = False
) -> Estimate:
    parsed.check_not_compiled()
    planning = parsed.planning(target)
    result = _estimate(planning, planning.schedules(), sram, sweep=sweep, finds_least_sram=True)
    return replace(result, model=source_name(parsed))


def estimate_cycles(planning: Planning, forecast: Mapping[int, Schedule]) -> Estimate:
    """An estimate that may lack the least SRAM, for which a compiler must run again."""
    return _estimate(planning, forecast, None, sweep=False, finds_least_sram=False)


def _estimate(
    planning: Planning,
    forecast: Mapping[int, Schedule],
    sram: int | None,
    *,
    sweep: bool,
    finds_least_sram: bool,
) -> Estimate:
    target = planning.target
    if target is None:
        return Estimate(device="cpu", notes=("only a device has cost figures",))
    compiled: CompiledModel | None = None
    why_not_compiled = ""
    if target.info.timing:
        try:
            compiled = compiled_model(planning, forecast)
        except (ModelError, UnsupportedError) as error:
            format_name = FORMAT_NAMES[target.info.file_format]
            why_not_compiled = f"no {format_name} file can be written for it: {error}"
    estimation = Estimation(
        planning, forecast, compiled, why_not_compiled, finds_least_sram=finds_least_sram
    )
    result = estimation.within(sram)
    if compiled and target.options.require_full:
        require_full(compiled.schedules.values() if compiled.file is planning else ())
    if target.info.timing and not any(schedule.partitions for schedule in forecast.values()):
        require_kernels(planning.model.name, planning.inferences.values())
    if sweep and result.sram_bytes:
        return replace(result, sram_curve=_sram_curve(estimation, result))
    return result


def _sram_curve(estimation: Estimation, result: Estimate) -> tuple[tuple[int, float], ...]:
    """From the least SRAM to that at which the model is fastest, and at the limit if it fits."""
    unlimited = estimation.within(None) if result.sram_limit else result
    fastest = unlimited.sram_bytes or 1
    least = min(unlimited.min_sram_bytes or fastest, fastest)
    if unlimited.sram_is_cache:
        least = math.ceil(fastest * _SMALLEST_CACHE)
    sizes = sorted({round(size) for size in np.geomspace(least, fastest, _CURVE_POINTS)})
    executor = ThreadPoolExecutor(_COMPILES_AT_ONCE, "delegate-compile")
    try:
        estimates = dict(zip(sizes, executor.map(estimation.within, sizes), strict=True))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    if result.sram_limit:
        estimates[result.sram_limit] = result
    return tuple(
        (size, each.total_seconds or 0)
        for size, each in sorted(estimates.items())
        if not each.unfit_nodes
    )
