"""Finds the mistake that a confusion matrix holds most often."""

from dataclasses import dataclass

from delegate.reports.sheet import Section
from delegate.text import counted, quoted


@dataclass(frozen=True)
class WorstConfusion:
    cells: frozenset[tuple[int, int]]
    """The row and column of the largest count off the diagonal, and of any that ties with it."""
    sentence: str


def worst_confusion(section: Section) -> WorstConfusion:
    mistakes = {
        (truth, answer): count
        for truth, row in enumerate(section.counts)
        for answer, count in enumerate(row)
        if count and truth != answer
    }
    if not mistakes:
        return WorstConfusion(frozenset(), "No class is taken for another.")
    most = max(mistakes.values())
    cells = [cell for cell, count in mistakes.items() if count == most]
    truth, answer = (quoted(section.labels[index]) for index in cells[0])
    sentence = f"Worst confusion, in a box: {truth} is taken for {answer} {counted(most, 'time')}."
    if ties := len(cells) - 1:
        sentence += f" It ties with {counted(ties, 'other pair')}."
    return WorstConfusion(frozenset(cells), sentence)
