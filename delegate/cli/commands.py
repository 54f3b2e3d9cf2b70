"""The list of commands, by job. Data goes to stdout, messages to stderr."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from delegate import __version__
from delegate.cli.check import check
from delegate.cli.compare import compare
from delegate.cli.compile import compile
from delegate.cli.conform import conform
from delegate.cli.devices import devices
from delegate.cli.estimate import estimate
from delegate.cli.evaluate import evaluate
from delegate.cli.explain import explain
from delegate.cli.export import export
from delegate.cli.fit import fit
from delegate.cli.probe import probe
from delegate.cli.run import run
from delegate.cli.shrink import shrink

JOBS: dict[str, list[tuple[Callable[..., None], str]]] = {
    "Get a model onto a chip": [
        (fit, "model.onnx --device ethos-u55 --calibration photos/ -o int8.tflite"),
        (compile, "int8.tflite --device ethos-u55 -o firmware/"),
        (export, "model.onnx -o model.tflite"),
        (run, "model.tflite --device ethos-u55 --input cat.jpg"),
    ],
    "Find out what went wrong": [
        (explain, "model.tflite --device ethos-u55 --html plan.html"),
        (compare, "model.tflite --device nnapi-1.2 --input cat.jpg"),
        (shrink, "model.tflite --device grpc://board:50051 -o reproducer"),
    ],
    "Measure, and keep it so": [
        (evaluate, "int8.tflite --device ethos-u55 --data test.npz"),
        (estimate, "int8.tflite --device 'ethos-u*' --sram 512K --max-latency 20ms"),
        (check, "int8.tflite --device ethos-u55 --expect plan.json"),
    ],
    "Work with devices": [
        (devices, "ethos-u85"),
        (probe, "--device grpc://board:50051 -o chip.toml"),
        (conform, "--device grpc://board:50051"),
    ],
}


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, commands in JOBS.items():
            with formatter.section(job):
                for command, example in commands:
                    name, purpose = command.__name__, (command.__doc__ or "").partition(". ")[0]
                    formatter.write_dl([(f"{name:8}", purpose.removesuffix("."))])
                    formatter.write(f"{'':12}$ delegate {name} {example}\n")


app = typer.Typer(
    cls=_ByJob,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    epilog="Exit status: 0 done, 1 a check or budget failed, 2 bad input, 3 device failure.",
)
for _command, _example in (entry for commands in JOBS.values() for entry in commands):
    app.command(epilog=f"\b\nExample:\n  delegate {_command.__name__} {_example}")(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"npu-delegate {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gets a model onto an NPU without the hardware, and explains where each node went and why."""
