"""Applies a lowering to the operations of a node that a device has refused."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial

from delegate.device.protocol import Reason
from delegate.errors import ConfigError
from delegate.extensions import owner
from delegate.formats.tflite.support import obstacle
from delegate.graph.fragment import Fragment
from delegate.graph.host.base import HostOp
from delegate.graph.rewriting import Patch
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.rules.legalize import Legalizer
from delegate.rules.lowerings.indices import with_narrow_indices
from delegate.rules.registry import LEGALIZE, Rule, When, rules_named
from delegate.text import printable

_Patcher = Callable[[frozenset[int], Operation[Value]], Patch | str | None]
_INDICES = "indices"


def lowerings(
    name: str,
    inference: ShapeInference,
    fragment: Fragment,
    refused: Collection[Hashable],
    *,
    is_listed: bool,
) -> Iterator[Fragment | Reason]:
    """What each rule of that name makes of the fragment, or why it makes nothing, if it says.

    `refused` has the keys of the refused operations' first outputs. `is_listed` says whether the
    device allows the name.
    """
    is_converted = not fragment.nodes.isdisjoint(inference.decomposed)
    results: list[Fragment | Reason | None] = []
    if name == LEGALIZE:
        is_native = not is_converted and not fragment.lowerings
        patcher = partial(_as_exported, Legalizer(obstacle, native=is_native))
        results.append(_patched(name, patcher, inference, fragment, refused))
    elif name == _INDICES and (is_listed or is_converted):
        results.append(with_narrow_indices(fragment))
    else:
        for rule in rules_named(name):
            if is_listed or (is_converted and rule.when is When.CONVERTED):
                results.append(apply_rule(rule, inference, fragment, refused))
    return filter(None, results)


def apply_rule(
    rule: Rule, inference: ShapeInference, fragment: Fragment, refused: Collection[Hashable]
) -> Fragment | Reason | None:
    try:
        return _patched(rule.name, rule.patch, inference, fragment, refused)
    except Exception as error:
        if not (extension := owner(rule.rewrite)):
            raise
        node = inference.graph.node(min(fragment.nodes))
        raise ConfigError(
            f"{node}: the lowering {rule.name} of {extension} failed: {printable(str(error))}"
        ) from error


def _as_exported(
    legalizer: Legalizer, nodes: frozenset[int], step: Operation[Value]
) -> Patch | None:
    """What `export` writes for an operation, if that is something else and needs no host."""
    patch = legalizer.patch(nodes, step)
    if isinstance(patch, str) or patch.steps == (step,):
        return None
    return None if any(isinstance(new.definition, HostOp) for new in patch.steps) else patch


def _patched(
    name: str,
    patcher: _Patcher,
    inference: ShapeInference,
    fragment: Fragment,
    refused: Collection[Hashable],
) -> Fragment | Reason | None:
    steps: list[Operation[Value]] = []
    notes = list(fragment.notes)
    has_changed = False
    reason = None
    for step in fragment.steps:
        # An inserted step may be shared with other nodes, so it is never one node's to change.
        may_change = step.outputs[0].key in refused and not step.inserted
        patch = patcher(fragment.nodes, step) if may_change else None
        if isinstance(patch, Patch):
            steps += _planned(inference, fragment, step, patch)
            notes += patch.notes
            has_changed = True
            continue
        steps.append(step)
        if patch:
            reason = Reason("no_lowering", f"the lowering {name} needs {patch}")
    if not has_changed:
        return reason
    names = (*fragment.lowerings, name)
    return Fragment(fragment.nodes, tuple(steps), names, tuple(dict.fromkeys(notes)))


def _planned(
    inference: ShapeInference, fragment: Fragment, old: Operation[Value], patch: Patch
) -> tuple[Operation[Value], ...]:
    """The patch's operations, with planned shapes for their new tensors."""
    own = {*old.reads, *old.outputs}
    new = Fragment(fragment.nodes, patch.steps)
    return new.with_values(lambda x: x if x in own else inference.planned_value(x)).steps
