"""`delegate estimate`: what a run would cost one chip, or each of a family."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from delegate.cli.flags import AsJson, Flags, Html, ModelPath, check_distinct, with_flags
from delegate.cli.start import is_pattern
from delegate.cli.units import seconds, size_in_bytes
from delegate.errors import ConfigError
from delegate.files import PAGE, TRACE
from delegate.session.link import connect
from delegate.text import quoted


@with_flags
def estimate(
    flags: Flags,
    model: ModelPath,
    device: Annotated[
        list[str] | None,
        Option(metavar="D", help="As elsewhere, or a pattern such as 'ethos-u*'. Repeatable."),
    ] = None,
    sram: Annotated[
        int | None, Option(parser=size_in_bytes, metavar="SIZE", help="A limit, such as 512K.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="A limit, such as 20ms.")
    ] = None,
    as_json: AsJson = False,
    html: Html = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Save a timeline that Perfetto opens.")
    ] = None,
) -> None:
    """Estimate a run's time, SRAM and flash, and find the smallest chip that serves."""
    from delegate import reports
    from delegate.planner.planning import Planning
    from delegate.reports.estimating.estimation import estimate_planned
    from delegate.reports.source import load_uncompiled, target_of

    names = device or [flags.device]
    flags.check_output(TRACE, trace, model, *names)
    flags.check_output(PAGE, html, model, *names)
    check_distinct(html=html, trace=trace)
    shapes, loaded, found = flags.input_shapes(), load_uncompiled(model), []
    is_family = len(names) > 1 or any(map(is_pattern, names))
    if trace and is_family:
        raise ConfigError("--trace is for one device; give --device once, and no pattern")
    has_figures = False
    with ExitStack() as stack:
        for each in _expanded(flags, names, stack):
            with each.delegate() as npu:
                target = target_of(npu)
                has_figures |= bool(target and target.info.timing)
                planning = Planning(loaded, target, flags.signature, shapes)
                found.append(
                    estimate_planned(planning, target, planning.schedules(), sram, sweep=bool(html))
                )
    if (sram or max_latency) and not has_figures:
        raise ConfigError(f"the limits cannot be checked: {found[0].summary()}")
    choice = reports.Choice(tuple(found), max_latency)
    if trace and found[0].estimated_cycles is None:
        print("No trace is written, as there is no estimate.", file=sys.stderr)
    elif trace:
        found[0].write_trace(trace)
    if html:
        choice.write_html(html)
    result = choice if is_family else found[0]
    if as_json:
        print(json.dumps(result.to_dict() | {"passed": choice.passed}, indent=2))
    else:
        print(result, *[f"\n{choice}"] * (max_latency is not None and not is_family), sep="\n")
    raise typer.Exit(0 if choice.passed else 1)


def _expanded(flags: Flags, names: Sequence[str], stack: ExitStack) -> Iterator[Flags]:
    """One server of all the built-in devices answers for a pattern."""
    for name in names:
        if not is_pattern(name):
            yield replace(flags, device=name)
            continue
        server = connect(None, stack)
        matches = {d.name: d.timing for d in server.devices if fnmatchcase(d.name, name.lower())}
        if not matches:
            raise ConfigError(
                f"no built-in device matches {quoted(name)}; `delegate devices` lists them"
            )
        sizes = {own: timing.macs_per_cycle if timing else 0 for own, timing in matches.items()}
        for own in sorted(
            sizes, key=lambda own: (own.removesuffix(f"-{sizes[own]:g}"), sizes[own])
        ):
            if f"{own}-{sizes[own]:g}" not in sizes:  # ethos-u55 is ethos-u55-128
                yield replace(flags, device=server.address, device_name=own)
