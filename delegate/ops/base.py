"""What defines an op: its attributes, the types it takes, its shape rule and its kernel."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, dataclass_transform

import numpy as np

from delegate import extensions
from delegate.errors import ConfigError, OpError
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, Operand, TensorType, check_shape
from delegate.kernels import plain, through_float
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.pointwise import is_symmetric_int16
from delegate.ops.signatures import GROUPS, Signatures

OPS: dict[str, type[Op]] = {}
"""The vocabulary, by name."""

MOST_TRACED = 64
"""Integer tensors of at most this many elements are followed symbolically, as possible shapes."""

Inputs = Sequence[Operand | None]


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Op:
    """An op with its attributes. A subclass is a frozen dataclass, whose fields are the attributes.

    Giving the class a `name` enters it in the vocabulary. It writes `infer`, and either `compute`
    or, if it is tuned or needs its operands' quantization, `prepare`. Each of those takes one
    argument per input, with None for an omitted one.
    """

    _compared: ClassVar[Any] = operator.attrgetter("round_even")
    name: ClassVar[str]
    signatures: ClassVar[Signatures]
    even_signatures: ClassVar[Signatures] = Signatures()
    """The further types that it takes with `round_even`. LiteRT has no rule for them."""
    shape_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values decide the outputs' shapes."""
    parameters: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values `prepare` reads. If one varies, the op is prepared as it runs."""
    scale_inputs: ClassVar[tuple[int, ...]] = ()
    scale_outputs: ClassVar[tuple[int, ...]] = ()
    """Operands that hold another's scales and zero points, and so are never cut to float16."""
    weight_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that make the op *hybrid* if they are quantized while input 0 is float."""
    index_inputs: ClassVar[tuple[int, ...]] = ()
    index_outputs: ClassVar[tuple[int, ...]] = ()
    """Operands that hold positions along an axis, which int32 can always hold."""
    multiplies: ClassVar[bool] = False
    """Whether its `work` is multiply-adds, and not visits of elements."""
    traces: ClassVar[bool] = False
    """Whether `compute` also works on arrays of symbolic dims."""
    storage: ClassVar[Literal["own", "in_place", "view"]] = "own"
    """Where the output lies: in its "own" memory, "in_place" of an input of its type and shape, or
    as a "view" that is input 0 reshaped."""
    rounds_itself: ClassVar[bool] = False
    """Whether `prepare` honours `round_even`. If not, the op then runs in float and is rounded."""
    keeps_scale: ClassVar[bool] = False
    """Whether `prepare` needs its quantized operands to have one scale and zero point. Where they
    differ, the op runs in float and is rounded."""
    has_multiplier: ClassVar[bool] = False
    """Whether it rescales by a fixed-point multiplier. A device's own rounding of that, if it has
    one, then overrides `round_even`, except on 16 bits that are unsigned or have a zero point."""
    moves_data: ClassVar[bool] = False
    """Whether it only picks elements of input 0, or zeros. Such an op keeps the input's
    quantization, and gives the same before rounding as after."""
    reads_stored_values: ClassVar[bool] = False
    """Whether its result depends on a quantized input's stored integers, not on their meaning."""
    fuses_activation: ClassVar[bool] = False
    """Whether its attribute `activation` clamps its result."""
    axis_input: ClassVar[int | None] = None
    """The input that lists the axes that it works along."""
    per_axis_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that have an entry for each axis of input 0."""
    all_inputs_are_data: ClassVar[bool] = False
    """Whether all inputs take the layout that it works in, and not input 0 alone."""
    folds: ClassVar[bool] = True
    """Whether the builder computes it at once if its inputs are constants."""
    parts: ClassVar[tuple[str, ...]] = ()
    """The ops that it decomposes into on a device that lacks it."""

    round_even: bool = dataclasses.field(default=False, repr=False)
    """Whether a quantized result is the real one rounded once, with ties to even, as in ONNX."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        # Generating methods is most of the time that importing takes, so they are inherited if
        # they would be the same.
        if cls.__annotations__ or len(cls.__bases__) > 1 or "__post_init__" in vars(cls):
            dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        compared = (each.name for each in dataclasses.fields(cls) if each.compare)
        cls._compared = operator.attrgetter(*compared)
        if name in OPS:
            raise extensions.taken(f"the op {name}", cls, OPS[name])
        if name:
            if not re.fullmatch("[A-Z][A-Z0-9_]*", name):
                raise ConfigError(f"an op's name is like CONV_2D, in capitals, and not {name!r}")
            cls.name = name
            OPS[name] = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._compared(other) == self._compared(self)

    def __hash__(self) -> int:
        return hash(self._compared(self))

    def __repr__(self) -> str:
        names = (each.name for each in dataclasses.fields(self) if each.repr)
        listed = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({listed})"

    def infer(self, env: ShapeEnv, *inputs: Any, **named: Any) -> Shape | list[Shape]:
        """The shape rule: the output's shape, or a list of them. Bad operands raise OpError."""
        raise NotImplementedError

    def compute(self, *inputs: Any, **named: Any) -> Any:
        """The output, or a list of outputs, from arrays in their declared types."""
        raise NotImplementedError

    def prepare(self, prep: PrepareContext, *inputs: Any, **named: Any) -> Kernel:
        """Does all the work that depends on constants alone."""
        return plain.on_declared(prep, self.compute)

    def kernel_for(self, prep: PrepareContext) -> Kernel:
        """The kernel from `prepare`, wrapped to run in float if `round_even` or the scales ask."""
        rescales = self.keeps_scale and through_float.changes_scale(prep)
        if not rescales and (self.rounds_itself or not self.rounds_even(prep)):
            return self.prepare(prep, *prep.inputs)
        if self.is_proportional:
            prep = through_float.in_input_steps(prep)
        real = through_float.in_float(prep)
        return through_float.rounded(prep, self.prepare(real, *real.inputs))

    @property
    def is_proportional(self) -> bool:
        """Whether scaling input 0 scales the result alike, so it can be left in whole steps."""
        return False

    @property
    def packed_types(self) -> tuple[str, ...]:
        """The types that it unpacks from the bytes of an input."""
        return ()

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        """The op for data whose axes are in that order, if it commutes with a transpose.

        The caller rewrites `axis_input` and `per_axis_inputs`.
        """
        return self if self.axis_input is not None or self.per_axis_inputs else None

    def keeps_rows(self, *inputs: Any) -> bool:
        """Whether each row of the first axis is computed alone, so that samples can be stacked."""
        return False

    def rounds_even(self, prep: PrepareContext) -> bool:
        if not (self.round_even and prep.out.is_quantized):
            return False
        if not self.has_multiplier or prep.rounding == "reference":
            return True
        # The fixed-point rules for 16 bits have room only for values that are centred on 0.
        quantized = (x for x in (*prep.inputs, prep.out) if x and x.is_quantized)
        return not is_symmetric_int16(*(x for x in quantized if x.type.kind in GROUPS["q16"]))

    def limitation(self, prep: PrepareContext) -> str | None:
        """Why there is no kernel for operands that the signatures accept, if there is none."""
        return None

    def output_types(self, *inputs: Any, **named: Any) -> list[TensorType]:
        """The outputs' default element types and quantization. Their shapes are ignored."""
        return [inputs[0].type]

    def work(self, prep: PrepareContext) -> int:
        """Roughly how many multiply-adds or element visits a run takes, at the planned shapes."""
        return max(
            operand.expected_size for operand in (*prep.inputs[:1], *prep.outputs) if operand
        )

    def trace(self, *inputs: Operand | None) -> list[Array] | None:
        """The outputs' values, if they are small integer tensors that follow from what is known."""
        if not self.traces:
            return None
        values: list[Array | None] = []
        for operand in inputs:
            if operand and (operand.data is None or operand.data.size > MOST_TRACED):
                return None
            values.append(operand.value.astype(object) if operand else None)
        return plain.as_arrays(self.compute(*values))

    @property
    def op_name(self) -> str:
        return self.name

    def attributes(self) -> dict[str, Any]:
        """The attributes by name. `round_even` is left out unless it is set."""
        return {name: value for name, value in vars(self).items() if name != "round_even" or value}

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str | None:
        """Why there is no kernel for these operands, or None if there is one."""
        given = tuple(operand.type.kind if operand else None for operand in inputs)
        wanted = tuple(operand.type.kind for operand in outputs)
        if self.round_even and not self.rounds_itself:
            if self.storage == "view":
                return f"{self.name} computes nothing, so it has nothing to round"
            if len(outputs) != 1 or any("/channel" in str(kind) for kind in (*given, *wanted)):
                return "round_even needs one output, and one scale for each tensor"
            real = through_float.in_float(PrepareContext(inputs, outputs))
            unrounded = dataclasses.replace(self, round_even=False)
            if problem := unrounded.refusal(real.inputs, real.outputs):
                return problem
        is_even_form = self.round_even and self.even_signatures.accept(given, wanted)
        if is_even_form or self.signatures.accept(given, wanted):
            return self.limitation(PrepareContext(inputs, outputs))
        listed = ", ".join(kind or "none" for kind in given[:24])
        return f"there is no {self.name} from ({listed}) to ({', '.join(wanted[:24])})"

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        """The `declared` outputs, with the shapes and any values that follow from `inputs`."""
        inferred = self.infer(env, *inputs)
        shapes = inferred if isinstance(inferred, list) else [inferred]
        if len(shapes) != len(declared):
            raise OpError(f"it gives {len(shapes)} outputs, but {len(declared)} are declared")
        shapes = [_fitted(env, *pair) for pair in zip(declared, shapes, strict=True)]
        values = self.trace(*inputs) if all(map(_could_be_a_shape, declared, shapes)) else None
        return [
            Operand(
                operand.type.with_shape(shape),
                _settled(values[i], operand) if values else None,
                operand.name,
            )
            for i, (operand, shape) in enumerate(zip(declared, shapes, strict=True))
        ]


class OnAxis(Op):
    """An op that works along the one axis that its attribute names."""

    axis: int = -1

    def keeps_rows(self, *inputs: Any) -> bool:
        return bool(self.axis % inputs[0].rank) and all(x.data is None for x in inputs)

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        return dataclasses.replace(self, axis=order.index(self.axis % len(order)))


class Movement(Op):
    """An op whose `compute` only rearranges the elements of its inputs."""

    traces = keeps_scale = True

    def prepare(self, prep: PrepareContext, *inputs: Any, **named: Any) -> Kernel:
        return plain.on_working(prep, self.compute)


class UnknownOp(Op):
    """An op or an attribute that a peer knows and we do not. It is always refused."""

    unknown_name: str
    problem: str

    @property
    def op_name(self) -> str:
        return self.unknown_name

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str:
        return self.problem


def _fitted(env: ShapeEnv, declared: Operand, shape: Shape) -> Shape:
    """An output's shape, checked against the limits and against its number of scales."""
    check_shape(shape, declared.dtype)
    quantization = declared.type.quantization
    if quantization is None or (axis := quantization.axis) is None:
        return shape
    need = len(quantization.scales)
    env.same(shape[resolve_axis(axis, len(shape))], need, "the numbers of channels and scales")
    return (*shape[:axis], need, *shape[axis + 1 :])


def _could_be_a_shape(operand: Operand, shape: Shape) -> bool:
    size = dims.product(shape)
    is_index = operand.type.kind in ("int32", "int64") and operand.type.quantization is None
    return is_index and dims.is_static(shape) and isinstance(size, int) and size <= MOST_TRACED


def _settled(values: Array, operand: Operand) -> Array | None:
    """Traced values in the operand's own type, once none is symbolic. None if they overflow it."""
    flat = values.ravel().tolist()
    limits = np.iinfo(operand.dtype)
    if any(isinstance(value, int) and not limits.min <= value <= limits.max for value in flat):
        return None
    return values.astype(operand.dtype) if dims.is_static(flat) else values
