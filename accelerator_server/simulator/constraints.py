"""Holds operations and models to a profile's limits, and puts those limits in words."""

from collections.abc import Iterator, Sequence
from functools import partial

from accelerator_server.profiles.profile import Profile
from accelerator_server.profiles.quantities import Use
from delegate.device.protocol import Reason
from delegate.ir.dims import is_static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import DTYPES, Operand
from delegate.ops import OPS
from delegate.ops.elementwise import Elementwise
from delegate.runtime.storage import footprint
from delegate.text import quoted

_WRONG_SIGN: dict[str | None, str] = {"signed": "quint8", "unsigned": "qint8"}


def reasons_against(
    profile: Profile, model: AcceleratorModel, operation: Operation[int]
) -> Iterator[Reason]:
    """Every limit that the operation breaks."""
    name, op = profile.name, operation.definition
    inputs, outputs = operation.operands(model.operands)
    if refusal := op.refusal(inputs, outputs):
        yield Reason("no_kernel", refusal)
        return
    use = Use(op, inputs, outputs, partial(_dequantized_from, model, operation))
    has_op = operation.op in profile.only
    reasons = [] if has_op else [Reason("op", f"{name} has no {operation.op}")]
    reasons += _general_limits(profile, use)
    rules = profile.rules.values()
    if has_op:
        reasons += (r for rule in rules if not rule.lowering for r in rule.reasons(use, name))
    if reasons:
        reasons += (r for rule in rules if rule.lowering for r in rule.reasons(use, name))
    yield from dict.fromkeys(reasons)  # a general rule may overlap one for a single op


def _dequantized_from(
    model: AcceleratorModel, operation: Operation[int], position: int
) -> Operand | None:
    index = operation.inputs[position]
    writers = (o for o in model.operations if o.op == "DEQUANTIZE" and index in o.outputs)
    return next((model.operands[writer.reads[0]] for writer in writers), None)


def _general_limits(profile: Profile, use: Use) -> Iterator[Reason]:
    name, data = profile.name, use.tensors
    if len(profile.dtypes) < len(DTYPES):
        for dtype in dict.fromkeys(
            [*(operand.dtype.name for operand in data), *use.op.packed_types]
        ):
            if dtype not in profile.dtypes:
                yield Reason("dtype", f"{name} has no {dtype} tensors, only {_types(profile)}")
    if (kind := _WRONG_SIGN.get(profile.signedness)) and any(o.type.kind == kind for o in data):
        yield Reason(
            "dtype", f"{name} takes {profile.signedness} 8-bit tensors only, not {kind[1:]}"
        )
    if profile.min_rank and (rank := min(o.rank for o in data)) < profile.min_rank:
        yield Reason("rank", f"rank {rank} is below {name}'s limit of {profile.min_rank}")
    if profile.max_rank is not None and (rank := max(o.rank for o in data)) > profile.max_rank:
        yield Reason("rank", f"rank {rank} is above {name}'s limit of {profile.max_rank}")
    if not profile.dynamic_shapes and (dynamic := [o for o in data if not is_static(o.shape)]):
        yield Reason("dynamic_shape", f"{name} takes static shapes only, not {_named(dynamic[0])}")
    if not isinstance(use.op, Elementwise):
        return
    inputs = use.data_inputs
    if not profile.broadcast:
        yield from _broadcasts(name, inputs)
    elif profile.equal_ranks and (odd := [o for o in inputs if o.rank != inputs[0].rank]):
        yield Reason(
            "rank",
            f"{name} needs equal ranks, and {_named(inputs[0])} has {inputs[0].rank}"
            f" where {_named(odd[0])} has {odd[0].rank}",
        )


def memory_excess(profile: Profile, model: AcceleratorModel) -> str | None:
    """The figures, if the model does not fit at its planned shapes."""
    if profile.max_working_bytes is None and profile.max_constant_bytes is None:
        return None
    needs = footprint(model)
    excesses = [
        f"{need:,} bytes of {what} are above {profile.name}'s limit of {limit:,}"
        for what, need, limit in (
            ("working memory", needs.working_bytes, profile.max_working_bytes),
            ("constants", needs.constant_bytes, profile.max_constant_bytes),
        )
        if limit is not None and need > limit
    ]
    return "; ".join(excesses) or None


def in_words(profile: Profile) -> tuple[str, ...]:
    def at_most(limit: int | None, unit: str = "") -> str:
        return "no limit" if limit is None else f"at most {limit:,}{unit}"

    lacking = sorted(OPS.keys() - profile.only)
    if len(lacking) < len(profile.only):
        ops = f"all but {', '.join(lacking)}" if lacking else f"all ({', '.join(sorted(OPS))})"
    else:
        ops = ", ".join(sorted(profile.only)) or "none"
    least = f"at least {profile.min_rank}, " if profile.min_rank else ""
    broadcasting = "between equal ranks" if profile.equal_ranks else "yes"
    cut = "; the first node that is refused, and all after it, stay on the CPU"
    lowerings = "all" if profile.lowerings is None else ", ".join(sorted(profile.lowerings))
    return (
        f"ops: {ops}",
        f"types: {_types(profile)}",
        f"8-bit signedness: {profile.signedness_trait}",
        f"rank: {least}{at_most(profile.max_rank)}".replace(", no limit", ""),
        f"shapes: {'dynamic' if profile.dynamic_shapes else 'static only'}",
        f"broadcasting: {broadcasting if profile.broadcast else 'no'}",
        f"working memory: {at_most(profile.max_working_bytes, ' bytes')}",
        f"constants: {at_most(profile.max_constant_bytes, ' bytes')}",
        f"partitions: {at_most(profile.max_partitions)}{cut if profile.prefix_only else ''}",
        f"lowerings: {lowerings or 'none'}",
        f"arithmetic: {profile.float_precision}, {profile.rounding} rounding",
        *(
            f"rule {name}, for {rule.in_words(profile.only)}"
            for name, rule in profile.rules.items()
            if rule.ops & profile.only or rule.lowering
        ),
    )


def _broadcasts(name: str, inputs: Sequence[Operand]) -> Iterator[Reason]:
    for other in inputs[1:]:
        first = inputs[0]
        if first.shape == other.shape:
            continue
        detail = "differ in rank"
        if first.rank == other.rank:
            axis, a, b = next(
                (i, a, b)
                for i, (a, b) in enumerate(zip(first.shape, other.shape, strict=True))
                if a != b
            )
            verdict = "differ" if is_static((a, b)) else "are not proven equal"
            detail = f"have the dims {a} and {b} on axis {axis}, which {verdict}"
        yield Reason(
            "broadcast",
            f"{name} does not broadcast, and {_named(first)} and {_named(other)} {detail}",
        )


def _named(operand: Operand) -> str:
    return f"{quoted(operand.name)} {operand.type}" if operand.name else str(operand.type)


def _types(profile: Profile) -> str:
    return ", ".join(name for name in DTYPES if name in profile.dtypes) or "none"
