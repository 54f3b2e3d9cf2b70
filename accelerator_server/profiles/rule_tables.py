"""Reads a profile's `[rules.NAME]` tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accelerator_server.profiles import quantities
from accelerator_server.profiles.names import canonical_name, canonical_ops
from accelerator_server.profiles.quantities import TESTS, Domain, Quantity
from accelerator_server.profiles.rules import Condition, Limit, LimitRule
from delegate.device.protocol import LOWERINGS
from delegate.errors import ConfigError
from delegate.ops import OPS
from delegate.text import printable, quoted

_KEYS = ("ops", "except", "when", "unless", "require", "hint", "lowering", "costly")
_NOT_AFTER_A_REFUSAL = ("dequantize", "qd8", "signedness")


def parse_rule(name: str, table: Any) -> LimitRule:
    where = f"rules.{printable(name)}"
    if not isinstance(table, dict):
        raise ConfigError(f"{where}: expected a table, or false to drop an inherited rule")
    keys = {canonical_name(where, "key", key, _KEYS): value for key, value in table.items()}
    if "require" not in keys:
        raise ConfigError(f"{where}: a rule needs the key require")
    if not isinstance(hint := keys.get("hint", ""), str):
        raise ConfigError(f"{where}.hint: expected text")
    if not isinstance(costly := keys.get("costly", False), bool):
        raise ConfigError(f"{where}.costly: expected true or false")
    if costly and "lowering" in keys:
        raise ConfigError(f"{where}: a rule may have costly or lowering, but not both")
    ops = _ops(f"{where}.ops", keys.get("ops", list(OPS)))
    ops -= _ops(f"{where}.except", keys.get("except", []))
    when, unless = (
        tuple(_condition(f"{where}.{key}", each, ops) for each in _several(keys.get(key, [])))
        for key in ("when", "unless")
    )
    require, lowering = _condition(f"{where}.require", keys["require"], ops), ""
    if "lowering" in keys:
        known = tuple(name for name in LOWERINGS if name not in _NOT_AFTER_A_REFUSAL)
        lowering = _value(f"{where}.lowering", keys["lowering"], known, "lowering")
    return LimitRule(ops, when, unless, require, hint, lowering, costly)


def _several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _ops(where: str, given: Any) -> frozenset[str]:
    names = canonical_ops(where, _several(given))
    return frozenset(_value(where, name, tuple(OPS), "op") for name in names)


def _condition(where: str, table: Any, ops: frozenset[str]) -> Condition:
    if not isinstance(table, dict) or not table:
        raise ConfigError(f"{where}: expected a table of tests, such as stride.max = 3")
    checks = []
    for path, value in _leaves(where, table, ()):
        here = f"{where}.{printable('.'.join(path))}"
        test = "in"
        if len(path) > 1 and path[-1].lower() in TESTS:
            path, test = path[:-1], path[-1].lower()
        quantity = _find(here, path, ops)
        checks.append(Limit(quantity, test, _limit(here, quantity, test, value, ops)))
    return tuple(checks)


def _leaves(
    where: str, table: Mapping[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        longer = (*path, *key.split("."))
        if len(longer) > 3 or value == {}:
            raise ConfigError(
                f"{where}.{printable('.'.join(longer))}: expected a quantity and its test,"
                " such as kernel.height.max = 8"
            )
        if isinstance(value, dict):
            yield from _leaves(where, value, longer)
        else:
            yield longer, value


def _find(where: str, path: Sequence[str], ops: frozenset[str]) -> Quantity:
    try:
        if misplaced := [word for word in path[1:] if word.lower() in TESTS]:
            raise ConfigError(f"nothing may follow the test {misplaced[0]}")
        return quantities.find(path, ops)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _limit(where: str, quantity: Quantity, test: str, value: Any, ops: frozenset[str]) -> Any:
    domain = quantity.domain
    if test == "all_equal":
        if value is not True:
            raise ConfigError(f"{where}: expected true")
        return value
    if test == "same_as":
        other = _find(where, value.split("."), ops) if isinstance(value, str) else None
        if other is None or other.domain != domain:
            raise ConfigError(f'{where}: expected the name of a like quantity, as in "input.rank"')
        return other
    if domain == "other":
        raise ConfigError(f"{where}: {quantity.words} takes only same_as and all_equal")
    if domain == "flag":
        if test != "in" or not isinstance(value, bool):
            raise ConfigError(f"{where}: {quantity.words} is simply true or false")
        return [value]
    if test in ("in", "not"):
        if value == []:
            raise ConfigError(f"{where}: the list is empty; to remove an op, use without")
        return [_value(where, each, domain, quantity.words) for each in _several(value)]
    if domain != "number":
        raise ConfigError(f"{where}: {quantity.words} is not a number")
    if _value(where, value, domain, quantity.words) <= 0 and test == "multiple_of":
        raise ConfigError(f"{where}: expected a number above 0")
    return value


def _value(where: str, value: Any, domain: Domain, noun: str) -> Any:
    if isinstance(domain, tuple):
        if not isinstance(value, str):
            raise ConfigError(f"{where}: expected a name, such as {quoted(domain[0])}")
        return canonical_name(where, noun, value, domain)
    if type(value) not in (int, float) or not abs(value) < 2**64:
        raise ConfigError(f"{where}: expected a number, but got {quoted(value)}")
    return value
