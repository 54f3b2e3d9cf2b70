"""`delegate compile`: the folder that a board's firmware is built from."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from delegate.cli.flags import MODEL, AsJson, Flags, Inputs, Mean, ModelPath, Seed, Std, with_flags
from delegate.cli.printing import print_message, print_result
from delegate.cli.units import size_in_bytes
from delegate.errors import ConfigError
from delegate.text import printable


@with_flags(*MODEL, "device_name", "ca_file", "require_full")
def compile(
    flags: Flags,
    model: ModelPath,
    device: Annotated[
        str, Option(metavar="D", help="One with a compiler, such as ethos-u55 or hexagon-v75.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="What the files and C names start with.")
    ] = "net",
    inputs: Inputs = None,
    mean: Mean = None,
    std: Std = None,
    seed: Seed = 0,
    sram: Annotated[
        int | None,
        Option(parser=size_in_bytes, metavar="SIZE", help="A limit with the arena, such as 512K."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model into C sources for a board, or an ONNX file. The input is for a self-test."""
    from delegate.data.run_inputs import input_paths
    from delegate.firmware import building, manifest
    from delegate.firmware.folder import check_folder

    check_folder(output, [model, device, flags.ca_file, *input_paths(inputs)])
    loaded = flags.load(model)
    with flags.delegate(device) as npu:
        if npu is None:
            raise ConfigError(
                "the CPU has no compiler; for a plain core, use --device tflite-micro"
            )
        firmware = building.compile(
            loaded, npu, name=name, inputs=inputs or None, sram=sram, mean=mean, std=std, seed=seed
        )
    is_written = firmware.passed or not (output / manifest.FILE_NAME).exists()
    if is_written:
        firmware.save(output)
    print_result(firmware, as_json)
    if not is_written:
        print_message(
            f"Kept the earlier {printable(str(output))}, since this one is over its limit."
        )
    if not firmware.passed:
        raise typer.Exit(1)
