"""A profile's rules: how they are applied to an operation, and put in words.

Rules apply to the operations that reach the device, after lowering. A rule replaces the inherited
rule of its name, and `rules.NAME = false` drops that one.

- `require`: a table of tests that must all pass.
- `ops`, `except`: the ops that it binds, by default all, and those that it does not.
- `when`, `unless`: a table of tests that must all hold for the rule to apply, or not to apply. In a
  list of tables, any one is enough.
- `hint`: text to end each reason with.
- `lowering`: the rule then refuses no operation. It says when a refused one may take this lowering.
- `costly`: if true, the rule refuses nothing either. An operation that fails it runs, but badly, so
  an exact lowering is preferred where `lowerings` allows one, and always by `fit`.

A test is a quantity and a limit. A quantity may have several values, as `stride` or `inputs.rank`
does, and each must pass.

With Q for a quantity, a test passes if the value is as follows.

- `Q = 2`, `Q = [1, 2]`: is that, or one of those.
- `Q.not = 2`, `Q.not = [1, 2]`: is none of those.
- `Q.min = 1`, `Q.max = 8`, `Q.multiple_of = 4`: is at least, at most, or a multiple of that.
- `Q.same_as = "OTHER"`: equals every value of another quantity.
- `Q.all_equal = true`: equals the quantity's other values.

An op that lacks a quantity, as RELU lacks `stride`, passes a requirement on it and does not meet a
condition on it. A value that is not known in advance, such as a dynamic dim, counts against the
operation: it fails `require`, meets `when`, and does not meet `unless`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accelerator_server.profiles.quantities import KINDS, Quantity, Use
from delegate.device.protocol import BAR, UNKNOWN, Reason
from delegate.ops import OPS
from delegate.text import listed, number

_WORDS = {
    "in": "",
    "not": "not ",
    "min": "at least ",
    "max": "at most ",
    "multiple_of": "a multiple of ",
}


@dataclass(frozen=True)
class Limit:
    """One test of one quantity, which each of its values must pass."""

    quantity: Quantity
    test: str
    limit: Any

    def failure(self, use: Use, device: str) -> Reason | None:
        """What was found and what is allowed, if a value fails or is not known."""
        values = list(self.quantity.measure(use))
        wanted = self._wanted(use) if values else []
        if None in values or None in wanted:
            message = f"{self.quantity.words} is not known in advance, and {device} needs {self}"
            return self._reason(message, UNKNOWN)
        for value in values:
            if not self._passes(value, wanted):
                return self._reason(self._message(use, device, value, wanted), value)
        return None

    def _message(self, use: Use, device: str, value: Any, wanted: Sequence[Any]) -> str:
        if self.quantity.domain == "flag" and self.test == "in":
            return f"{device} takes {use.op.name} only with {self}"
        found = f"{self.quantity.words} {_shown(value)}"
        if self.test in ("min", "max"):
            side = "below" if self.test == "min" else "above"
            return f"{found} is {side} {device}'s limit of {_shown(self.limit)}"
        if self.test in ("same_as", "all_equal"):
            other = next(other for other in wanted if other != value)
            expected = f"{self._compared_with()} {_shown(other)}"
            return f"{found} differs from {expected}, and {device} needs them equal"
        if self.test == "not":
            return f"{device} does not take {found}"
        return f"{device} does not take {found}, only {self._allowed()}"

    def _reason(self, message: str, found: Any) -> Reason:
        return Reason(
            self.quantity.code,
            message,
            quantity=self.quantity.words,
            found=str(found) if self.quantity.domain == "other" else found,
            allowed=self.limit if self.test == "in" else (),
            minimum=self.limit if self.test == "min" else None,
            maximum=self.limit if self.test == "max" else None,
            multiple_of=self.limit if self.test == "multiple_of" else None,
            same_as=self._compared_with(),
        )

    def _compared_with(self) -> str:
        """The quantity that this one must equal, if the test is one of equality."""
        if self.test == "same_as":
            return str(self.limit.words)
        return self.quantity.words if self.test == "all_equal" else ""

    def holds(self, use: Use) -> bool | None:
        """As a condition: false if the op has no such quantity, and None if it is not known."""
        if not (values := list(self.quantity.measure(use))):
            return False
        wanted = self._wanted(use)
        if None in values or None in wanted:
            return None
        return all(self._passes(value, wanted) for value in values)

    def _wanted(self, use: Use) -> list[Any]:
        if self.test == "same_as":
            return list(set(self.limit.measure(use)))
        if self.test == "all_equal":
            return list(self.quantity.measure(use))[:1]
        return self.limit if isinstance(self.limit, list) else [self.limit]

    def _passes(self, value: Any, wanted: Sequence[Any]) -> bool:
        match self.test:
            case "min":
                return bool(value >= self.limit)
            case "max":
                return bool(value <= self.limit)
            case "multiple_of":
                return bool(value % self.limit == 0)
            case "same_as" | "all_equal":
                return all(value == other for other in wanted)
        names = [value]
        if self.quantity.domain == KINDS:  # "int8" also stands for its quantized kinds
            names.append(value.removeprefix("q").removesuffix("/channel"))
        return any(name in wanted for name in names) == (self.test == "in")

    def _allowed(self) -> str:
        limits = self.limit if isinstance(self.limit, list) else [self.limit]
        return _WORDS[self.test] + listed(map(_shown, limits), "or")

    def __str__(self) -> str:
        words = self.quantity.words
        if self.test == "same_as":
            return f"{words} equal to {self.limit.words}"
        if self.test == "all_equal":
            return f"every {words} equal"
        if self.quantity.domain == "flag":
            return _state(words, self.limit[0])
        return f"{words} {self._allowed()}"


Condition = tuple[Limit, ...]


@dataclass(frozen=True)
class LimitRule:
    """Limits on some ops. They apply if any `when` holds, or there is none, and no `unless`."""

    ops: frozenset[str]
    when: tuple[Condition, ...]
    unless: tuple[Condition, ...]
    require: Condition
    hint: str
    lowering: str = ""
    """If set, the rule says only when a refused operation may be lowered in this way."""
    costly: bool = False
    """If set, an operation that fails the rule is accepted, but another form is preferred."""

    def reasons(self, use: Use, device: str) -> Iterator[Reason]:
        # What is not known counts against the operation: a false yes is the costly mistake.
        if use.op.name not in self.ops:
            return
        met = [each for each in self.when if all(c.holds(use) is not False for c in each)]
        if self.when and not met:
            return
        if any(all(check.holds(use) for check in each) for each in self.unless):
            return
        for check in self.require:
            if (reason := check.failure(use, device)) is None:
                continue
            message = reason.message + self._conditions(met[:1])
            if self.hint:
                message += f"; {self.hint}"
            code = BAR + self.lowering if self.lowering else reason.code
            yield replace(reason, code=code, message=message)

    def in_words(self, available: frozenset[str]) -> str:
        """Names only the ops that the device has."""
        if self.lowering:
            available = frozenset(OPS)
        bound, spared = sorted(self.ops & available), sorted(available - self.ops)
        ops = ", ".join(bound)
        if len(spared) < len(bound):
            ops = f"all ops but {', '.join(spared)}" if spared else "all ops"
        if self.lowering:
            ops = f"the lowering {self.lowering} of {ops}"
        if self.costly:
            ops += ", to run well"
        return f"{ops}: {'; '.join(map(str, self.require))}{self._conditions(self.when)}"

    def _conditions(self, when: Sequence[Condition]) -> str:
        text = ""
        if when:
            text += f", given {_any_of(when)}"
        if self.unless:
            text += f", except with {_any_of(self.unless)}"
        return text


def _any_of(conditions: Sequence[Condition]) -> str:
    return ", or ".join(" and ".join(map(str, limits)) for limits in conditions)


def _state(words: str, value: bool) -> str:
    """A flag in words, such as: weights not constant."""
    subject, _, last = words.rpartition(" ")
    if last in ("constant", "present", "quantized", "padded", "distinct"):
        return words if value else f"{subject} not {last}"
    return f"{words} {'on' if value else 'off'}"


def _shown(value: Any) -> str:
    if isinstance(value, int | float):
        return number(value)
    return value if isinstance(value, str) else f"({value})"
