"""The flags that choose a device and a model's entry point, shared by the commands."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from delegate.device.protocol import Preference, Priority
from delegate.errors import ConfigError, FallbackWarning, InputError
from delegate.files import OutputKind
from delegate.planner.options import OnError
from delegate.rules.lowerings import Hybrid
from delegate.session.delegate import Delegate
from delegate.text import quoted

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A TFLite, ONNX or NNEF model.")]
Mean = Annotated[
    str | None,
    Option(metavar="V[,V,V]", help="An image's pixels, 0 to 255, become (pixel - mean) / std."),
]
Std = Annotated[str | None, Option(metavar="V[,V,V]", help="One value, or one per channel.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="[NAME=]FILE",
        help="A .npy, .npz or image file. Repeatable. Default: random.",
    ),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="For the random input.")]
LabelsFile = Annotated[Path | None, Option(metavar="FILE", help="The name of each class.")]
Truth = Annotated[
    Path | None, Option(metavar="FILE", help="A table of each file of the folder and its class.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Save the report as a page.")]
DeviceName = Annotated[str | None, Option(metavar="NAME", help="Which of a server's devices.")]
CaFile = Annotated[
    str | None,
    Option(metavar="FILE", help="Certificates to trust. A token goes in DELEGATE_TOKEN."),
]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]


@dataclass(frozen=True)
class Flags:
    device: Annotated[
        str,
        Option(
            metavar="D", help="A built-in device, a profile (.toml), a server's address, or cpu."
        ),
    ] = "reference"
    signature: Annotated[str | None, Option(metavar="KEY", help="The entry point to use.")] = None
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=2x32x32x3", help="Fix or resize an input's shape. Repeatable."),
    ] = None
    device_name: DeviceName = None
    max_partitions: Annotated[
        int | None, Option(metavar="N", help="Keep those with the most work.")
    ] = None
    min_partition_nodes: Annotated[
        int, Option(metavar="N", help="Smaller partitions stay on the CPU.")
    ] = 1
    exclude: Annotated[
        list[str] | None,
        Option(metavar="OP|ID|MODULE,...", help="Keep these on the CPU. Repeatable."),
    ] = None
    require_full: Annotated[
        bool, Option("--require-full", help="Fail if any node would run on the CPU.")
    ] = False
    hybrid: Annotated[Hybrid, Option(help="How to run a float input with quantized weights.")] = (
        "auto"
    )
    on_error: Annotated[
        OnError, Option(help="Whether `run` finishes on the CPU after a device failure.")
    ] = "fallback"
    allow_fp16: Annotated[
        bool, Option("--allow-fp16", help="Let the device compute floats in half precision.")
    ] = False
    prepare_timeout: Annotated[
        float, Option(metavar="SECONDS", help="For each query and prepare.")
    ] = 300
    execute_timeout: Annotated[
        float, Option(metavar="SECONDS", help="For each partition's run.")
    ] = 60
    run_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For all the partitions of one run.")
    ] = None
    preference: Annotated[Preference | None, Option(help="What the device compiles for.")] = None
    priority: Annotated[Priority | None, Option(help="Among calls that wait for a server.")] = None
    cache_dir: Annotated[
        str | None, Option(metavar="DIR", help="Keep the device's answers to planning here.")
    ] = None
    ca_file: CaFile = None

    def delegate(self) -> AbstractContextManager[Delegate | None]:
        if self.device.lower() == "cpu":
            if self.require_full:
                raise ConfigError("--require-full needs a device, and --device is cpu")
            return nullcontext()
        options = {
            k: v for k, v in vars(self).items() if k not in ("signature", "shape", "exclude")
        }
        words = [
            word.strip()
            for entry in self.exclude or ()
            for word in entry.split(",")
            if word.strip()
        ]
        exclude = [int(word) if re.fullmatch(r"\d{1,18}", word) else word for word in words]
        return Delegate(**options, exclude=exclude)

    def check_output(self, kind: OutputKind, path: Path | None, *inputs: object) -> None:
        """Refuses, before any long work, to write over an input. An input may be `NAME=FILE`."""
        if path:
            named = (
                text[i + 1 :] for text in map(str, inputs) for i, c in enumerate(text) if c == "="
            )
            kind.check(path, [*inputs, *named, self.device, self.ca_file])

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for entry in self.shape or ():
            if not (match := re.fullmatch(r"(?s)(.+)=(\d{1,18}([xX,]\d{1,18})*)?", entry)):
                raise InputError(f"--shape {quoted(entry)}: expected NAME=2x32x32x3")
            shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2] or "")))
        return shapes


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field of Flags, and passes them to it as `flags`.

    A parameter of the command's own takes the place of the flag of that name.
    """
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    taken = {p.name for p in own}
    shared = [p for p in inspect.signature(Flags).parameters.values() if p.name not in taken]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = Flags(**{p.name: arguments.pop(p.name) for p in shared})
        with warnings.catch_warnings(action="default", category=FallbackWarning):
            warnings.showwarning = _show_warning
            command(flags=flags, **arguments)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def check_distinct(**outputs: Path | None) -> None:
    """Refuses one file for two outputs. Each keyword is a flag's name."""
    seen: dict[Path, str] = {}
    for flag, path in outputs.items():
        if path and (first := seen.setdefault(path.resolve(), flag)) != flag:
            raise ConfigError(f"--{first} and --{flag} name the same file")
