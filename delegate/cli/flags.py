"""The flags that choose a device and a model's entry point, shared by the commands."""

import copy
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from delegate.device.protocol import Preference, Priority
from delegate.errors import ConfigError, FallbackWarning, InputError
from delegate.files import OutputKind
from delegate.planner.options import OnError
from delegate.rules.lowerings.hybrid import Hybrid
from delegate.session.delegate import Delegate
from delegate.session.device_names import is_cpu
from delegate.session.loading import LoadedModel, load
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
    """Each field is a flag, and all but `signature` and `shape` are a Delegate's options."""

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
        OnError, Option(help="Whether a run finishes on the CPU after a device failure.")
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

    def load(self, model: str) -> LoadedModel:
        return load(model, signature=self.signature, input_shapes=self._input_shapes())

    def delegate(self, device: str | None = None) -> AbstractContextManager[Delegate | None]:
        """Opens that device, or else the one of `--device`. The CPU is None."""
        device = self.device if device is None else device
        self.check_device(device)
        if is_cpu(device):
            return nullcontext()
        return Delegate(device=device, **self.delegate_options())

    def check_device(self, device: str) -> None:
        if self.require_full and is_cpu(device):
            raise ConfigError("--require-full needs a device, and --device is cpu")

    def delegate_options(self) -> dict[str, Any]:
        others = ("device", "signature", "shape")
        options = {name: value for name, value in vars(self).items() if name not in others}
        return options | {"exclude": self._excluded()}

    def check_output(self, kind: OutputKind, path: Path | None, *inputs: object) -> None:
        """Refuses, before any long work, to write over an input. An input may be `NAME=FILE`."""
        if path is None:
            return
        protected = [*inputs, self.device, self.ca_file]
        for text in map(str, inputs):
            while "=" in text:  # both the name and the file may have one
                text = text.partition("=")[2]
                protected.append(text)
        kind.check(path, protected)

    def _excluded(self) -> list[str | int]:
        words = (word.strip() for entry in self.exclude or () for word in entry.split(","))
        return [int(word) if re.fullmatch(r"\d{1,18}", word) else word for word in words if word]

    def _input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for entry in self.shape or ():
            match = re.fullmatch(r"(?s)(.+)=(\d{1,18}([xX,]\d{1,18})*)?", entry)
            if not match:
                raise InputError(f"--shape {quoted(entry)}: expected NAME=2x32x32x3")
            shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2] or "")))
        return shapes


# The fields of Flags, in groups by what they act on.
MODEL = ("signature", "shape")
DEVICE = ("device", "device_name", "ca_file", "hybrid", "allow_fp16", "preference")
PARTITIONS = ("max_partitions", "min_partition_nodes", "require_full")
PLANNING = (*MODEL, *DEVICE, *PARTITIONS, "exclude")
EXECUTION = ("prepare_timeout", "execute_timeout", "priority")
SESSION = (*PLANNING, *EXECUTION, "run_timeout", "on_error", "cache_dir")

_Command = Callable[..., None]


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def with_flags(*shown: str) -> Callable[[_Command], _Command]:
    """Gives a command an option for each field of Flags, and passes them to it as `flags`.

    Its help lists only those in `shown`. It accepts the rest too, so that a script can give every
    command the same flags. A parameter of the command's own replaces the flag of that name.
    """

    def decorate(command: _Command) -> _Command:
        own = dict(inspect.signature(command).parameters)
        del own["flags"]
        shared = {
            name: parameter if name in shown else _hidden(parameter)
            for name, parameter in inspect.signature(Flags).parameters.items()
            if name not in own
        }

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            flags = Flags(**{name: arguments.pop(name) for name in shared})
            with warnings.catch_warnings(action="default", category=FallbackWarning):
                warnings.showwarning = _show_warning
                command(flags=flags, **arguments)

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (own | shared).values()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _hidden(parameter: inspect.Parameter) -> inspect.Parameter:
    value_type, option = get_args(parameter.annotation)
    option = copy.copy(option)
    option.hidden = True
    return parameter.replace(annotation=Annotated[value_type, option])


def check_distinct(**outputs: Path | None) -> None:
    """Refuses one file for two outputs. Each keyword is a flag's name."""
    seen: dict[Path, str] = {}
    for flag, path in outputs.items():
        if path and (first := seen.setdefault(path.resolve(), flag)) != flag:
            raise ConfigError(f"--{first} and --{flag} name the same file")
