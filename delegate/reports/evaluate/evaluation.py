"""`evaluate`: scores a model on a data set, on the CPU path and on devices."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from delegate.data.classes import scored_output
from delegate.data.dataset import Data, Dataset, Example, Preparation, Scaling, image_reader
from delegate.data.parallel import mapped
from delegate.data.scoring import Noise, wilson_interval
from delegate.errors import ConfigError, InputError, ModelError
from delegate.files import PathName
from delegate.formats import ModelSource, load_model
from delegate.ir.tensors import Array
from delegate.progress import tracked
from delegate.reports.evaluate.findings import Accuracy, ChangedAnswer, Evaluation
from delegate.reports.evaluate.scorer import Score, Scorer
from delegate.reports.source import target_of
from delegate.session.delegate import Delegate
from delegate.session.interface import ShapesByName
from delegate.session.planning import Planning
from delegate.text import counted

Metric = Callable[[dict[str, Array], Any], float]
_MOST_CHANGED = 1000


class _Totals:
    def __init__(self, device: str) -> None:
        self._device, self._noise = device, Noise()
        self._counts, self._metric = Counter[str](), 0.0
        self._changed: list[ChangedAnswer] = []
        self._confusion = Counter[tuple[int, int]]()

    def add(
        self, number: int, example: Example, own: Score, on_cpu: Score, metric: Metric | None
    ) -> None:
        counts = self._counts
        counts["fell back" if own.fell_back else "samples"] += 1
        if own.fell_back:
            return
        self._noise.merge(own.noise)
        if metric and own.outputs is not None:
            self._metric += float(metric(own.outputs, example.label))
            counts["measured"] += 1
        if not own.best:
            return
        agrees = own.best[0] == on_cpu.best[0]
        counts.update(classified=1, agreeing=agrees)
        if not agrees and len(self._changed) < _MOST_CHANGED:
            self._changed.append(ChangedAnswer(number, example.name, on_cpu.best[0], own.best[0]))
        if example.label is not None:
            counts.update(
                labelled=1, top1=own.best[0] == example.label, top5=example.label in own.best
            )
            self._confusion[example.label, own.best[0]] += 1

    def result(self) -> Accuracy:
        counts, labelled = self._counts, self._counts["labelled"]
        return Accuracy(
            device=self._device,
            samples=counts["samples"],
            fell_back=counts["fell back"],
            top1=counts["top1"] / labelled if labelled else None,
            top1_interval=wilson_interval(counts["top1"], labelled) if labelled else None,
            top5=counts["top5"] / labelled if labelled else None,
            top5_interval=wilson_interval(counts["top5"], labelled) if labelled else None,
            agreement=counts["agreeing"] / counts["classified"] if counts["classified"] else None,
            sqnr=self._noise.sqnr if counts["samples"] else None,
            metric=self._metric / counts["measured"] if counts["measured"] else None,
            changed=tuple(self._changed),
            confusion=tuple(sorted((*pair, count) for pair, count in self._confusion.items())),
        )


def evaluate(
    model: ModelSource,
    device: Delegate | Sequence[Delegate] | None = None,
    data: Data | None = None,
    *,
    against: ModelSource | None = None,
    metric: Metric | None = None,
    min_accuracy: float | None = None,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    mean: Scaling = None,
    std: Scaling = None,
    labels: PathName | None = None,
    truth: PathName | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Evaluation:
    """Scores a model on the CPU path and on each device. Memory does not grow with the data.

    Args:
        model: A TFLite, ONNX or NNEF model: its path, or the bytes of its file.
        device: One Delegate, several, or None.
        data: The samples, as the model takes them or, with `against`, as the original does.
        against: The float original of a fitted model, which is scored beside it.
        metric: Takes the real values of the outputs by name, and the label. Its mean is reported.
        min_accuracy: The least top-1, in percent, with which the result has `passed`.
        signature: As for `Session`.
        input_shapes: As for `Session`.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        labels: A file with the name of each class.
        truth: A table of the files of `data`, and their classes.
        executor: Runs the samples on its workers, each with a Delegate like the one given.
        progress: Shows a progress bar on stderr.
    """
    delegates = list(filter(None, device if isinstance(device, Sequence) else [device]))
    names = [target.info.name for each in delegates if (target := target_of(each))]
    if data is None:
        raise ConfigError("evaluate needs data")
    if min_accuracy is not None and not 0 <= min_accuracy <= 100:
        raise ConfigError(f"the least accuracy is a percentage, from 0 to 100, not {min_accuracy}")
    if min_accuracy is not None and 0 < min_accuracy < 1:
        raise ConfigError(
            f"the least accuracy is a percentage; for a share of {min_accuracy:g},"
            f" write {100 * min_accuracy:g}"
        )
    inputs, outputs = Planning(load_model(model), None, signature, input_shapes).interface()
    scored = scored_output(outputs)
    classes = scored[1] if scored else None
    if against is not None:
        theirs = Planning(load_model(against), None).interface()
        if (len(inputs), len(outputs)) != tuple(map(len, theirs)) or scored_output(
            theirs[1]
        ) != scored:
            raise ConfigError("the model and its original must have the same inputs and outputs")
        pairs = zip(inputs, theirs[0], strict=True)
        inputs = tuple(replace(b, _pixel_scaling=a._pixel_scaling) for a, b in pairs)
    images = image_reader(mean, std)
    dataset = Dataset(data, inputs, Preparation(images, labels, truth), classes, labelled=True)
    images.check_used()
    scorer = Scorer(
        portable(model) if executor else model,
        [each._again if executor else _lent(each) for each in delegates],
        portable(against) if executor and against is not None else against,
        signature,
        input_shapes,
        scored,
        metric is not None,
    )
    totals = list(map(_Totals, ["cpu", *names, *["original"] * (against is not None)]))
    waiting: deque[Example] = deque()

    def feeds() -> Iterator[dict[str, Array]]:
        for example in dataset:
            if min_accuracy is not None and (example.label is None or scored is None):
                raise InputError(f"{example.name}: top-1 needs a label, and a score for each class")
            waiting.append(example._replace(inputs={}))
            yield {name: x.copy() for name, x in example.inputs.items()}

    count = 0
    results = mapped(scorer, feeds(), executor, lambda feed: sum(x.nbytes for x in feed.values()))
    for count, scores in enumerate(tracked(results, "Evaluating", dataset.count, progress), 1):
        example = waiting.popleft()
        for own, score in zip(totals, scores, strict=True):
            own.add(count - 1, example, score, scores[0], metric)
    found = [own.result() for own in totals]
    original = found.pop() if against is not None else None
    return Evaluation(
        samples=count,
        results=tuple(found),
        against=original,
        failures=() if min_accuracy is None else tuple(_failures(found[1:] or found, min_accuracy)),
        _names=dataset.classes.names if dataset.classes else {},
        _sources=(model, against, data, labels, truth),
    )


def _lent(delegate: Delegate) -> Callable[[], AbstractContextManager[Delegate]]:
    return lambda: nullcontext(delegate)


def _failures(results: Sequence[Accuracy], least: float) -> Iterator[str]:
    for each in results:
        if each.fell_back:
            yield f"FAILED: {counted(each.fell_back, 'sample')} did not run on {each.device}."
        elif round(100 * (each.top1 or 0), 9) < least:
            yield f"FAILED: top-1 on {each.device} is {each.top1:.2%}, below {least:g}%."


def portable(model: ModelSource) -> ModelSource:
    """The bytes of a model that is one file, so that a worker need not share our disk."""
    if not isinstance(model, str | os.PathLike):
        return bytes(model)
    with suppress(OSError, ModelError):
        if not load_model(content := Path(model).read_bytes()).lacking:
            return content
    return Path(model).resolve()
