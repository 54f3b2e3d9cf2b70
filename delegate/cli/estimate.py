"""`delegate estimate`: what a run would cost one chip, or each of a family."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from delegate.cli.flags import PLANNING, AsJson, Flags, Html, ModelPath, check_distinct, with_flags
from delegate.cli.printing import print_json, print_message, print_result
from delegate.cli.units import seconds, size_in_bytes
from delegate.errors import ConfigError
from delegate.files import PAGE, TRACE
from delegate.session.device_names import is_pattern


@with_flags(*PLANNING)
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

    names = device or [flags.device]
    flags.check_output(TRACE, trace, model, *names)
    flags.check_output(PAGE, html, model, *names)
    check_distinct(html=html, trace=trace)
    for name in names:
        flags.check_device(name)
    is_family = len(names) > 1 or any(map(is_pattern, names))
    if trace and is_family:
        raise ConfigError("--trace is for one device; give --device once, and no pattern")
    choice = reports.choose_chip(
        flags.load(model),
        names,
        sram=sram,
        max_latency=max_latency,
        sram_curves=bool(html),
        progress=True,
        **flags.delegate_options(),
    )
    first = choice.estimates[0]
    if trace and first.estimated_cycles is None:
        print_message("No trace is written, as there is no estimate.")
    elif trace:
        first.write_trace(trace)
    if html:
        choice.write_html(html)
    if is_family:
        print_result(choice, as_json)
    elif as_json:
        print_json(first.to_dict() | {"passed": choice.passed})
    else:
        print(first if max_latency is None else f"{first}\n\n{choice}")
    if not choice.passed:
        raise typer.Exit(1)
