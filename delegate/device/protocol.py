"""The Device protocol, and the values that cross it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np

from delegate.ir.model import AcceleratorModel
from delegate.ir.numerics import Rounding as Rounding
from delegate.ir.tensors import Array

Handle: TypeAlias = Any
"""Whatever a device uses to name a prepared model. The delegate only hands it back."""


Signedness = Literal["any", "signed", "unsigned"]
FileFormat = Literal["tflite", "onnx"]
FloatPrecision = Literal["float32", "float16"]
Preference = Literal["low_power", "fast_single_answer", "sustained_speed"]
Priority = Literal["low", "medium", "high"]
Scalar: TypeAlias = bool | int | float | str

UNKNOWN = "unknown"
"""`Reason.found` for a value that is not known until the model runs."""

LOWERINGS = [
    *("dequantize", "qd8", "decompose", "gelu", "legalize"),
    *("transposed_conv", "dilation", "strides", "resize", "average_pool", "mean_axes", "pad_value"),
    *("softmax", "lookup_table", "hard_swish", "pack", "unpack", "split_v"),
    *("squared_difference", "cos", "keep_dims", "requantize", "leaky_relu", "zero_bias"),
    *("clamp", "truth", "gather", "copies", "indices", "ranks", "signedness"),
]
"""What `DeviceInfo.lowerings` may list. Each can rewrite what those before it emit. An extension's
come after "decompose"."""
BAR = "no_"
"""A reason with a code such as "no_softmax" rules out that lowering of the refused operation."""
MISCOMPUTED = "miscomputed"
"""The code of a reason against an operator that a compiler takes, and is known to get wrong."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """What turns cycles into time, and what a partition costs beyond its operations."""

    clock_hz: float
    launch_cycles: float = 0
    transfer_cycles_per_byte: float = 0
    """For a partition's inputs and outputs."""
    macs_per_cycle: float = 0
    """Its size, by which chips are put in order."""
    basis: str = ""
    """What its costs follow, such as "the data sheet"."""
    stands_in_for: str = ""
    """A compiler, if the verdicts' costs only stand in for its own. They then meet no budget."""
    host: str = ""
    """The core that runs the other nodes. Without one, the next four are not used."""
    host_mac_cycles: float = 0
    """For a multiply-add of integers. All are in the device's cycles."""
    host_float_mac_cycles: float = 0
    host_element_cycles: float = 0
    """For each element that any other op visits."""
    crossing_cycles: float = 0
    """To hand a partition to the device and be woken again."""
    shares_sram: bool = False
    """Whether the host keeps its tensors in the device's SRAM too."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """An estimate for one run of an operation, at the planned shapes."""

    compute_cycles: float
    memory_cycles: float = 0
    macs: int = 0
    memory_bytes: int = 0
    """The bytes that it reads and writes."""
    sram_bytes: int = 0
    """All the SRAM that is in use while it runs, at these cycles."""
    min_sram_bytes: int = 0
    """The same, if the model were compiled to take the least."""
    flash_bytes: int = 0
    """Its constants as they are stored, but for those that an earlier operation has."""

    @property
    def cycles(self) -> float:
        return max(self.compute_cycles, self.memory_cycles)


@dataclass(frozen=True, kw_only=True)
class DeviceTolerance:
    """How far a healthy device's result for one operation may be from the simulator's."""

    steps: int = 0
    """For an 8-bit result."""
    wide_steps: int = 0
    """For a 16-bit result."""
    relative: float = 0
    """For a float result, as a share of its peak."""


@dataclass(frozen=True)
class DeviceInfo:
    """A device's name, and the traits that no verdict on a single operation can tell."""

    name: str
    _: KW_ONLY
    description: str = ""
    version: str = field(default="", compare=False)
    """The driver's. Cached answers are not used for another."""
    dynamic_shapes: bool = True
    """False if the device must be asked and prepared anew for each shape."""
    limits: tuple[str, ...] = ()
    """The device's limits in words, for people. The planner never reads them."""
    signedness: Signedness = "any"
    """What 8-bit tensors with one scale must be. The host converts at a partition's edge."""
    max_partitions: int | None = None
    prefix_only: bool = False
    """True if the first node that is refused, and all after it, stay off the device."""
    lowerings: tuple[str, ...] | None = None
    """The lowerings that the chip's own toolchain would apply. None allows all but those
    that must be named."""
    float_precision: FloatPrecision = "float32"
    rounding: Rounding = "reference"
    """How integer results are rescaled. "reference" is LiteRT's rule for each op."""
    timing: Timing | None = None
    """None if the device gives no estimates."""
    variable_dtypes: tuple[str, ...] = ()
    """The element types of the variables that the chip keeps. A plan shows their nodes on it."""
    tolerance: DeviceTolerance = DeviceTolerance()
    compiler: str = field(default="", compare=False)
    """The name and version of the toolchain behind its `compile`, if it has that method."""
    host_runtime: str = ""
    """What runs the nodes that it does not, if its `host_operations` answers for that."""
    signedness16: Signedness = "any"
    """As `signedness`, for 16-bit tensors."""
    file_format: FileFormat = "tflite"
    """That of the model files which its toolchain takes."""


@dataclass(frozen=True, kw_only=True)
class ReasonContext:
    """What the planner knows of a refusal, beyond what the device said."""

    message: str
    """The reason's message, before the planner added to it."""
    op: str = ""
    """The op that the device refused. It is empty if the reason is the planner's own."""
    types: tuple[str, ...] = ()
    """The types of that operation's inputs and outputs, leaving out constants."""
    lowering: tuple[str, ...] = ()
    """The lowerings that made the operation, if it is not the node's own."""
    as_integer_op: bool = False
    """Whether the node was offered fused with its DEQUANTIZE and QUANTIZE."""


@dataclass(frozen=True)
class Reason:
    """Why something is not on the device: a short stable `code`, and a `message` for people.

    The other fields are optional, and say the same as data. Reports group reasons and choose their
    advice by the code and these fields. They only show the message.
    """

    code: str
    message: str
    _: KW_ONLY
    quantity: str = ""
    """What was measured, such as "stride", "input type" or "weights constant"."""
    found: Scalar | None = None
    """Its value, or "unknown" if that is not known until the model runs."""
    allowed: Sequence[Scalar] = ()
    """The values that the device takes, if it takes only some."""
    minimum: int | float | None = None
    maximum: int | float | None = None
    multiple_of: int | float | None = None
    same_as: str = ""
    """The quantity that it must equal."""
    context: ReasonContext | None = field(default=None, compare=False, repr=False)
    """Set by the planner. A device leaves it out."""

    def __post_init__(self) -> None:
        for name in ("found", "minimum", "maximum", "multiple_of"):
            object.__setattr__(self, name, _python_value(getattr(self, name)))
        allowed = [self.allowed] if isinstance(self.allowed, str) else self.allowed
        object.__setattr__(self, "allowed", tuple(map(_python_value, allowed)))


def _python_value(value: Any) -> Any:
    """Drivers measure with NumPy, whose scalars JSON cannot hold."""
    return value.item() if isinstance(value, np.generic) else value


def is_bar(reason: Reason) -> bool:
    """Whether the reason rules out a lowering, and is not itself a refusal."""
    return reason.code.startswith(BAR) and reason.code.removeprefix(BAR) in LOWERINGS


@dataclass(frozen=True)
class Verdict:
    """A device's answer for one operation. It accepts the operation if it gives no reasons."""

    reasons: Sequence[Reason] = ()
    _: KW_ONLY
    cost: Cost | None = None
    permanent: bool = False
    """Whether a device with this info always answers so. Only then is a refusal cached."""
    costly: Sequence[Reason] = ()
    """Why an operation that it accepts runs badly in this form. The planner then prefers an exact
    lowering, if one is allowed and accepted, and `fit` writes that into the file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "reasons", tuple(self.reasons))
        object.__setattr__(self, "costly", tuple(self.costly))

    @property
    def accepted(self) -> bool:
        return not self.reasons


@dataclass(frozen=True)
class Execution:
    """The result of one run of a prepared model."""

    outputs: Sequence[Array]
    _: KW_ONLY
    captured: Mapping[int, Array] = field(default_factory=dict)
    """The operands that the caller asked to capture, by index, in their declared types."""
    memory_plans: int = 0
    """How many times the prepared model's working memory has been laid out so far."""
    seconds: float = 0
    """How long the device took. A server measures it for a device that does not."""


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """What a toolchain made of a whole model file."""

    verdicts: Sequence[Verdict]
    """One for each of the file's operators, graph by graph. One with reasons is left to the host.
    The costs add up to the toolchain's total. A toolchain without figures gives no costs, and 0
    for each memory."""
    content: bytes = field(default=b"", repr=False)
    """The toolchain's file. It may be empty if `figures_only` was set, or if a verdict has a
    reason with the code "miscomputed"."""
    file_bytes: int = 0
    """The size of that file."""
    sram_bytes: int = 0
    sram_is_cache: bool = False
    """Whether the tensors are elsewhere, so that less SRAM would only cost time."""
    flash_bytes: int = 0
    """The device's constants as they are stored, in whichever memory holds them."""
    constants_in_sram: bool = False
    """Whether that memory is the SRAM. They are then on top of `sram_bytes`."""
    dram_bytes: int = 0
    """All the DRAM in use, with any constants that are there."""
    arena_bytes: int = 0
    """All the arena that TFLite Micro needs for the file, or 0 if that is not known. It has the
    tensors and the runtime's own share, and is in the DRAM if `sram_is_cache`."""
    arguments: Sequence[str] = ()
    """The options with which the toolchain's own command gives the same. For an execution provider
    of ONNX Runtime, those that load the file, each as KEY=VALUE."""
    config: str = field(default="", repr=False)
    """The text of the config file that those name, unless it comes with the toolchain."""
    results: Sequence[Sequence[Array]] = field(default=(), repr=False, compare=False)
    """The file's outputs for each of the `samples`. There are none if it cannot run a file."""

    @property
    def working_bytes(self) -> int:
        """What its tensors take, in whichever memory holds them."""
        return max(self.dram_bytes - self.flash_bytes, 0) if self.sram_is_cache else self.sram_bytes


@runtime_checkable
class Device(Protocol):
    """An accelerator. Calls may come from several threads, and fail with DeviceError.

    Options are passed only where the user has set them: `allow_fp16`, `preference` and `priority`
    to `supported_operations` and `prepare`, and `sram_bytes`, the SRAM that costs are to assume, to
    the first. A server also passes `abandoned` to those and to `execute`: a callable that turns
    true when nobody waits for the answer any more, so that the device can give up. To `prepare` it
    passes `budget`, its limits on working memory, in the form that the executor takes. Later
    releases may pass more, so implementations take `**options`.
    """

    def info(self) -> DeviceInfo:
        """The device's name and traits."""

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        """One verdict per operation, in order. Raises OUT_OF_MEMORY if the model does not fit."""

    def prepare(self, model: AcceleratorModel, **options: Any) -> Handle:
        """Compiles a model whose operations were all accepted."""

    def execute(
        self,
        handle: Handle,
        inputs: Sequence[Array],
        *,
        capture: Sequence[int] = (),
        **options: Any,
    ) -> Execution:
        """Runs a prepared model, and also returns the operands listed in `capture`."""

    def release(self, handle: Handle) -> None:
        """Frees a prepared model."""


class CompilingDevice(Device, Protocol):
    """A device with both optional methods. `DeviceInfo` says which of them it has."""

    def compile(self, content: bytes, **options: Any) -> Compilation:
        """Compiles a whole file, in the device's `file_format`, with the chip's own toolchain.

        `sram_bytes` is the SRAM to aim for, `least_sram` aims for the least instead of for speed,
        and `figures_only` says that the caller does not need the compiled file. If the toolchain
        fails, the DeviceError's `operations` are the operators that it fails on.

        `samples` has the inputs of some runs. A device that can run the file as a user would load
        it gives their `results`, which show what a toolchain gets wrong between operations.

        An ONNX file holds all its data. Its operators are the main graph's nodes, in the file's
        order unless one comes before its inputs, and then those of each nested graph, depth first.
        """

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        """As `supported_operations`, but for the runtime that gets what the device leaves."""


class SerializingDevice(Device, Protocol):
    """A device that can save the work of a `prepare`, for a Delegate with a `cache_dir`."""

    def serialize(self, handle: Handle) -> bytes:
        """What an equal `prepare` then gets as the option `serialized`, on a device of equal info.

        It comes back from the client, so check it before you trust it with more than that client's
        own results. If `prepare` fails with it, it is called again without.
        """


def serialized(device: object, handle: Handle) -> bytes:
    """Empty if the device has nothing to keep. A mock has every method, and gives no bytes."""
    content = device.serialize(handle) if hasattr(device, "serialize") else b""
    return content if isinstance(content, bytes) else b""


def as_offered(info: DeviceInfo, device: object) -> DeviceInfo:
    """A wrapper of five methods may pass on the info of a device that has more."""
    return replace(
        info,
        compiler=info.compiler if hasattr(device, "compile") else "",
        host_runtime=info.host_runtime if hasattr(device, "host_operations") else "",
    )


def is_device(candidate: object) -> TypeGuard[Device]:
    """From Python 3.12, `isinstance` would turn down a plain Mock."""
    methods = ("info", "supported_operations", "prepare", "execute", "release")
    return all(hasattr(candidate, name) for name in methods)


def runs_many(device: object) -> bool:
    """Whether a device has the optional `execute_many`, which takes a handle, a list of runs'
    inputs and the options of `execute`, and gives an Execution for each run.

    A subclass, wrapper or mock may override `execute` alone. Calling the `execute_many` that it
    inherits would bypass the override, so that one does not count.
    """
    for owner in (device, *type(device).__mro__):
        defined = getattr(owner, "__dict__", {})
        if "execute_many" in defined:
            return True
        if "execute" in defined:
            return False
    return False
