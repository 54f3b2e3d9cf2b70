"""The command `export`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from delegate.cli.flags import AsJson, Flags, ModelPath, with_flags
from delegate.errors import ConfigError

Output = Annotated[Path, Option("--output", "-o", metavar="OUT.tflite", help="The file to write.")]
ChannelsLast = Annotated[
    bool, Option("--channels-last", help="Move the channels of inputs and outputs to the end.")
]


@with_flags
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
    """Write a model as a standard TFLite file."""
    from delegate.fitting import exporter

    if flags.signature:
        raise ConfigError("export writes every signature, so it takes no --signature")
    with replace(flags, device=device).delegate() as npu:
        shapes = flags.input_shapes()
        result = exporter.export(
            model,
            output,
            npu,
            partition=partition,
            input_shapes=shapes,
            channels_last=channels_last,
        )
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
