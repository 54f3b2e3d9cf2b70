"""Measures the top-1 of the source model and of candidates, on the user's labelled samples."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

from delegate.data.classes import best_classes, is_near_chance, no_scored_output
from delegate.data.dataset import Data, Dataset, Example, Preparation
from delegate.data.feeds import Feed
from delegate.data.fidelity import ReferenceModel
from delegate.errors import InputError
from delegate.fitting.measuring import SourceModel
from delegate.graph.graph import Model
from delegate.reports.evaluating.scorer import run_each


class LabelledData:
    def __init__(self, data: Data, reference: ReferenceModel, preparation: Preparation) -> None:
        if reference.scored is None:
            raise no_scored_output(reference.outputs)
        self.scored = reference.scored
        dataset = Dataset(data, reference.inputs, preparation, self.scored.classes)
        dataset.check()
        self.name = dataset.name
        self.examples: Iterable[Example] = dataset
        if not dataset.is_repeatable:
            self.examples = list(map(_copied, dataset))
        if next(iter(self.examples)).label is None:
            raise InputError(f"{dataset.name} has no labels")


class Top1Measurer:
    def __init__(self, data: LabelledData, source: SourceModel) -> None:
        self._data, self._source = data, source

    @property
    def baseline(self) -> float:
        """The source model's own top-1."""
        right, count = self._baseline
        return right / count

    @property
    def near_chance(self) -> str | None:
        """A sentence, if the source model does no better than guessing."""
        classes = self._data.scored.classes
        if not is_near_chance(self.baseline, self._baseline[1], classes):
            return None
        return (
            f"The model itself gets a top-1 of {self.baseline:.1%} on {self._data.name}, where"
            f" guessing gets {1 / classes:.1%}. Check the labels, their order and the samples'"
            " scaling."
        )

    def measure(self, candidate: Model) -> float:
        right, count = self._count(candidate)
        return right / count

    @cached_property
    def _baseline(self) -> tuple[int, int]:
        return self._count(None)

    def _count(self, candidate: Model | None) -> tuple[int, int]:
        """The right answers, and the samples."""
        scored, labels = self._data.scored, deque[int]()
        right = count = 0
        with self._source.opened(candidate) as (session, bridge):

            def feeds() -> Iterator[Feed]:
                for example in self._data.examples:
                    labels.append(example.label)
                    yield bridge.inputs(example.inputs)

            for outputs, _ in run_each(session, feeds()):
                scores = bridge.outputs(outputs)[scored.position]
                right += best_classes(scores, scored.classes)[:1] == [labels.popleft()]
                count += 1
        return right, count


def _copied(example: Example) -> Example:
    """An iterator may reuse its buffers."""
    return example._replace(inputs={name: x.copy() for name, x in example.inputs.items()})
