"""`choose_chip`: estimates one model on each of several devices."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from delegate.device.protocol import DeviceInfo
from delegate.errors import ConfigError
from delegate.planner.toolchain.compiling import CompilerFailedError
from delegate.progress import tracked
from delegate.reports.estimating.estimation import check_sram, estimate_parsed
from delegate.reports.estimating.family import Choice
from delegate.reports.estimating.figures import Estimate
from delegate.session.delegate import Delegate, target_of
from delegate.session.device_names import is_cpu, is_pattern
from delegate.session.link import connect
from delegate.session.loading import ModelLike, parse
from delegate.text import quoted

Chip = Delegate | str | os.PathLike[str]


def choose_chip(
    model: ModelLike,
    device: Chip | Sequence[Chip],
    *,
    sram: int | None = None,
    max_latency: float | None = None,
    sram_curves: bool = False,
    progress: bool = False,
    **options: Any,
) -> Choice:
    """Estimates a run on each device, and finds the smallest one that is within the limits.

    Args:
        model: What `load` takes or returns.
        device: One or several. Each is a `Delegate`, a name, path or address for one, or a pattern
            of built-in names such as "ethos-u*".
        sram: The most SRAM, in bytes.
        max_latency: The most seconds for a run.
        sram_curves: Also estimates each device with other sizes of SRAM, which the page plots.
        progress: Shows a progress bar on stderr, if there are several devices.
        **options: Those of `Delegate`, for each device that is not one already.
    """
    check_sram(sram)
    if max_latency is not None and not (isinstance(max_latency, int | float) and max_latency > 0):
        raise ConfigError(f"max_latency: expected seconds above 0, but got {quoted(max_latency)}")
    chips = device if isinstance(device, list | tuple) else [device]
    if not chips:
        raise ConfigError("choose_chip needs a device")
    parsed = parse(model)
    estimates = []
    has_figures = False
    with ExitStack() as stack:
        openers = [opener for chip in chips for opener in _openers(chip, options, stack)]
        is_family = len(openers) > 1
        for opener in tracked(openers, "Estimating", len(openers), progress and is_family):
            with opener() as npu:
                target = target_of(npu)
                has_figures |= bool(target and target.info.timing)
                try:
                    estimates.append(estimate_parsed(parsed, target, sram, sweep=sram_curves))
                except CompilerFailedError as error:
                    if not (is_family and target):
                        raise
                    notes = (error.message,)
                    estimates.append(Estimate(device=target.info.name, notes=notes))
    if (sram or max_latency) and not has_figures:
        raise ConfigError(f"the limits cannot be checked: {estimates[0].summary()}")
    return Choice(tuple(estimates), max_latency)


def _openers(
    chip: Any, options: dict[str, Any], stack: ExitStack
) -> Iterator[Callable[[], AbstractContextManager[Delegate | None]]]:
    """One for each device that `chip` stands for. One server answers for a whole pattern."""
    if isinstance(chip, Delegate):
        yield partial(nullcontext, chip)
    elif isinstance(chip, str) and is_cpu(chip):
        yield nullcontext
    elif isinstance(chip, str) and is_pattern(chip):
        server = connect(None, stack)
        for name in matching_names(chip, server.devices):
            chosen: dict[str, Any] = options | {"device_name": name}
            yield partial(Delegate, server.address, **chosen)
    else:
        yield partial(Delegate, chip, **options)


def matching_names(pattern: str, devices: Sequence[DeviceInfo]) -> list[str]:
    """By family, and then from small to large."""
    macs = {
        info.name: info.timing.macs_per_cycle if info.timing else 0
        for info in devices
        if fnmatchcase(info.name, pattern.lower())
    }
    if not macs:
        raise ConfigError(
            f"no built-in device matches {quoted(pattern)}; `delegate devices` lists them"
        )

    def family_and_size(name: str) -> tuple[str, float]:
        return name.removesuffix(f"-{macs[name]:g}"), macs[name]

    # A family's own name repeats one of its sizes: ethos-u55 is ethos-u55-128.
    distinct = [name for name in macs if f"{name}-{macs[name]:g}" not in macs]
    return sorted(distinct, key=family_and_size)
