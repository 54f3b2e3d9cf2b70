"""Rewrites a float graph into an equal one that a device takes, and computes well, in integers."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from delegate.fitting.calibration import SampleWorkers, calibrate
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.fitting.samples import Samples
from delegate.fitting.split_layers import with_split_layers
from delegate.graph.graph import Graph
from delegate.ops.activations import HardSwish, Logistic
from delegate.ops.base import Op
from delegate.ops.elementwise import Div
from delegate.ops.normalization import Softmax
from delegate.ops.unary import Cast, Log, Rsqrt, Sqrt
from delegate.planner.target import Target
from delegate.planner.writing import acceptance
from delegate.rules.quantization import masks, roots
from delegate.rules.quantization.expansions import expanded, expansions_of
from delegate.rules.quantization.gates import with_open_gates
from delegate.rules.quantization.logarithms import with_logarithms_in_pieces
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import INTEGERS, QDQ, is_float32
from delegate.rules.quantization.statistics import Summary
from delegate.rules.quantization.uneven_outputs import with_joins_last
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten

_SURVEYED_SAMPLES = 16
_CHECKED_SAMPLES = 4
_FAITHFUL = 1e-5
"""The most noise that a rewrite may add in float, over the signal."""


class GraphPreparer:
    def __init__(
        self,
        target: Target,
        recipe: Recipe,
        source: SourceModel,
        samples: Samples,
        workers: SampleWorkers,
    ) -> None:
        self._target, self._source, self._workers = target, source, workers
        self._recipe = replace(recipe, raised={})
        self._surveyed = samples.for_calibration[:_SURVEYED_SAMPLES]
        self._checker = Measurer(source, self._surveyed[:_CHECKED_SAMPLES])
        self._surveys: dict[Graph, Summary] = {}
        self._refusals: dict[Graph, frozenset[Hashable]] = {}

    def prepared(self, graph: Graph) -> Graph:
        graph = self._if_taken_as_well(graph, with_split_layers(graph))
        graph = self._faithful(graph, self._informed(graph, masks.with_shallow_masks, Softmax))
        if refused := self._refused(graph):
            graph = self._if_taken_better(graph, self._in_integer_forms(graph, refused))
        graph = self._if_taken_as_well(
            graph, self._informed(graph, with_open_gates, HardSwish, Logistic)
        )
        graph = self._faithful(graph, self._informed(graph, with_joins_last, Op))
        for rewrite in (roots.with_norms_in_two_stages, roots.with_refined_roots):
            graph = self._if_taken_as_well(graph, self._informed(graph, rewrite, Rsqrt))
        return self._if_taken_as_well(graph, self._informed(graph, with_logarithms_in_pieces, Log))

    def _in_integer_forms(self, graph: Graph, refused: frozenset[Hashable]) -> Graph:
        graph = expanded(graph, expansions_of([s for s in graph.steps if s.id in refused]))
        graph = rewritten(graph, When.FOR_INTEGERS, When.TIDYING)
        graph = self._informed(graph, masks.with_casts_as_lookups, Cast)
        return self._informed(graph, roots.with_inverse_roots, Div, Sqrt)

    def _informed(
        self, graph: Graph, rewrite: Callable[[Graph, Summary], Graph], *ops: type
    ) -> Graph:
        """A rewrite of those ops that needs to know their operands' ranges."""
        if not any(isinstance(step.definition, ops) for step in graph.steps):
            return graph
        if graph not in self._surveys:
            survey = calibrate(
                graph, self._source, self._surveyed, self._workers, for_rounding=False
            )
            self._surveys[graph] = survey.statistics
        return rewrite(graph, self._surveys[graph])

    def _refused(self, graph: Graph) -> frozenset[Hashable]:
        if graph not in self._refusals:
            answer = acceptance.ask(quantize(graph, self._recipe), self._target)
            self._refusals[graph] = answer.refused | self._float_islands(graph)
        return self._refusals[graph]

    def _float_islands(self, graph: Graph) -> frozenset[Hashable]:
        """Among QDQ groups, they cost two conversions even on a device that takes them."""
        recipe = self._recipe
        on_floats = (step for step in graph.steps if any(map(is_float32, step.reads)))
        islands = (step.id for step in on_floats if recipe.precision_of(step) not in INTEGERS)
        return frozenset(islands if recipe.scheme is QDQ else ())

    def _if_taken_better(self, old: Graph, new: Graph) -> Graph:
        is_better = new is not old and len(self._refused(new)) < len(self._refused(old))
        return self._faithful(old, new) if is_better else old

    def _if_taken_as_well(self, old: Graph, new: Graph) -> Graph:
        is_as_good = new is not old and len(self._refused(new)) <= len(self._refused(old))
        return self._faithful(old, new) if is_as_good else old

    def _faithful(self, old: Graph, new: Graph) -> Graph:
        """The new graph, unless what it assumed of the model shows to be wrong."""
        if new is old:
            return old
        noise = self._checker.measure(new).noise.worst.share
        if noise <= _FAITHFUL or noise <= self._checker.measure(old).noise.worst.share + _FAITHFUL:
            return new
        return old
