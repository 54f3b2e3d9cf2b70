"""The command `export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from delegate.cli.flags import PLANNING, AsJson, Flags, ModelPath, with_flags
from delegate.cli.printing import print_result

Output = Annotated[Path, Option("--output", "-o", metavar="OUT", help="A .tflite or .onnx file.")]
ChannelsLast = Annotated[
    bool, Option("--channels-last", help="Move the channels of inputs and outputs to the end.")
]


@with_flags(*PLANNING)
def export(
    flags: Flags,
    model: ModelPath,
    output: Output,
    device: Annotated[
        str, Option(metavar="D", help="Apply the lowerings that this device needs.")
    ] = "cpu",
    partition: Annotated[
        int | None, Option(metavar="N", min=0, help="Write only this partition of the device's.")
    ] = None,
    channels_last: ChannelsLast = False,
    as_json: AsJson = False,
) -> None:
    """Write a model as a standard TFLite or ONNX file."""
    from delegate.fitting import exporter

    loaded = flags.load(model)
    with flags.delegate(device) as npu:
        result = exporter.export(
            loaded, output, npu, partition=partition, channels_last=channels_last
        )
    print_result(result, as_json)
