"""`delegate evaluate`: does the model keep its accuracy on the chip?"""

from contextlib import ExitStack
from typing import Annotated

import typer
from typer import Option

from delegate.cli.flags import (
    SESSION,
    AsJson,
    Flags,
    Html,
    LabelsFile,
    Mean,
    ModelPath,
    Std,
    Truth,
    with_flags,
)
from delegate.cli.printing import print_result
from delegate.cli.workers import Jobs, Scheduler, workers
from delegate.files import PAGE

Scored = Annotated[
    str | None,
    Option(metavar="OUTPUT", help="The output with the class scores, if more than one could be."),
]


@with_flags(*SESSION)
def evaluate(
    flags: Flags,
    model: ModelPath,
    data: Annotated[str, Option("--data", metavar="DATA", help="A .npy, an .npz or a folder.")],
    device: Annotated[
        list[str] | None, Option(metavar="D", help="Scored beside the CPU path. Repeatable.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="The float original, to score too.")
    ] = None,
    scored: Scored = None,
    min_accuracy: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with 1 if top-1 is lower.")
    ] = None,
    mean: Mean = None,
    std: Std = None,
    labels: LabelsFile = None,
    truth: Truth = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Score a model on a data set, on the CPU path and on each device."""
    from delegate.reports.evaluating import evaluation

    flags.check_output(PAGE, html, model, data, against, labels, truth, *device or ())
    loaded = flags.load(model)
    with ExitStack() as stack:
        opened = [stack.enter_context(flags.delegate(name)) for name in device or ()]
        result = evaluation.evaluate(
            loaded,
            [npu for npu in opened if npu is not None],
            data,
            against=against,
            scored=scored,
            min_accuracy=min_accuracy,
            mean=mean,
            std=std,
            labels=labels,
            truth=truth,
            executor=stack.enter_context(workers(jobs, scheduler)),
            progress=True,
        )
    if html:
        result.write_html(html)
    print_result(result, as_json)
    if not result.passed:
        raise typer.Exit(1)
