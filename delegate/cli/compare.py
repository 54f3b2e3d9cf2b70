"""`delegate compare`: where did the numbers change?"""

from typing import Annotated, Literal

import typer
from typer import Option

from delegate.cli.flags import (
    EXECUTION,
    PLANNING,
    AsJson,
    Flags,
    Html,
    Mean,
    ModelPath,
    Seed,
    Std,
    with_flags,
)
from delegate.cli.printing import announce_random_input, print_result
from delegate.files import PAGE

Against = Literal["cpu", "litert", "onnxruntime"]  # importing the reports' would slow every command


@with_flags(*PLANNING, *EXECUTION)
def compare(
    flags: Flags,
    model: ModelPath,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]PATH",
            help="A .npy, .npz or image file, or a folder of them. Repeatable. Default: random.",
        ),
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="A data set, as for evaluate.")
    ] = None,
    sample: Annotated[
        list[int] | None, Option(metavar="N", min=0, help="Only this one of --data. Repeatable.")
    ] = None,
    mean: Mean = None,
    std: Std = None,
    seed: Seed = 0,
    against: Annotated[Against, typer.Option(help="The reference.")] = "cpu",
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="Every node's own error may be this share of the peak. For integers, 1 or more"
            " counts steps. Default: by the plan.",
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Repeat under each rounding rule, and in float16.")
    ] = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Find the first node whose numbers on the device differ from a reference's."""
    from delegate import reports

    flags.check_output(PAGE, html, model, data, *inputs or ())
    loaded = flags.load(model)
    with flags.delegate() as npu:
        result = reports.compare(
            loaded,
            npu,
            inputs or None,
            data=data,
            sample=sample or (),
            mean=mean,
            std=std,
            seed=seed,
            against=against,
            tolerance=tolerance,
            sweep=sweep,
            progress=True,
        )
        if html:
            result.write_html(html, estimate=reports.estimate(loaded, npu) if npu else None)
    if not inputs and not data:
        announce_random_input(seed)
    print_result(result, as_json)
    if not result.passed:
        raise typer.Exit(1)
