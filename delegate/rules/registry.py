"""The one list of rewrite rules, and the decorators that add to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from delegate.device.protocol import LOWERINGS
from delegate.errors import ConfigError, TooLargeError, UnsupportedError
from delegate.extensions import owner, taken
from delegate.graph.matching import Matcher
from delegate.graph.rewriting import Patch, Rewrite, rewrite
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array
from delegate.ops import Op

_Rewrite = TypeVar("_Rewrite", bound=Rewrite)
_INEXACT = "its results can differ from the CPU's"

DECOMPOSE, LEGALIZE = "decompose", "legalize"

Sample = tuple[Op, Sequence[Array]]
"""An op and inputs for it, on which `delegate conform` checks a lowering."""


class When(Enum):
    """When a rule is tried. The first eight are lowerings, which answer a target's refusal."""

    LISTED = auto()
    """If the device lists its name, or lists none."""
    NAMED = auto()
    """Only if the device lists its name. Few toolchains would go so far by themselves."""
    CONVERTED = auto()
    """As LISTED, and always for an ONNX or NNEF node, which no toolchain reads as it is."""
    HYBRID = auto()
    """As LISTED, before the device is first asked about a float input with quantized weights."""
    ALWAYS = auto()
    """For every target that refuses the op."""
    UNWRITABLE = auto()
    """For every target that refuses an operation which a TFLite file cannot hold."""
    HOST = auto()
    """For an operation that a chip leaves to a host whose runtime has no kernel for it."""
    FOR_ONNX = auto()
    """For an operation that an ONNX file cannot hold."""
    PATTERN = auto()
    """On the source graph, to offer several nodes to a device as one op."""
    TIDYING = auto()
    """On every graph that is written."""
    FOLDING = auto()
    """On a graph that is written, unless it is to keep a TFLite file's own operators."""
    WITHOUT_COMPLEX = auto()
    """On a graph that is written in a format whose ops take no complex numbers."""
    EXPLICIT_PADDING = auto()
    """On a graph that is written in a format whose convolutions can have any padding."""
    BEFORE_QUANTIZING = auto()
    PLAIN_FORMULAS = auto()
    """After those, on a graph that is to be quantized."""
    FOR_QDQ = auto()
    """On a float graph that is to be written as QDQ groups."""
    FOR_INTEGERS = auto()
    """On a float graph of which a device would refuse some part in integers."""
    EXPANDING = auto()
    """For a float op that has no kernel in the integer type that it is to get."""
    INTEGER_EDGES = auto()
    """Before `fit` drops the conversions at a quantized model's inputs and outputs."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    ops: tuple[type[Op], ...]
    rewrite: Rewrite
    when: When
    exact: bool = True
    """Whether it changes no integer result, and a float one only by its rounding."""
    storable: bool = False
    """Whether `fit` writes it into the file, so that the chip's toolchain need not have it."""
    samples: Sequence[Sample] = ()

    @property
    def is_default(self) -> bool:
        """Whether it is tried for a device that does not list it."""
        return self.when in (When.ALWAYS, When.UNWRITABLE)

    def patch(
        self, nodes: frozenset[int], step: Operation[Value], match: Matcher | None = None
    ) -> Patch | str | None:
        """What replaces the operation. Or else what the rule would need, if it says."""
        if not isinstance(step.definition, self.ops):
            return None
        try:
            patch = rewrite(nodes, step, self.rewrite, match)
        except TooLargeError:  # an inner tensor is past a limit that the node's own are not
            return None
        except UnsupportedError as error:
            return f"what it lacks here: {error}" if owner(self.rewrite) else None
        if isinstance(patch, Patch) and not self.exact and not patch.notes:
            return Patch(patch.steps, (_INEXACT,), patch.absorbed, patch.shortcut)
        return patch


RULES: list[Rule] = []
"""Rules that share a name or an occasion are tried in the order of their definitions."""
_LOWERINGS_BY_NAME: dict[str, list[Rule]] = {}


def rules_for(*occasions: When) -> list[Rule]:
    return [rule for rule in RULES if rule.when in occasions]


def rules_named(name: str) -> list[Rule]:
    """The lowerings that go by that name."""
    return _LOWERINGS_BY_NAME.get(name, [])


def rule(when: When, *ops: type[Op]) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a rule for these ops and their subclasses, under the function's name."""

    def register(function: _Rewrite) -> _Rewrite:
        RULES.append(Rule(name=function.__name__, ops=ops, rewrite=function, when=when))
        return function

    return register


def lowers(
    *ops: type[Op],
    name: str | None = None,
    exact: bool = True,
    storable: bool = False,
    when: When = When.LISTED,
    samples: Sequence[Sample] = (),
) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a lowering for these ops and their subclasses, by default under the function's
    name. One that is named "decompose" is tried for every device.

    It is exact if it changes no integer result, and a float one only by its rounding.
    `Builder.inexact` overrides that for one use. If it is storable, `fit` writes it into the file
    for a chip whose toolchain lacks it.
    """
    if not ops or not all(isinstance(op, type) and issubclass(op, Op) for op in ops):
        raise ConfigError("lowers takes the classes of ops, as in @lowers(ops.Cos)")

    def register(function: _Rewrite) -> _Rewrite:
        key = (name or function.__name__).lower()
        _claim(key, function)
        occasion = {DECOMPOSE: When.ALWAYS, LEGALIZE: When.UNWRITABLE}.get(key, when)
        RULES.append(
            Rule(
                name=key,
                ops=ops,
                rewrite=function,
                when=occasion,
                exact=exact,
                storable=storable,
                samples=samples,
            )
        )
        _LOWERINGS_BY_NAME.setdefault(key, []).append(RULES[-1])
        return function

    return register


def decomposes(*ops: type[Op]) -> Callable[[_Rewrite], _Rewrite]:
    """Registers the parts of an op, which any device or file format that lacks it is offered."""
    return lowers(*ops, name=DECOMPOSE)


def legalizes(*ops: type[Op], exact: bool = True) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a rewrite of a form that TFLite cannot hold. `export` applies it, and so the
    planner does for a device that refuses that form."""
    return lowers(*ops, name=LEGALIZE, exact=exact)


def _claim(name: str, function: Rewrite) -> None:
    """A lowering's name belongs to one package, but for those that every device allows."""
    if name not in LOWERINGS:
        LOWERINGS.insert(LOWERINGS.index(DECOMPOSE) + 1, name)
        return
    first = next((each.rewrite for each in rules_named(name)), lowers)
    if name not in (DECOMPOSE, LEGALIZE) and owner(function) != owner(first):
        raise taken(f"the lowering {name}", function, first)
