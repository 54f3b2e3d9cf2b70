"""The list of commands, by job. Data goes to stdout, messages to stderr."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from delegate import __version__

JOBS = {
    "Get a model onto a chip": {
        "fit": "model.onnx --device ethos-u55 --calibration photos/ -o int8.tflite",
        "compile": "int8.tflite --device ethos-u55 -o firmware/",
        "export": "model.onnx -o model.tflite",
        "run": "model.tflite --device ethos-u55 --input cat.jpg",
    },
    "Find out what went wrong": {
        "explain": "model.tflite --device ethos-u55 --html plan.html",
        "compare": "model.tflite --device nnapi-1.2 --input cat.jpg",
        "shrink": "model.tflite --device grpc://board:50051 -o reproducer",
    },
    "Measure, and keep it so": {
        "evaluate": "int8.tflite --device ethos-u55 --data test.npz",
        "estimate": "int8.tflite --device 'ethos-u*' --sram 512K --max-latency 20ms",
        "check": "int8.tflite --device ethos-u55 --expect plan.json",
    },
    "Work with devices": {
        "devices": "ethos-u85",
        "probe": "--device grpc://board:50051 -o chip.toml",
        "conform": "--device grpc://board:50051",
    },
}
"""Each command has an example here, and a function of its name in a module of its name."""
_EXAMPLES = {name: example for commands in JOBS.values() for name, example in commands.items()}


def build_app(wanted: str | None = None) -> typer.Typer:
    """With only that command, if it is one, since the others would be imported for nothing."""
    app = typer.Typer(
        cls=_ByJob,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=True,
        epilog="Exit status: 0 done, 1 a check or budget failed, 2 bad input, 3 device failure.",
    )
    app.callback()(_top)
    for name in [wanted] if wanted and wanted in _EXAMPLES else _EXAMPLES:
        app.command(epilog=f"\b\nExample:\n  delegate {name} {_EXAMPLES[name]}")(_function(name))
    return app


def _function(name: str) -> Any:
    return getattr(importlib.import_module(f"delegate.cli.{name}"), name)


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, commands in JOBS.items():
            with formatter.section(job):
                for name, example in commands.items():
                    purpose = (_function(name).__doc__ or "").partition(". ")[0]
                    formatter.write_dl([(f"{name:8}", purpose.removesuffix("."))])
                    formatter.write(f"{'':12}$ delegate {name} {example}\n")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"npu-delegate {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gets a model onto an NPU without the hardware, and explains where each node went and why."""
