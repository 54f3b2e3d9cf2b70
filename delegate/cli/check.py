"""`delegate check`: whether a model's placement got worse, for continuous integration."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from delegate.cli.flags import PLANNING, AsJson, Flags, ModelPath, with_flags
from delegate.cli.printing import print_result
from delegate.cli.units import size_in_bytes


@with_flags(*PLANNING)
def check(
    flags: Flags,
    model: ModelPath,
    expect: Annotated[
        Path | None,
        typer.Option(metavar="PLAN.json", help="A plan file, or the output of explain --json."),
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Accept the changes, and write the plan file.")
    ] = False,
    max_cycles: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="A budget for a run's estimated cycles.")
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            parser=size_in_bytes, metavar="SIZE", help="A budget for a partition's working memory."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fail if the plan is worse than a committed one, or over a budget."""
    from delegate import reports

    loaded = flags.load(model)
    # Here require_full is one finding among others, so the delegate must not raise for it.
    with replace(flags, require_full=False).delegate() as npu:
        result = reports.check(
            loaded,
            npu,
            expect=expect,
            update=update,
            require_full=flags.require_full,
            max_cycles=max_cycles,
            max_memory=max_memory,
        )
    print_result(result, as_json)
    raise typer.Exit(0 if result.passed else 1)
