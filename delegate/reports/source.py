"""Opens the model and the delegate that a report on placement or cost is given."""

from delegate.errors import ConfigError, UnsupportedError
from delegate.formats import ModelSource, load_model
from delegate.graph.graph import Model
from delegate.graph.host.custom import COMPILERS, CustomOps
from delegate.ops.base import UnknownOp
from delegate.planner.target import Target
from delegate.session.delegate import Delegate


def load_uncompiled(source: ModelSource, custom_ops: CustomOps | None = None) -> Model:
    """A compiler hides the nodes in one op of its own, which leaves nothing to report on."""
    model = load_model(source, custom_ops)
    for op in (node.operation.definition for graph in model.graphs for node in graph.nodes):
        if isinstance(op, UnknownOp) and op.unknown_name in COMPILERS:
            raise UnsupportedError(f"{model.name}: {op.problem}")
    return model


def target_of(delegate: Delegate | None) -> Target | None:
    if not isinstance(delegate, Delegate | None):
        raise ConfigError(f"expected a Delegate or None, not a {type(delegate).__name__}")
    return delegate._link.target if delegate else None
