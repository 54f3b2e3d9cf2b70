"""Tensor dims: an int, or a polynomial over dims that are not known yet.

An expression is kept in one canonical form, so two that print alike are equal for every input. Two
that print differently are unproven, not unequal. There is no marker for "unknown": every unknown
has a name, and all arithmetic is on Python ints, which cannot overflow.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

# Repeated squaring or nesting would grow an expression without bound. Past this many characters it
# is replaced by a symbol named after its hash, which keeps equal expressions equal.
_LONGEST = 200


@dataclass(frozen=True, order=True)
class _Factor:
    """A symbol, or a function of dims that no polynomial expresses."""

    text: str
    symbols: frozenset[str] = field(compare=False)
    non_negative: bool = field(compare=False, default=True)
    function: Callable[..., Dim] | None = field(compare=False, default=None)
    arguments: Shape = field(compare=False, default=())


_Terms: TypeAlias = dict[tuple[_Factor, ...], int]


class Symbolic:
    """A dim that is not known until the model runs. Make one with `symbol`."""

    __slots__ = ("_text", "terms")

    def __init__(self, terms: _Terms, text: str) -> None:
        self.terms = terms
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for factors, coefficient in _terms(other).items():
            total[factors] = total.get(factors, 0) + coefficient
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        total: _Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                factors = tuple(sorted(left + right))
                total[factors] = total.get(factors, 0) + a * b
        return _polynomial(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    """The unknown, non-negative dim called `name`."""
    text = name if name.isidentifier() else f"({name})"
    return Symbolic({(_Factor(text, frozenset([name])),): 1}, name)


def symbols(dim: Dim) -> frozenset[str]:
    """The names of the unknowns that `dim` depends on."""
    return frozenset().union(*(f.symbols for factors in _terms(dim) for f in factors))


def calls(dim: Dim, function: Callable[..., Dim]) -> Iterator[Shape]:
    """The arguments of each use of `function` within `dim`, such as floordiv or `broadcast`."""
    for factor in {factor for factors in _terms(dim) for factor in factors}:
        if factor.function is function:
            yield factor.arguments
        for argument in factor.arguments:
            yield from calls(argument, function)


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Symbolic) for dim in shape)


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """`shape` as ints, with 1 for each unknown dim."""
    return tuple(1 if isinstance(dim, Symbolic) else dim for dim in shape)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def never_negative(dim: Dim) -> bool:
    """Whether `dim` is proven to be at least 0."""
    return all(
        coefficient >= 0 and all(factor.non_negative for factor in factors)
        for factors, coefficient in _terms(dim).items()
    )


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    if never_negative(a - b):
        return b
    return _call("min", minimum, (a, b), never_negative(a) and never_negative(b))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(a - b):
        return a
    if never_negative(b - a):
        return b
    return _call("max", maximum, (a, b), never_negative(a) or never_negative(b))


def broadcast(*dims: Dim) -> Dim:
    """The dim that compatible `dims` broadcast to. Of two unknowns, either may be 1."""
    parts: set[Dim] = set()
    for dim in dims:
        if isinstance(dim, int) and dim != 1:
            return dim
        inner = _only_factor(dim)
        parts.update(inner.arguments if inner and inner.function is broadcast else [dim])
    parts.discard(1)
    parts -= {part for part in parts if _is_capped(part, parts)}
    if len(parts) > 1:
        return _call("broadcast", broadcast, parts, True)
    return parts.pop() if parts else 1


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the named unknowns replaced."""
    if isinstance(dim, int) or symbols(dim).isdisjoint(values):
        return dim

    def replaced(factor: _Factor) -> Dim:
        if factor.function:
            return factor.function(*(substitute(part, values) for part in factor.arguments))
        (name,) = factor.symbols
        return values.get(name, _polynomial({(factor,): 1}))

    return sum(product(map(replaced, factors)) * c for factors, c in dim.terms.items())


def solve(zero: Dim, name: str) -> Dim | None:
    """What the unknown `name` must be for `zero` to be 0, if that is a polynomial in the rest."""
    rest = dict(_terms(zero))
    slope = rest.pop(next(iter(symbol(name).terms)), 0)
    if not slope or name in symbols(_polynomial(rest)) or any(c % slope for c in rest.values()):
        return None
    return _polynomial({factors: -c // slope for factors, c in rest.items()})


def affine(dim: Dim, base: Dim) -> tuple[int, int] | None:
    """The slope and the offset by which `dim` follows from a symbolic `base`, if both are whole."""
    factors, coefficient = next(term for term in _terms(base).items() if term[0])
    slope = _terms(dim).get(factors, 0) // coefficient
    offset = dim - base * slope if slope else None
    return (slope, offset) if isinstance(offset, int) else None


def expanded(dim: Dim) -> list[tuple[int, list[Dim]]]:
    """The coefficient and the factors of each term."""
    return [(c, [_polynomial({(f,): 1}) for f in factors]) for factors, c in _terms(dim).items()]


def applied(dim: Dim) -> tuple[Callable[..., Dim] | None, Shape]:
    """The function and the arguments of a dim that is one call, such as `maximum(a, b)`."""
    factor = _only_factor(dim)
    return (factor.function, factor.arguments) if factor else (None, ())


def _is_capped(dim: Dim, others: set[Dim]) -> bool:
    """Whether `dim` is min(k, n) for an n among `others`. The two broadcast to n, or not at all."""
    function, arguments = applied(dim)
    return (
        function is minimum
        and any(isinstance(k, int) and k > 0 for k in arguments)
        and not others.isdisjoint(arguments)
    )


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Symbolic) else {(): int(dim)}


def _only_factor(dim: Dim) -> _Factor | None:
    (factors, coefficient), *others = _terms(dim).items()
    return factors[0] if not others and coefficient == 1 and len(factors) == 1 else None


def _polynomial(terms: _Terms) -> Dim:
    terms = {factors: c for factors, c in terms.items() if c}
    if not any(terms):
        return terms.get((), 0)
    text = ""
    for factors, c in sorted(terms.items(), key=lambda term: (not term[0], term[1] < 0, term[0])):
        words = [factor.text for factor in factors]
        if abs(c) != 1 or not factors:
            words.insert(0, str(abs(c)))
        text += ("-" if c < 0 else "+") + "*".join(words)
    result = Symbolic(terms, text.removeprefix("+"))
    if len(text) <= _LONGEST:
        return result
    name = "e" + hashlib.sha256(text.encode()).hexdigest()[:16]
    return Symbolic({(_Factor(name, frozenset([name]), never_negative(result)),): 1}, name)


def _apply(text: str, function: Callable[..., Dim], arguments: Shape, non_negative: bool) -> Dim:
    unknowns = frozenset().union(*map(symbols, arguments))
    return _polynomial({(_Factor(text, unknowns, non_negative, function, arguments),): 1})


def _call(name: str, function: Callable[..., Dim], dims: Iterable[Dim], non_negative: bool) -> Dim:
    arguments = tuple(sorted(dims, key=str))
    return _apply(f"{name}({','.join(map(str, arguments))})", function, arguments, non_negative)


def _quotient(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        return _divided_by_constant(a, b)
    if a == b:
        return 1
    exact = _cancelled(a, b)
    return _opaque_quotient(a, b) if exact is None else exact


def _divided_by_constant(a: Dim, b: int) -> Dim:
    whole = _polynomial({factors: c // b for factors, c in _terms(a).items()})
    rest = {factors: c % b for factors, c in _terms(a).items()}
    constant = rest.pop((), 0)
    common = math.gcd(b, *rest.values())
    varying = _polynomial({factors: c // common for factors, c in rest.items()})
    constant = constant // common
    b = b // common
    if varying == 0:
        return whole
    inner = _only_factor(varying)
    if inner and inner.function is operator.floordiv:
        top, bottom = inner.arguments
        if isinstance(bottom, int) and bottom > 0:  # (t // m + c) // b == (t + c*m) // (m*b)
            return whole + (top + constant * bottom) // (bottom * b)
    return whole + _opaque_quotient(varying + constant, b)


def _cancelled(a: Dim, b: Dim) -> Dim | None:
    """a / b, if b is one term that divides every term of a."""
    (divisors, scale), *others = _terms(b).items()
    if others or not scale:
        return None
    result: _Terms = {}
    for factors, coefficient in _terms(a).items():
        kept = list(factors)
        for divisor in divisors:
            if divisor not in kept:
                return None
            kept.remove(divisor)
        if coefficient % scale:
            return None
        result[tuple(kept)] = coefficient // scale
    return _polynomial(result)


def _opaque_quotient(a: Dim, b: Dim) -> Dim:
    top, bottom = (str(d) if str(d).replace("_", "").isalnum() else f"({d})" for d in (a, b))
    non_negative = never_negative(a) and never_negative(b)
    return _apply(f"({top}//{bottom})", operator.floordiv, (a, b), non_negative)
