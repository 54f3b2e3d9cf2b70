"""`delegate fit`: from a float model to a file that the device takes."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from delegate.cli.evaluate import Scored
from delegate.cli.export import ChannelsLast
from delegate.cli.flags import (
    DEVICE,
    MODEL,
    PARTITIONS,
    AsJson,
    Flags,
    Html,
    LabelsFile,
    Mean,
    ModelPath,
    Std,
    Truth,
    check_distinct,
    with_flags,
)
from delegate.cli.printing import print_message, print_result
from delegate.cli.units import seconds, size_in_bytes
from delegate.cli.workers import Jobs, Scheduler, workers
from delegate.errors import ConfigError
from delegate.files import PAGE
from delegate.text import printable


@with_flags(*MODEL, *DEVICE, *PARTITIONS)
def fit(
    flags: Flags,
    model: ModelPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="A .tflite or .onnx file.")
    ],
    device: Annotated[
        str, Option(metavar="D", help="A built-in device, a profile (.toml) or a server's address.")
    ],
    calibration: Annotated[
        str | None, Option(metavar="DATA", help="Typical inputs: a .npy, an .npz or a folder.")
    ] = None,
    precision: Annotated[
        str,
        Option(
            metavar="P",
            help="auto raises to 16 bits what needs it. Or int8, uint8, int16, uint16,"
            " dynamic-range, float16 or float32.",
        ),
    ] = "auto",
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="PATTERN=P",
            help="The precision of the nodes with that id, name, op or module. Repeatable.",
        ),
    ] = None,
    weights: Annotated[
        str, Option(metavar="W", help="auto, int8, uint8 or int4, where the device takes that.")
    ] = "auto",
    outputs: Annotated[
        list[str] | None,
        Option(metavar="TENSOR", help="Cut the model at this tensor or node. Repeatable."),
    ] = None,
    split_outputs: Annotated[
        bool, Option("--split-outputs", help="Make an output of each part of a concatenated one.")
    ] = False,
    io: Annotated[
        Literal["device", "float"] | None,
        Option(help="The inputs' and outputs' type. By default device, or for ONNX the source's."),
    ] = None,
    channels_last: ChannelsLast = False,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Labelled samples, for top-1.")
    ] = None,
    scored: Scored = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="The most top-1 to lose on --data.")
    ] = None,
    min_sqnr: Annotated[
        float | None, Option(metavar="DB", help="The least SQNR of any part of any output.")
    ] = None,
    flash: Annotated[
        int | None,
        Option(parser=size_in_bytes, metavar="SIZE", help="The most for the compiled file."),
    ] = None,
    sram: Annotated[
        int | None, Option(parser=size_in_bytes, metavar="SIZE", help="The most, such as 512K.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="The most, such as 20ms.")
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
    """Quantize and rewrite a model so that a device takes it whole."""
    from delegate.fitting import fit as fitting
    from delegate.planner.writing.file_formats import OUTPUT_KINDS, format_named_by
    from delegate.session.delegate import link_of

    if flags.exclude:
        raise ConfigError("a fitted file keeps no exclusions, so fit takes no --exclude")
    inputs = (model, calibration, data, labels, truth, device)
    flags.check_output(PAGE, html, *inputs)
    check_distinct(html=html, output=output)
    loaded = flags.load(model)
    with flags.delegate(device) as npu, workers(jobs, scheduler) as executor:
        if npu is None:
            raise ConfigError("fit needs a device, and --device is cpu")
        file_format = format_named_by(output) or link_of(npu).target.info.file_format
        flags.check_output(OUTPUT_KINDS[file_format], output, *inputs)
        fitted = fitting.fit(
            loaded,
            npu,
            calibration,
            file_format=file_format,
            precision=precision,
            weights=weights,
            set=settings or (),
            outputs=outputs or (),
            split_outputs=split_outputs,
            io=io,
            channels_last=channels_last,
            data=data,
            scored=scored,
            max_drop=max_drop,
            min_sqnr=min_sqnr,
            flash=flash,
            sram=sram,
            max_latency=max_latency,
            alternatives=html is not None,
            mean=mean,
            std=std,
            labels=labels,
            truth=truth,
            executor=executor,
            progress=True,
        )
    is_written = fitted.passed or not output.exists()
    if is_written:
        fitted.save(output)
    if html:
        fitted.write_html(html)
    print_result(fitted, as_json)
    outcome = "Wrote {}." if is_written else "Kept the earlier {}, since this fit failed."
    print_message(outcome.format(printable(str(output))))
    if not fitted.passed:
        raise typer.Exit(1)
