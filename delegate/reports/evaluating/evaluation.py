"""`evaluate`: scores a model on a data set, on the CPU path and on devices."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from delegate.data.bridge import Bridge, Interface
from delegate.data.classes import no_scored_output, score_candidates
from delegate.data.dataset import Data, Dataset, Example, Preparation, Scaling, image_reader
from delegate.data.feeds import Feed
from delegate.data.fidelity import ReferenceModel, SampleFacts
from delegate.data.parallel import mapped
from delegate.errors import ConfigError, InputError
from delegate.files import PathName
from delegate.planner.interface import ShapesByName
from delegate.planner.planning import Planning
from delegate.progress import tracked
from delegate.reports.evaluating.findings import Evaluation
from delegate.reports.evaluating.scorer import Scorer
from delegate.reports.evaluating.totals import Metric, Totals
from delegate.reports.naming import source_name
from delegate.session.delegate import Delegate, recipe_of, target_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.text import listed, quoted


def evaluate(
    model: ModelLike,
    device: Delegate | Sequence[Delegate] | None = None,
    data: Data | None = None,
    *,
    against: ModelLike | None = None,
    scored: str | None = None,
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
        model: What `load` takes or returns.
        device: One Delegate, several, or None.
        data: The samples, as the model takes them or, with `against`, as the original does.
        against: The float original of a fitted model, which is scored beside it. It is used with
            the options that it was loaded with.
        scored: The output that has the class scores, if more than one could.
        metric: Takes the real values of the outputs by name, and the label. Its mean is reported.
        min_accuracy: The least top-1, in percent, with which the result has `passed`.
        signature: As for `load`.
        input_shapes: As for `load`.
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
    _check_percentage(min_accuracy)
    parsed = parse(model, signature=signature, input_shapes=input_shapes)
    original = None if against is None else parse(against)
    if isinstance(executor, ProcessPoolExecutor):
        _check_can_be_sent(parsed)
        _check_can_be_sent(original)
    planning = parsed.planning(None)
    own = Interface.of(planning)
    source = original.planning(None) if original else planning
    bridge = Bridge(Interface.of(source), own)
    reference = ReferenceModel(source, _name_in_source(scored, source, bridge))
    _check_classes(reference, bridge)
    inputs = [
        replace(info, pixel_scaling=bridge.own_input(position).pixel_scaling)
        for position, info in enumerate(reference.inputs)
    ]
    images = image_reader(mean, std)
    images.check_plausible()
    classes = reference.scored.classes if reference.scored else None
    dataset = Dataset(data, inputs, Preparation(images, labels, truth), classes, labelled=True)
    images.check_used()
    openers = [recipe_of(each) if executor else _lent(each) for each in delegates]
    scorer = Scorer(parsed, openers, original, bridge)
    totals = Totals(reference, bridge, names, metric, has_original=against is not None)
    waiting: deque[tuple[SampleFacts, Any]] = deque()

    def feeds() -> Iterator[Feed]:
        for example in dataset:
            _check_label(example, reference, min_accuracy is not None, metric is not None)
            waiting.append((reference.facts(example.name, example.inputs), example.label))
            yield {name: x.copy() for name, x in example.inputs.items()}

    def size(feed: Feed) -> int:
        return sum(x.nbytes for x in feed.values()) + reference.output_bytes

    results = mapped(scorer, feeds(), executor, size)
    for result in tracked(results, "Evaluating", dataset.count, progress):
        totals.add(*waiting.popleft(), result)
    given = {"Model": parsed, "Original": original, "Data": data}
    return Evaluation(
        samples=totals.samples,
        results=tuple(place.accuracy() for place in (totals.cpu, *totals.devices)),
        against=totals.original.accuracy() if totals.original else None,
        failures=(*dataset.losses.failures(), *totals.failures(min_accuracy)),
        notes=(*totals.notes(), *(_layout_notes(own) if against is None else ())),
        _subject=tuple(f"{title}: {source_name(x)}" for title, x in given.items() if x is not None),
        _names=dataset.classes.names if dataset.classes else {},
        _sources=(parsed.path, original and original.path, data, labels, truth),
    )


def _check_percentage(min_accuracy: float | None) -> None:
    if min_accuracy is not None and not 0 <= min_accuracy <= 100:
        raise ConfigError(f"the least accuracy is a percentage, from 0 to 100, not {min_accuracy}")
    if min_accuracy is not None and 0 < min_accuracy < 1:
        raise ConfigError(
            f"the least accuracy is a percentage; for a share of {min_accuracy:g},"
            f" write {100 * min_accuracy:g}"
        )


def _name_in_source(scored: str | None, source: Planning, bridge: Bridge) -> str | None:
    """The user may name the output as the model does, or as its original does."""
    names = source.signature.outputs
    by_own_name = {bridge.own_output(position).name: name for position, name in enumerate(names)}
    return scored if scored is None else by_own_name.get(scored, scored)


def _check_classes(reference: ReferenceModel, bridge: Bridge) -> None:
    if (scored := reference.scored) is None:
        return
    own = score_candidates([bridge.own_output(scored.position)]).values()
    if [each.classes for each in own] != [scored.classes]:
        raise ConfigError("the model and its original must have the same inputs and outputs")


def _check_label(
    example: Example, reference: ReferenceModel, needs_top1: bool, has_metric: bool
) -> None:
    if needs_top1 and example.label is None:
        raise InputError(f"{example.name}: top-1 needs a label, and it has none")
    if reference.scored is None:
        is_in_doubt = bool(score_candidates(reference.outputs))
        if needs_top1 or (is_in_doubt and example.label is not None and not has_metric):
            raise no_scored_output(reference.outputs)


def _layout_notes(model: Interface) -> Iterator[str]:
    """Where the samples' shape cannot show which layout they have."""
    moved = (model.inputs[position] for position in model.channels_last.inputs)
    if names := [quoted(info.name) for info in moved if len(set(info.shape[1:])) == 1]:
        yield (
            f"The samples are taken to have their channels last, as {listed(names, 'and')} now"
            " has. For samples in the original's layout, give --against."
        )


def _lent(delegate: Delegate) -> Callable[[], AbstractContextManager[Delegate]]:
    return lambda: nullcontext(delegate)


def _check_can_be_sent(parsed: ParsedModel | None) -> None:
    try:
        pickle.dumps(parsed and parsed.custom_ops)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"custom_ops cannot be sent to the executor's processes: {error};"
            " define each function at the top level of a module"
        ) from None
