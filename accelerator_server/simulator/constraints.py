"""Checks operations and models against a profile's limits, and puts those limits in words."""

from collections.abc import Iterator, Sequence
from functools import partial

from accelerator_server.profiles.profile import Profile
from accelerator_server.profiles.quantities import Use
from delegate.device.protocol import Reason, Verdict
from delegate.ir.dims import is_static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import DTYPES, Operand, format_shape
from delegate.ops import OPS
from delegate.ops.elementwise import Elementwise
from delegate.runtime.storage import footprint
from delegate.text import quoted

_WRONG_SIGN = {"signed": "uint", "unsigned": "int"}


def verdict_on(profile: Profile, model: AcceleratorModel, operation: Operation[int]) -> Verdict:
    op = operation.definition
    inputs, outputs = operation.operands(model.operands)
    if refusal := op.refusal(inputs, outputs):
        return Verdict([Reason("no_kernel", refusal)], permanent=True)
    use = Use(op, inputs, outputs, partial(_dequantized_from, model, operation))
    if reasons := list(_reasons_against(profile, use)):
        return Verdict(reasons, permanent=True)
    rules = (rule for rule in profile.rules.values() if rule.costly)
    costly = [reason for rule in rules for reason in rule.reasons(use, profile.name)]
    return Verdict(permanent=True, costly=list(dict.fromkeys(costly)))


def _reasons_against(profile: Profile, use: Use) -> Iterator[Reason]:
    """Every limit that the operation breaks."""
    name, op = profile.name, use.op.name
    has_op = op in profile.only
    reasons = []
    if not has_op:
        reasons.append(Reason("op", f"{name} has no {op}", quantity="op", found=op))
    reasons += _general_limits(profile, use)
    rules = profile.rules.values()
    for rule in rules:
        if has_op and not (rule.lowering or rule.costly):
            reasons += rule.reasons(use, name)
    for rule in rules:
        if reasons and rule.lowering:  # only an operation that is refused would be lowered
            reasons += rule.reasons(use, name)
    yield from dict.fromkeys(reasons)  # a general rule may overlap one for a single op


def _dequantized_from(
    model: AcceleratorModel, operation: Operation[int], position: int
) -> Operand | None:
    index = operation.inputs[position]
    writers = (o for o in model.operations if o.op == "DEQUANTIZE" and index in o.outputs)
    return next((model.operands[writer.reads[0]] for writer in writers), None)


def _general_limits(profile: Profile, use: Use) -> Iterator[Reason]:
    """The limits that a profile's top-level keys put on every op."""
    yield from _type_limits(profile, use)
    yield from _shape_limits(profile, use.tensors)
    if not isinstance(use.op, Elementwise):
        return
    if not profile.broadcast:
        yield from _broadcasts(profile.name, use.data_inputs)
    elif profile.equal_ranks:
        yield from _unequal_ranks(profile.name, use.data_inputs)


def _type_limits(profile: Profile, use: Use) -> Iterator[Reason]:
    name, tensors = profile.name, use.tensors
    if len(profile.dtypes) < len(DTYPES):
        used = [*(operand.dtype.name for operand in tensors), *use.op.packed_types]
        for dtype in dict.fromkeys(used):
            if dtype not in profile.dtypes:
                message = f"{name} has no {dtype} tensors, only {_types(profile)}"
                allowed = [each for each in DTYPES if each in profile.dtypes]
                yield Reason("dtype", message, quantity="type", found=dtype, allowed=allowed)
    for bits, wanted in ((8, profile.signedness), (16, profile.signedness16)):
        if wanted is None or wanted == "any":
            continue
        wrong_type = f"{_WRONG_SIGN[wanted]}{bits}"
        if any(operand.type.kind == f"q{wrong_type}" for operand in tensors):
            found = "unsigned" if wanted == "signed" else "signed"
            message = f"{name} takes {wanted} {bits}-bit tensors only, not {wrong_type}"
            yield Reason("dtype", message, quantity="signedness", found=found, allowed=[wanted])


def _shape_limits(profile: Profile, tensors: Sequence[Operand]) -> Iterator[Reason]:
    name, least, most = profile.name, profile.min_rank, profile.max_rank
    ranks = [operand.rank for operand in tensors]
    if least and min(ranks) < least:
        message = f"rank {min(ranks)} is below {name}'s limit of {least}"
        yield Reason("rank", message, quantity="rank", found=min(ranks), minimum=least)
    if most is not None and max(ranks) > most:
        message = f"rank {max(ranks)} is above {name}'s limit of {most}"
        yield Reason("rank", message, quantity="rank", found=max(ranks), maximum=most)
    if profile.dynamic_shapes:
        return
    if dynamic := [operand for operand in tensors if not is_static(operand.shape)]:
        message = f"{name} takes static shapes only, not {_named(dynamic[0])}"
        found = format_shape(dynamic[0].shape)
        yield Reason("dynamic_shape", message, quantity="shape", found=found)


def _unequal_ranks(name: str, inputs: Sequence[Operand]) -> Iterator[Reason]:
    if others := [operand for operand in inputs if operand.rank != inputs[0].rank]:
        first, other = inputs[0], others[0]
        yield Reason(
            "rank",
            f"{name} needs equal ranks, and {_named(first)} has {first.rank}"
            f" where {_named(other)} has {other.rank}",
            quantity="input rank",
            found=other.rank,
            same_as="input rank",
        )


def memory_excess(profile: Profile, model: AcceleratorModel) -> str | None:
    """Which memory limits the model exceeds at its planned shapes, in words. None if it fits."""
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
    ranks = [f"at least {profile.min_rank}"] if profile.min_rank else []
    if profile.max_rank is not None or not ranks:
        ranks.append(at_most(profile.max_rank))
    broadcasting = "between equal ranks" if profile.equal_ranks else "yes"
    cut = "; the first node that is refused, and all after it, stay on the CPU"
    lowerings = "all" if profile.lowerings is None else ", ".join(sorted(profile.lowerings))
    return (
        f"ops: {ops}",
        f"types: {_types(profile)}",
        f"8-bit signedness: {profile.signedness_trait}",
        *([f"16-bit signedness: {profile.signedness16}"] if profile.signedness16 else []),
        f"rank: {', '.join(ranks)}",
        f"shapes: {'dynamic' if profile.dynamic_shapes else 'static only'}",
        f"broadcasting: {broadcasting if profile.broadcast else 'no'}",
        f"working memory: {at_most(profile.max_working_bytes, ' bytes')}",
        f"constants: {at_most(profile.max_constant_bytes, ' bytes')}",
        f"partitions: {at_most(profile.max_partitions)}{cut if profile.prefix_only else ''}",
        f"lowerings: {lowerings or 'none'}",
        f"arithmetic: {profile.float_precision}, {profile.rounding} rounding",
        *_toolchain_in_words(profile),
        *(
            f"rule {name}, for {rule.in_words(profile.only)}"
            for name, rule in profile.rules.items()
            if rule.ops & profile.only or rule.lowering
        ),
    )


def _toolchain_in_words(profile: Profile) -> Iterator[str]:
    if profile.file_format != "tflite":
        yield f"file format: {profile.file_format}"
    if profile.variable_dtypes:
        yield f"variables: {', '.join(sorted(profile.variable_dtypes))}"
    if vela := profile.vela:
        yield f"board, for Vela: {vela.system_config} with {vela.memory_mode}"
    if profile.retired_keys:
        yield f"cost keys that no longer have an effect: {', '.join(sorted(profile.retired_keys))}"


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
            quantity="input shape",
            found=format_shape(other.shape),
            same_as="input shape",
        )


def _named(operand: Operand) -> str:
    return f"{quoted(operand.name)} {operand.type}" if operand.name else str(operand.type)


def _types(profile: Profile) -> str:
    return ", ".join(name for name in DTYPES if name in profile.dtypes) or "none"
