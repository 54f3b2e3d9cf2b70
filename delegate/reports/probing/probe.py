"""Asks a device about a sweep of single ops, and states its answers as a profile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from delegate.device.client import checked
from delegate.device.protocol import DeviceTolerance
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.files import PROFILE, PathName
from delegate.ir.model import AcceleratorModel
from delegate.ops import OPS
from delegate.ops.layers import Weighted
from delegate.planner.linker import side_by_side
from delegate.planner.target import Target
from delegate.progress import tracked
from delegate.reports.probing.samples import Question
from delegate.reports.probing.variations import Variation, in_each_type, variations
from delegate.session.delegate import Delegate, target_of
from delegate.text import counted, printable

_BATCH = 64
_VARIED_KINDS = ("float32", "qint8", "quint8", "qint16", "quint16", "int32")
_ORDERED = {"activations.rank": None, "input.batch": 1, "groups": 1, "depth_multiplier": 1}
_ORDERED |= dict.fromkeys(("stride", "dilation", "size", "kernel"), 1)
"""The quantities that have limits, and a value that the plain use shows to be allowed."""
_TRAITS = (
    *("dynamic_shapes", "signedness", "signedness16", "max_partitions", "prefix_only", "lowerings"),
    *("float_precision", "rounding", "file_format"),
)
_Table = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Probed:
    """`str(probed)` sums it up, and `text` is the profile."""

    device: str
    text: str
    questions: int
    ops: tuple[str, ...]
    unasked: tuple[str, ...]
    """The ops that the sweep has no sample of. The profile refuses them."""
    rules: int

    def save(self, path: PathName) -> None:
        with PROFILE.replacing(path) as draft:
            draft.write_text(self.text, "utf-8")

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": 1, **{k: v for k, v in vars(self).items() if k != "text"}}

    def __str__(self) -> str:
        return (
            f"{printable(self.device)} answered {counted(self.questions, 'question')}:"
            f" it takes {counted(len(self.ops), 'op')}, under {counted(self.rules, 'rule')}.\n"
            f"Not asked about, and so refused by the profile: {', '.join(self.unasked)}"
        )


def probe(device: Delegate | None, *, progress: bool = False) -> Probed:
    """A profile that predicts which operations the device takes. Nothing is run."""
    if (target := target_of(device)) is None:
        raise ConfigError("probe needs a device, and the CPU path takes every op")
    asker = _Asker(target)
    info = target.info
    ops = []
    unasked = []
    rules: dict[bytes, tuple[_Table, list[str]]] = {}
    dtypes: set[str] = set()
    for name in tracked(OPS, "Probing", len(OPS), progress):
        samples = list(in_each_type(name))
        if not samples:
            unasked.append(name)
            continue
        answers = asker.accepts(samples)
        taken = [sample for sample, accepted in zip(samples, answers, strict=True) if accepted]
        if not taken:
            continue
        ops.append(name)
        kinds = {kind for s in taken for kind in (*s.kinds, *s.results) if kind}
        dtypes |= {kind.removeprefix("q").removesuffix("/channel") for kind in kinds}
        for rule in (
            *_type_rules(samples, taken),
            *_int4_rules(taken, asker),
            *_limit_rules(taken, asker),
        ):
            rules.setdefault(msgspec.json.encode(rule), (rule, []))[1].append(name)
    named = {}
    for number, (rule, own) in enumerate(rules.values(), 1):
        subject = next(iter(rule["require"])).partition(".")[0]
        named[f"{subject}_{number}"] = {"ops": own, **rule}
    keys = {
        "format_version": 2,
        "name": f"{info.name}-probed",
        "description": f"As {info.name} answered a sweep of single ops",
        "extends": "reference",
        "only": ops,
        "dtypes": sorted(dtypes),
        **{key: getattr(info, key) for key in _TRAITS if getattr(info, key) is not None},
        **({"tolerance": info.tolerance} if info.tolerance != DeviceTolerance() else {}),
        "rules": named,
    }
    return Probed(
        device=info.name,
        text="# Written by `delegate probe`.\n" + msgspec.toml.encode(keys).decode(),
        questions=asker.questions,
        ops=tuple(ops),
        unasked=tuple(unasked),
        rules=len(named),
    )


class _Asker:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.questions = 0

    def accepts(self, samples: Sequence[Question]) -> list[bool | None]:
        """None for a sample that is no valid operation."""
        models = [sample.model() for sample in samples]
        valid = list(filter(None, models))
        self.questions += len(valid)
        answers = (
            a for i in range(0, len(valid), _BATCH) for a in self._ask(valid[i : i + _BATCH])
        )
        return [next(answers) if model else None for model in models]

    def _ask(self, models: Sequence[AcceleratorModel]) -> list[bool]:
        try:
            options = self._target.compile_options
            return [
                v.accepted
                for v in checked.verdicts(self._target.device, side_by_side(models), **options)
            ]
        except DeviceError as error:
            # A sample that the device chokes on counts as refused. A device that is gone does not.
            if error.code not in (
                ResultCode.OUT_OF_MEMORY,
                ResultCode.BAD_DATA,
                ResultCode.OP_FAILED,
            ):
                raise
        middle = len(models) // 2
        return self._ask(models[:middle]) + self._ask(models[middle:]) if middle else [False]


def _type_rules(samples: Sequence[Question], taken: Sequence[Question]) -> Iterator[_Table]:
    yield from _only("input.type", [s.kinds[0] for s in samples], [s.kinds[0] for s in taken], {})
    for kind in dict.fromkeys(s.kinds[0] for s in taken):
        asked, accepted = ([s for s in each if s.kinds[0] == kind] for each in (samples, taken))
        for i in range(1, min(len(asked[0].kinds), 4)):
            yield from _only(
                f"input{i}.type",
                [s.kinds[i] for s in asked],
                [s.kinds[i] for s in accepted],
                _given([kind]),
            )
        yield from _only(
            "output.type",
            [s.results[0] for s in asked],
            [s.results[0] for s in accepted],
            _given([kind]),
        )


def _int4_rules(taken: Sequence[Question], asker: _Asker) -> Iterator[_Table]:
    """In memory, 4-bit weights are int8. So each layer that takes those is asked once more."""
    layers = {
        sample.kinds[:2]: replace(sample, packs_weights=True)
        for sample in reversed(taken)
        if isinstance(sample.op, Weighted) and sample.kinds[1].startswith("qint8")
    }
    answers = asker.accepts(list(layers.values()))
    refused = [kinds for kinds, accepted in zip(layers, answers, strict=True) if not accepted]
    rule: _Table = {"require": {"weights.source_type.not": "int4"}}
    if len(refused) < len(layers):
        rule["when"] = [{**_input_is(x), "weights.type": weights} for x, weights in refused]
    if refused:
        yield rule


def _only(quantity: str, asked: list[str], taken: list[str], when: _Table) -> Iterator[_Table]:
    """In a rule, int8 also stands for its quantized kinds. So those are refused by name."""
    refused = sorted(set(asked) - set(taken))
    if refused:
        yield {**when, "require": {quantity: sorted(set(taken))}}
    if hidden := [k for k in refused if k.removeprefix("q").removesuffix("/channel") in taken]:
        yield {**when, "require": {f"{quantity}.not": hidden}}


def _given(kinds: list[str]) -> _Table:
    return {"when": list(map(_input_is, kinds))}


def _input_is(kind: str) -> _Table:
    if kind.endswith(("int8", "int16")):
        return {"input.type": kind, "input.quantized": kind.startswith("q")}
    return {"input.type": kind}


def _limit_rules(taken: Sequence[Question], asker: _Asker) -> Iterator[_Table]:
    bases = [
        next(s for s in taken if s.kinds[0] == k)
        for k in _VARIED_KINDS
        if any(s.kinds[0] == k for s in taken)
    ]
    found: dict[bytes, tuple[_Table, list[str]]] = {}
    for base in bases or taken[:1]:
        tried = list(variations(base))
        answers: dict[str, list[tuple[Variation, bool]]] = defaultdict(list)
        for each, accepted in zip(tried, asker.accepts([v.sample for v in tried]), strict=True):
            if accepted is not None:
                answers[each.quantity].append((each, accepted))
        for quantity, own in answers.items():
            if limit := _limit(quantity, own):
                found.setdefault(msgspec.json.encode(limit), (limit, []))[1].append(base.kinds[0])
    for limit, kinds in found.values():
        yield {**(_given(kinds) if len(kinds) < len(bases) else {}), "require": limit}


def _limit(quantity: str, answers: Sequence[tuple[Variation, bool]]) -> _Table:
    """What the refused variations show."""
    taken, refused = (
        [v.value for v, answer in answers if answer == wanted] for wanted in (True, False)
    )
    if not refused:
        return {}
    if quantity in _ORDERED:
        if not (known := [*taken, *filter(None, [_ORDERED[quantity]])]):
            return {}
        if any(min(known) < value < max(known) for value in refused):
            return {quantity: sorted(set(known))}
        ends = (
            ("min", min(known), min(refused) < min(known)),
            ("max", max(known), max(refused) > max(known)),
        )
        return {f"{quantity}.{test}": value for test, value, is_limit in ends if is_limit}
    if quantity.endswith((".quantization", ".rank")):
        return {f"{quantity}.same_as": refused[0]}
    return (
        {quantity: not refused[0]} if isinstance(refused[0], bool) else {f"{quantity}.not": refused}
    )
